"""Finds what comes before a span on its path through the tree, for mixers that look back or carry a state."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from mmsp.sharding.layout import Layout, SegmentLike, Span

_MOST_PIECES = 32  # A tile has no more, since each piece has a state of its own, of some megabytes.
_LONG_SHARE = 1 / 4  # Of a tile.


def find_predecessors(segments: Sequence[SegmentLike], layout: Layout) -> dict[Span, Span | None]:
    """Maps every span, in the order of the stream, to the one that holds the token before its first, or to None."""
    by_stop = {span.stop: span for spans in layout for span in spans}

    def predecessor(span: Span) -> Span | None:
        segment = segments[span.segment]
        if span.start > segment.start:
            return by_stop[span.start]
        if segment.parent is None:
            return None
        return by_stop[segments[segment.parent].stop]

    return {span: predecessor(span) for span in sorted(by_stop.values())}


def tokens_before(segments: Sequence[SegmentLike], span: Span, count: float) -> list[range]:
    """Returns the places of the last `count` tokens before the span on its path, or of all there are, in order."""
    parts: list[range] = []
    number: int | None = span.segment
    while number is not None and count:
        segment = segments[number]
        stop = span.start if number == span.segment else segment.stop
        part = range(int(max(segment.start, stop - count)), stop)
        parts.insert(0, part)
        count -= len(part)
        number = segment.parent
    return parts


def cut_into_tiles(spans: Sequence[Span], rows: int) -> list[list[tuple[Span, Span]]]:
    """Cuts spans into consecutive tiles of at most `rows` tokens. A tile lists pairs of a piece and its whole span.

    A long piece gets a tile to itself, since the pieces that share one have to be copied.
    """
    tiles: list[list[tuple[Span, Span]]] = []
    room = 0
    for span in spans:
        start = span.start
        while start < span.stop:
            is_long = span.stop - start >= _LONG_SHARE * rows
            if not room or is_long or len(tiles[-1]) == _MOST_PIECES:
                tiles.append([])
                room = rows
            piece = Span(span.segment, start, min(span.stop, start + room))
            tiles[-1].append((piece, span))
            start = piece.stop
            room = 0 if is_long else room - piece.length
    return tiles


def piece_layout(layout: Layout, rows: int) -> Layout:
    """Returns the layout in which each piece of each rank's tiles of `rows` tokens is a span of its own."""
    by_rank = []
    for spans in layout:
        tiles = cut_into_tiles(spans, rows)
        by_rank.append(tuple(piece for tile in tiles for piece, _ in tile))
    return tuple(by_rank)


def halo_routes(
    segments: Sequence[SegmentLike], layout: Layout, width: int
) -> dict[tuple[int, int], list[tuple[int, int]]]:
    """Finds where the `width` tokens before each span come from. They may lie in several spans, or not exist.

    The result's keys are the places of the sending and the receiving rank. Its values list pairs of a row of the sender
    and a slot in the receiver's halo, which has `width` slots for each of the receiver's spans.
    """
    predecessors = find_predecessors(segments, layout)
    holders = _holders(layout)
    stop_rows = {}
    for spans in layout:
        row = 0
        for span in spans:
            row += span.length
            stop_rows[span] = row

    routes: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    for receiver, spans in enumerate(layout):
        for number, span in enumerate(spans):
            # The span's slots are filled from the last to the first.
            missing = width
            source = predecessors[span]
            while missing and source:
                count = min(missing, source.length)
                stop_slot = number * width + missing
                for back in range(1, count + 1):
                    routes[holders[source], receiver].append((stop_rows[source] - back, stop_slot - back))
                missing -= count
                source = predecessors[source]
    return dict(routes)


def _holders(layout: Layout) -> dict[Span, int]:
    """Maps each span to the place of the rank that holds it."""
    return {span: place for place, spans in enumerate(layout) for span in spans}


class RelayRound(NamedTuple):
    """Holds one rank's part in passing on the states after all spans of one depth. Peers are places in the layout."""

    local: list[Span]  # The rank's spans that others follow.
    sends: list[tuple[int, Span]]  # Each peer that holds a successor of one of those, and that local span.
    receives: list[tuple[int, Span]]  # Each peer that holds the predecessor of a local span, and that predecessor.


def relay_rounds(predecessors: dict[Span, Span | None], layout: Layout, place: int) -> list[RelayRound]:
    """Returns the rounds in which the rank at `place` takes part.

    They go by depth, so the states of packed samples travel together, and all ranks send and receive in one order.
    """
    holders = _holders(layout)
    depths: dict[Span, int] = {}
    receivers: dict[Span, set[int]] = defaultdict(set)
    for span, predecessor in predecessors.items():
        if predecessor:
            depths[span] = depths[predecessor] + 1
            receivers[predecessor].add(holders[span])
        else:
            depths[span] = 0

    rounds: dict[int, RelayRound] = defaultdict(lambda: RelayRound([], [], []))
    for span in sorted(receivers):
        depth = depths[span]
        if holders[span] == place:
            rounds[depth].local.append(span)
            rounds[depth].sends.extend((peer, span) for peer in sorted(receivers[span] - {place}))
        elif place in receivers[span]:
            rounds[depth].receives.append((holders[span], span))
    return [rounds[depth] for depth in sorted(rounds)]
