"""Deals the tokens of a forest of segments to the ranks of a group."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

# A rank may be this far above the mean, for the sake of keeping short segments whole.
_TOLERANCE = 1.01


class SegmentLike(Protocol):
    """Describes a node of a sample's tree. Segments tile the tokens in depth-first order."""

    @property
    def start(self) -> int: ...
    @property
    def stop(self) -> int: ...
    @property
    def parent(self) -> int | None: ...


class Span(NamedTuple):
    """Names the tokens [start, stop) of the whole stream, which all lie in one segment."""

    segment: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def places(self) -> range:
        return range(self.start, self.stop)


Layout = tuple[tuple[Span, ...], ...]  # Each rank's spans, in the order of the stream.


def count_tokens(spans: Sequence[Span]) -> int:
    return sum(span.length for span in spans)


def join_indices(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenates arrays of indices, of which there may be none."""
    return np.concatenate([np.empty(0, dtype=np.int64), *parts])


def token_places(spans: Sequence[Span]) -> np.ndarray:
    """Returns where each of a rank's tokens stands in the stream."""
    return join_indices([np.arange(span.start, span.stop) for span in spans])


def tokens_above(segments: Sequence[SegmentLike]) -> list[int]:
    """Returns, for each segment, the number of tokens in its ancestors."""
    above: list[int] = []
    for segment in segments:
        if segment.parent is None:
            above.append(0)
        else:
            parent = segments[segment.parent]
            above.append(above[segment.parent] + parent.stop - parent.start)
    return above


def _causal_pairs(tokens: int, earlier_tokens: int) -> int:
    """Returns the query-key pairs of consecutive tokens that follow `earlier_tokens` on their path."""
    return tokens * earlier_tokens + math.comb(tokens + 1, 2)


def attention_pairs(segments: Sequence[SegmentLike]) -> list[int]:
    """Returns, for each segment, the query-key pairs of its queries."""
    above = tokens_above(segments)
    return [_causal_pairs(segment.stop - segment.start, above[number]) for number, segment in enumerate(segments)]


def query_pairs(segments: Sequence[SegmentLike], spans: Sequence[Span]) -> int:
    """Returns the query-key pairs of the queries in `spans`."""
    above = tokens_above(segments)
    pairs = 0
    for span in spans:
        earlier_in_segment = span.start - segments[span.segment].start
        pairs += _causal_pairs(span.length, above[span.segment] + earlier_in_segment)
    return pairs


def deal(
    segments: Sequence[SegmentLike],
    sp_size: int,
    *,
    zigzag: bool = True,
    token_cost: float = 0,
    limit: float = math.inf,
) -> Layout:
    """Returns each rank's spans. It cuts as few segments as balance allows, longest first, and leaves the others whole.

    `token_cost` is a token's work outside attention, in query-key pairs. No rank gets more than `limit` tokens,
    unless an even share is more.
    """
    lengths = [segment.stop - segment.start for segment in segments]
    costs = [pairs + token_cost * length for pairs, length in zip(attention_pairs(segments), lengths, strict=True)]
    longest_first = sorted(range(len(segments)), key=lambda number: -lengths[number])
    even_share = math.ceil(sum(lengths) / sp_size)
    most_tokens = max(min(limit, _TOLERANCE * sum(lengths) / sp_size), even_share)
    most_cost = _TOLERANCE * sum(costs) / sp_size

    cut_count = 0
    while True:
        cut = longest_first[:cut_count]
        whole = longest_first[cut_count:]
        layout, highest_cost = _deal_once(segments, costs, cut, whole, sp_size, zigzag)
        is_balanced = highest_cost <= most_cost and all(count_tokens(spans) <= most_tokens for spans in layout)
        if is_balanced or not whole:
            return layout
        cut_count = max(cut_count + 1, cut_count * 3 // 2)


def _deal_once(
    segments: Sequence[SegmentLike],
    costs: Sequence[float],
    cut: list[int],
    whole: list[int],
    sp_size: int,
    zigzag: bool,
) -> tuple[Layout, float]:
    """Gives each `whole` segment to the least loaded rank, and shares out each `cut` one among all.

    Returns the layout, and the cost of its busiest rank.
    """
    spans: list[list[Span]] = [[] for _ in range(sp_size)]
    shared_cost = sum(costs[number] for number in cut) / sp_size
    loads = [(shared_cost, rank) for rank in range(sp_size)]  # A heap.
    for number in whole:
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + costs[number], rank))
        spans[rank].append(Span(number, segments[number].start, segments[number].stop))

    tokens_by_rank = [count_tokens(rank_spans) for rank_spans in spans]
    for number in cut:
        for rank, span in _cut(number, segments[number], tokens_by_rank, zigzag):
            spans[rank].append(span)
            tokens_by_rank[rank] += span.length

    layout = tuple(tuple(sorted(rank_spans)) for rank_spans in spans)
    return layout, max(load for load, _ in loads)


def _cut(number: int, segment: SegmentLike, tokens_by_rank: Sequence[int], zigzag: bool) -> list[tuple[int, Span]]:
    """Cuts a segment into an even share for each rank, and returns each span after its rank.

    The odd tokens go to the ranks that hold least so far.
    """
    ranks = range(len(tokens_by_rank))
    share, odd_tokens = divmod(segment.stop - segment.start, len(ranks))
    shares = [share] * len(ranks)
    for rank in sorted(ranks, key=lambda rank: tokens_by_rank[rank])[:odd_tokens]:
        shares[rank] += 1

    pieces = list(enumerate(shares))
    if zigzag:
        # An early piece, which has few keys to attend to, is paired with a late one, which has many. The last rank's
        # two would meet in the middle, so its share stays in one piece.
        *outer, middle = pieces
        early = [(rank, size // 2) for rank, size in outer]
        late = [(rank, size - size // 2) for rank, size in reversed(outer)]
        pieces = [*early, middle, *late]

    spans = []
    start = segment.start
    for rank, size in pieces:
        if size:
            spans.append((rank, Span(number, start, start + size)))
            start += size
    return spans


def divide(spans: Sequence[Span], parts: int) -> Layout:
    """Returns the same tokens in the same order, in `parts` of nearly equal size."""
    total = count_tokens(spans)
    divided: list[list[Span]] = [[] for _ in range(parts)]
    first_row = 0
    for span in spans:
        row_to_place = span.start - first_row
        for number, part in enumerate(divided):
            start = max(span.start, total * number // parts + row_to_place)
            stop = min(span.stop, total * (number + 1) // parts + row_to_place)
            if start < stop:
                part.append(Span(span.segment, start, stop))
        first_row += span.length
    return tuple(tuple(part) for part in divided)
