"""Which queries attend to which keys, as rectangles. Pure Python."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from mmsp.sharding.layout import SegmentLike, Span


class Block(NamedTuple):
    """Rows of the query tensor and of the key tensor. A causal block is always square."""

    queries: range
    keys: range
    causal: bool = False

    @property
    def pairs(self) -> int:
        return len(self.queries) * (len(self.queries) + 1) // 2 if self.causal else len(self.queries) * len(self.keys)


def subtree_stops(segments: Sequence[SegmentLike]) -> list[int]:
    """For each segment, where its last descendant ends. A token is seen by all later ones up to there, and no other."""
    stops = [segment.stop for segment in segments]
    for number in reversed(range(len(segments))):
        if (parent := segments[number].parent) is not None:
            stops[parent] = max(stops[parent], stops[number])
    return stops


class _Rows:
    """Finds the rows of a rank's tensor from places in the stream, which must not fall inside one of its spans."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._starts = [span.start for span in spans]
        self._offsets = list(accumulate((span.stop - span.start for span in spans), initial=0))

    def between(self, start: int, stop: int) -> range:
        return range(self._offsets[bisect_left(self._starts, start)], self._offsets[bisect_left(self._starts, stop)])


def local_blocks(spans: Sequence[Span], stops: Sequence[int]) -> list[Block]:
    """A rank's queries against its own keys. Its spans of one segment form one causal block."""
    rows, blocks = _Rows(spans), []
    for segment, group in groupby(spans, key=lambda span: span.segment):
        piece = list(group)
        keys = rows.between(piece[0].start, piece[-1].stop)
        blocks.append(Block(keys, keys, causal=True))
        if descendants := rows.between(piece[-1].stop, stops[segment]):
            blocks.append(Block(descendants, keys))
    return blocks


def remote_blocks(
    queries: Sequence[Span], keys: Sequence[Span], stops: Sequence[int]
) -> tuple[list[range], list[Block]]:
    """One rank's queries against another's keys.

    Returns the rows of the other's keys that are needed, and blocks whose keys count rows of just those.
    """
    query_rows, key_rows = _Rows(queries), _Rows(keys)
    needed: list[range] = []
    blocks: list[Block] = []
    for span in keys:
        if seeing := query_rows.between(span.stop, stops[span.segment]):
            needed.append(key_rows.between(span.start, span.stop))
            start = blocks[-1].keys.stop if blocks else 0
            stop = start + span.stop - span.start
            if blocks and blocks[-1].queries == seeing:
                start = blocks.pop().keys.start
            blocks.append(Block(seeing, range(start, stop)))
    return needed, blocks


def band_blocks(queries: range, own_key: int, first_key: int, window: int) -> tuple[list[Block], list[Block]]:
    """Each query against its own key and the `window - 1` before it, but none before `first_key`.

    `own_key` is the first query's. In the squares of the second list, a query sees its own place and all later ones.
    """
    upright, backwards = [], []
    for offset in range(0, len(queries), window):
        tile, at = queries[offset : offset + window], own_key + offset
        edge = range(
            max(first_key, at - window + 1), at + len(tile) - window
        )  # The keys that not all of the tile sees.
        seeing_all = tile[: len(tile) - 1 - len(edge)]
        upright.append(Block(tile, range(at, at + len(tile)), causal=True))
        upright += [Block(tile, range(max(first_key, edge.stop), at)), Block(seeing_all, edge)]
        backwards.append(Block(tile[len(seeing_all) : -1], edge, causal=True))
    upright, backwards = ([block for block in blocks if block.pairs] for blocks in (upright, backwards))
    return upright, backwards


def only_queries(blocks: Sequence[Block], rows: Sequence[int]) -> list[Block]:
    """Each block narrowed to its queries from the first to the last that are among `rows`, which ascend."""
    narrowed = []
    for block in blocks:
        first, stop = bisect_left(rows, block.queries.start), bisect_left(rows, block.queries.stop)
        if first == stop:
            continue
        queries, keys = range(rows[first], rows[stop - 1] + 1), block.keys
        if block.causal:
            skipped = queries.start - block.queries.start
            narrowed.append(Block(queries, keys[skipped : skipped + len(queries)], causal=True))
            keys = keys[:skipped]
        if keys:
            narrowed.append(Block(queries, keys))
    return narrowed


def into_batches(blocks: Sequence[Block]) -> list[list[Block]]:
    """As few lists as can be, each all causal or all full, with no query in two of its blocks."""
    batches: list[list[Block]] = []
    for block in sorted(blocks, key=lambda block: (not block.causal, block.queries.start)):
        for batch in batches:
            if batch[-1].causal == block.causal and batch[-1].queries.stop <= block.queries.start:
                batch.append(block)
                break
        else:
            batches.append([block])
    return batches
