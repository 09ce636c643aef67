"""What comes before a span on its path through the tree, for mixers that look back a few tokens or carry a state."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from mmsp.sharding.layout import Layout, SegmentLike, Span

_MOST_PIECES = 32  # In one tile. Each has a state of its own, of some megabytes.


def find_predecessors(segments: Sequence[SegmentLike], layout: Layout) -> dict[Span, Span | None]:
    """For every span, in the order of the stream: the one that holds the token before its first, if there is one."""
    by_stop = {span.stop: span for spans in layout for span in spans}

    def before(span: Span) -> Span | None:
        segment = segments[span.segment]
        if span.start > segment.start:
            return by_stop[span.start]
        return None if segment.parent is None else by_stop[segments[segment.parent].stop]

    return {span: before(span) for span in sorted(by_stop.values())}


def tokens_before(segments: Sequence[SegmentLike], span: Span, reach: float) -> list[range]:
    """The last `reach` tokens before the span on its path, or all there are, from the earliest."""
    parts: list[range] = []
    at: int | None = span.segment
    while at is not None and reach:
        stop = span.start if at == span.segment else segments[at].stop
        parts.insert(0, range(int(max(segments[at].start, stop - reach)), stop))
        at, reach = segments[at].parent, reach - len(parts[0])
    return parts


def cut_into_tiles(spans: Sequence[Span], rows: int) -> list[list[tuple[Span, Span]]]:
    """Tiles of at most `rows` tokens, in order. Each lists pieces of spans, as the piece and its whole span."""
    tiles: list[list[tuple[Span, Span]]] = []
    room = 0
    for span in spans:
        start = span.start
        while start < span.stop:
            if not room or len(tiles[-1]) == _MOST_PIECES:
                tiles, room = [*tiles, []], rows
            stop = min(span.stop, start + room)
            tiles[-1].append((Span(span.segment, start, stop), span))
            start, room = stop, room - (stop - start)
    return tiles


def halo_routes(
    segments: Sequence[SegmentLike], layout: Layout, width: int
) -> dict[tuple[int, int], list[tuple[int, int]]]:
    """Where the `width` tokens before each span come from. They may lie in several spans, or not exist.

    By the places of the giving and the taking rank: pairs of a row of the giver, and a slot in the taker's halo, which
    has `width` slots for each of its spans.
    """
    predecessors = find_predecessors(segments, layout)
    routes: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    ends = {
        span: (place, end)
        for place, spans in enumerate(layout)
        for span, end in zip(spans, accumulate(span.stop - span.start for span in spans), strict=True)
    }
    for taker, spans in enumerate(layout):
        for number, span in enumerate(spans):
            missing, source = width, predecessors[span]
            while missing and source:
                (giver, end), count = ends[source], min(missing, source.stop - source.start)
                routes[giver, taker] += [(end - back, number * width + missing - back) for back in range(1, count + 1)]
                missing, source = missing - count, predecessors[source]
    return dict(routes)


class RelayRound(NamedTuple):
    """One rank's part in passing on the states after all spans of one depth. Peers are places in the layout."""

    own: list[Span]  # Its spans that others follow.
    sends: list[tuple[int, Span]]  # Each peer that holds a span after one of those.
    receives: list[tuple[int, Span]]  # Each peer's span that one of this rank's follows.


def relay_stages(predecessors: dict[Span, Span | None], layout: Layout, place: int) -> list[RelayRound]:
    """By depth, so the states of packed samples travel together, and all ranks send and receive in one order."""
    holders = {span: holder for holder, spans in enumerate(layout) for span in spans}
    depths: dict[Span, int] = {}
    takers: dict[Span, set[int]] = defaultdict(set)
    for span, before in predecessors.items():
        depths[span] = depths[before] + 1 if before else 0
        if before:
            takers[before].add(holders[span])
    stages: dict[int, RelayRound] = defaultdict(lambda: RelayRound([], [], []))
    for span in sorted(takers):
        if holders[span] == place:
            stages[depths[span]].own.append(span)
            stages[depths[span]].sends.extend((taker, span) for taker in sorted(takers[span] - {place}))
        elif place in takers[span]:
            stages[depths[span]].receives.append((holders[span], span))
    return [stages[depth] for depth in sorted(stages)]
