"""Deals the tokens of a forest of segments to the ranks of a group."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

# How far above the mean a rank may be, for the sake of keeping short segments whole.
_TOLERANCE = 1.01


class SegmentLike(Protocol):
    """Segments tile the tokens in depth-first order."""

    @property
    def start(self) -> int: ...
    @property
    def stop(self) -> int: ...
    @property
    def parent(self) -> int | None: ...


class Span(NamedTuple):
    """Tokens [start, stop) of the whole stream, all in one segment."""

    segment: int
    start: int
    stop: int


Layout = tuple[tuple[Span, ...], ...]  # Each rank's spans, in the order of the stream.


def count_tokens(spans: Sequence[Span]) -> int:
    return sum(span.stop - span.start for span in spans)


def token_places(spans: Sequence[Span]) -> np.ndarray:
    """Where each of a rank's tokens stands in the stream."""
    return np.concatenate([np.empty(0, dtype=np.int64), *(np.arange(span.start, span.stop) for span in spans)])


def tokens_above(segments: Sequence[SegmentLike]) -> list[int]:
    """For each segment, the tokens of its ancestors."""
    above: list[int] = []
    for parent in (segment.parent for segment in segments):
        above.append(0 if parent is None else above[parent] + segments[parent].stop - segments[parent].start)
    return above


def attention_pairs(segments: Sequence[SegmentLike]) -> list[int]:
    """For each segment, the query-key pairs of its tokens."""
    lengths = (segment.stop - segment.start for segment in segments)
    return [n * above + math.comb(n + 1, 2) for n, above in zip(lengths, tokens_above(segments), strict=True)]


def query_pairs(segments: Sequence[SegmentLike], spans: Sequence[Span]) -> int:
    """The query-key pairs of the queries in `spans`."""
    above, pairs = tokens_above(segments), 0
    for segment, start, stop in spans:
        pairs += (stop - start) * (above[segment] + start - segments[segment].start) + math.comb(stop - start + 1, 2)
    return pairs


def deal(
    segments: Sequence[SegmentLike],
    sp_size: int,
    *,
    zigzag: bool = True,
    token_cost: float = 0,
    limit: float = math.inf,
) -> Layout:
    """Cuts as few segments as balance allows, longest first, and leaves the others whole.

    `token_cost` is a token's work outside attention, in query-key pairs. No rank gets more than `limit` tokens,
    unless an even share is more.
    """
    lengths = [segment.stop - segment.start for segment in segments]
    costs = [pairs + token_cost * length for pairs, length in zip(attention_pairs(segments), lengths, strict=True)]
    order = sorted(range(len(segments)), key=lambda number: -lengths[number])
    most_tokens = max(min(limit, _TOLERANCE * sum(lengths) / sp_size), math.ceil(sum(lengths) / sp_size))
    cut = 0
    while True:
        spans: list[list[Span]] = [[] for _ in range(sp_size)]
        loads = [(sum(costs[number] for number in order[:cut]) / sp_size, rank) for rank in range(sp_size)]
        for number in order[cut:]:
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + costs[number], rank))
            spans[rank].append(Span(number, segments[number].start, segments[number].stop))
        held = [count_tokens(own) for own in spans]
        for number in order[:cut]:
            for rank, span in _cut(number, segments[number], held, zigzag):
                spans[rank].append(span)
                held[rank] += span.stop - span.start
        if cut >= len(order) or (max(held) <= most_tokens and max(loads)[0] <= _TOLERANCE * sum(costs) / sp_size):
            return tuple(tuple(sorted(own)) for own in spans)
        cut = max(cut + 1, cut * 3 // 2)


def divide(spans: Sequence[Span], parts: int) -> Layout:
    """The same tokens in the same order, in parts of nearly equal size."""
    total, offset = count_tokens(spans), 0
    divided: list[list[Span]] = [[] for _ in range(parts)]
    for span in spans:
        shift = span.start - offset
        for number, part in enumerate(divided):
            start = max(span.start, total * number // parts + shift)
            stop = min(span.stop, total * (number + 1) // parts + shift)
            if start < stop:
                part.append(Span(span.segment, start, stop))
        offset += span.stop - span.start
    return tuple(map(tuple, divided))


def _cut(number: int, segment: SegmentLike, held: Sequence[int], zigzag: bool) -> list[tuple[int, Span]]:
    """An even share for each rank; the odd tokens go to those that hold least."""
    share, odd = divmod(segment.stop - segment.start, len(held))
    lucky = set(sorted(range(len(held)), key=held.__getitem__)[:odd])
    pieces = [(rank, share + (rank in lucky)) for rank in range(len(held))]
    if zigzag:
        # An early piece, which has few keys to attend to, is paired with a late one, which has many.
        early = [(rank, size // 2) for rank, size in pieces[:-1]]
        pieces = [*early, pieces[-1], *((rank, size - size // 2) for rank, size in reversed(pieces[:-1]))]
    spans, start = [], segment.start
    for rank, size in pieces:
        if size:
            spans.append((rank, Span(number, start, start + size)))
            start += size
    return spans
