"""Works out which queries attend to which keys, as rectangles. It needs no torch."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np

from mmsp.sharding.layout import SegmentLike, Span

_LONGEST_GAP = 512  # It is an estimate of the unwanted queries that cost as much as cutting a block does.


class Block(NamedTuple):
    """Names rows of the query tensor that attend to rows of the key tensor. A causal block is always square."""

    queries: range
    keys: range
    causal: bool = False

    @property
    def pairs(self) -> int:
        queries = len(self.queries)
        if self.causal:
            return queries * (queries + 1) // 2
        return queries * len(self.keys)


def subtree_stops(segments: Sequence[SegmentLike]) -> list[int]:
    """Returns where each segment's last descendant ends. A token is seen by exactly the later ones up to there."""
    stops = [segment.stop for segment in segments]
    for number in reversed(range(len(segments))):
        parent = segments[number].parent
        if parent is not None:
            stops[parent] = max(stops[parent], stops[number])
    return stops


class _Rows:
    """Finds the rows of a rank's tensor from places in the stream, which must not fall inside one of its spans."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._starts = [span.start for span in spans]
        self._first_rows = list(accumulate((span.length for span in spans), initial=0))

    def between(self, start: int, stop: int) -> range:
        first_span = bisect_left(self._starts, start)
        stop_span = bisect_left(self._starts, stop)
        return range(self._first_rows[first_span], self._first_rows[stop_span])


def local_blocks(spans: Sequence[Span], stops: Sequence[int]) -> list[Block]:
    """Returns the blocks of a rank's queries against its own keys. `stops` come from `subtree_stops`.

    The rank's spans of one segment form one causal block.
    """
    rows = _Rows(spans)
    blocks = []
    for segment, group in groupby(spans, key=lambda span: span.segment):
        segment_spans = list(group)
        start = segment_spans[0].start
        stop = segment_spans[-1].stop
        keys = rows.between(start, stop)
        blocks.append(Block(keys, keys, causal=True))
        descendants = rows.between(stop, stops[segment])
        if descendants:
            blocks.append(Block(descendants, keys))
    return blocks


def remote_blocks(
    queries: Sequence[Span], keys: Sequence[Span], stops: Sequence[int]
) -> tuple[list[range], list[Block]]:
    """Matches one rank's queries against another rank's keys. `stops` come from `subtree_stops`.

    Returns the rows of the other's keys that are needed, and blocks whose keys count rows of just those.
    """
    query_rows = _Rows(queries)
    key_rows = _Rows(keys)
    needed: list[range] = []
    blocks: list[Block] = []
    needed_keys = 0
    for span in keys:
        attending = query_rows.between(span.stop, stops[span.segment])
        if not attending:
            continue
        needed.append(key_rows.between(span.start, span.stop))
        first_key = needed_keys
        needed_keys += span.length
        if blocks and blocks[-1].queries == attending:
            first_key = blocks.pop().keys.start  # The two blocks become one.
        blocks.append(Block(attending, range(first_key, needed_keys)))
    return needed, blocks


def band_blocks(queries: range, diagonal_key: int, first_key: int, window: int) -> tuple[list[Block], list[Block]]:
    """Returns the blocks in which each query meets its own key and the `window - 1` before it, from `first_key` on.

    `diagonal_key` is the first query's own key. The first list holds ordinary blocks. The second holds anti-causal
    squares, in which a query sees the key in its own position and all later ones.
    """
    ordinary = []
    anti_causal = []
    for offset in range(0, len(queries), window):
        tile = queries[offset : offset + window]
        diagonal = range(diagonal_key + offset, diagonal_key + offset + len(tile))
        # The edge holds the early keys that leave the window before the tile's last query.
        edge = range(max(first_key, diagonal.start - window + 1), diagonal.stop - window)
        seen_by_all = range(max(first_key, edge.stop), diagonal.start)
        seeing_whole_edge = tile[: len(tile) - 1 - len(edge)]
        seeing_part_of_edge = tile[len(seeing_whole_edge) : -1]

        ordinary.append(Block(tile, diagonal, causal=True))
        ordinary.append(Block(tile, seen_by_all))
        ordinary.append(Block(seeing_whole_edge, edge))
        anti_causal.append(Block(seeing_part_of_edge, edge, causal=True))
    return [block for block in ordinary if block.pairs], [block for block in anti_causal if block.pairs]


def only_queries(blocks: Sequence[Block], rows: Sequence[int], longest_gap: int = _LONGEST_GAP) -> list[Block]:
    """Narrows the blocks to the queries `rows`, which ascend, and to the short gaps between those."""
    after_gaps = (np.flatnonzero(np.diff(rows) > longest_gap) + 1).tolist()  # These are places in `rows`.
    narrowed = []
    for block in blocks:
        first = bisect_left(rows, block.queries.start)
        stop = bisect_left(rows, block.queries.stop)
        if first == stop:
            continue
        cuts = after_gaps[bisect_right(after_gaps, first) : bisect_left(after_gaps, stop)]
        for run_start, run_stop in pairwise([first, *cuts, stop]):
            narrowed += _narrowed(block, range(rows[run_start], rows[run_stop - 1] + 1))
    return narrowed


def _narrowed(block: Block, queries: range) -> list[Block]:
    """Returns the blocks of some of the block's queries."""
    if not block.causal:
        return [Block(queries, block.keys)] if block.keys else []
    # What is left of the triangle is a smaller one, and a rectangle of the skipped queries' keys.
    skipped = queries.start - block.queries.start
    triangle = Block(queries, block.keys[skipped : skipped + len(queries)], causal=True)
    return [triangle, Block(queries, block.keys[:skipped])] if skipped else [triangle]


def into_batches(blocks: Sequence[Block]) -> list[list[Block]]:
    """Sorts blocks into as few batches as can be, each all causal or all full, with no query in two of its blocks."""
    batches: list[list[Block]] = []
    for block in sorted(blocks, key=lambda block: (not block.causal, block.queries.start)):
        for batch in batches:
            if batch[-1].causal == block.causal and batch[-1].queries.stop <= block.queries.start:
                batch.append(block)
                break
        else:
            batches.append([block])
    return batches
