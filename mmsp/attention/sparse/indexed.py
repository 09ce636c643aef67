"""Does one rank's part in Qwen4's attention: it gathers its tokens' whole paths, and selects and attends by itself.

Blocks are counted along a path, so they straddle ranks and the end of a shared prefix with no special case.
"""

import math
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mmsp.attention.kernels.base import Gradients
from mmsp.attention.modes.base import Group
from mmsp.attention.sparse.history import History
from mmsp.attention.sparse.kernels import Selected
from mmsp.attention.sparse.selection import UNFINISHED, best_blocks, group_size
from mmsp.distributed.device import to_device
from mmsp.sharding.layout import count_tokens, join_indices, token_places
from mmsp.sharding.paths import tokens_before
from mmsp_models.sizes import IndexHeads, tile_rows


class _DeepQueries(NamedTuple):
    """Names one segment's queries that have more blocks behind them than they may select."""

    queries: range
    tokens: slice  # The tokens of their path's finished blocks, in the list of all paths.


class _Queries(NamedTuple):
    """Describes the wanted queries of one rank, on the host. The last three arrays are those of `Selected`."""

    deep: list[_DeepQueries]
    rows: np.ndarray  # Each query's row among the rank's tokens.
    depths: np.ndarray
    starts: np.ndarray
    paths: np.ndarray


def _find_queries(group: Group, history: History, index: IndexHeads) -> _Queries:
    """Lists one path for each segment in which the rank has a wanted query."""
    deep = []
    rows = []
    depths = []
    starts = []
    paths = []
    first_row = 0
    first_query = 0
    path_start = 0
    for _, same_segment in groupby(group.spans, key=lambda span: span.segment):
        spans = list(same_segment)
        places = token_places(spans)
        wanted = np.arange(len(places)) if group.wanted is None else np.flatnonzero(group.wanted[places])
        if len(wanted):
            last = spans[-1]
            path = history.rows([*tokens_before(group.segments, last, math.inf), last.places])
            query_depths = places[wanted] - last.stop + len(path)
            rows.append(first_row + wanted)
            depths.append(query_depths)
            starts.append(np.full(len(wanted), path_start))
            paths.append(path)

            # A shallow query has so few blocks behind it that it selects them all.
            shallow = int(np.searchsorted(query_depths, index.budget + index.block - 1))
            if shallow < len(wanted):
                finished_tokens = len(path) // index.block * index.block
                queries = range(first_query + shallow, first_query + len(wanted))
                deep.append(_DeepQueries(queries, tokens=slice(path_start, path_start + finished_tokens)))
            first_query += len(wanted)
            path_start += len(path)
        first_row += len(places)
    return _Queries(deep, *(join_indices(parts).astype(np.int32) for parts in (rows, depths, starts, paths)))


class IndexedAttention:
    """Serves all layers with an indexer in one micro-batch."""

    def __init__(self, group: Group, index: IndexHeads) -> None:
        self._kernel = group.sparse_kernel
        self._index = index
        self._history = History(group, window=math.inf)

        def on_device(array: np.ndarray) -> Tensor:
            return to_device(torch.from_numpy(array), group.world.device)

        queries = _find_queries(group, self._history, index)
        self._deep = queries.deep
        self._host_depths = queries.depths
        wants_all_rows = len(queries.rows) == count_tokens(group.spans)
        self._rows = slice(None) if wants_all_rows else on_device(queries.rows)
        self._depths = on_device(queries.depths)
        self._starts = on_device(queries.starts)
        self._paths = on_device(queries.paths)

    def select(self, queries: Tensor, keys: Tensor, block_keys: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns `Selected.blocks`, from the indexer's queries and keys of this rank's tokens.

        A query gets its best finished blocks, and then the unfinished block that follows all finished ones.
        """
        block_size = self._index.block
        budget_blocks = self._index.budget // block_size
        keys = self._history.fetch(keys)
        queries = queries[self._rows]

        # The first blocks in order are already right for the shallow queries.
        deepest = int(self._host_depths.max(initial=0))
        columns = min(budget_blocks, deepest // block_size) + 1
        blocks = torch.arange(columns, dtype=torch.int32, device=keys.device).repeat(len(queries), 1)

        finished_blocks = (self._depths + 1) // block_size
        for deep_queries, tokens in self._deep:
            pooled_keys = self._pool(keys, self._paths[tokens], block_keys)
            # The padding lets the scores of any tile fill whole groups of blocks.
            padding = group_size(len(pooled_keys), budget_blocks)
            tile_size = tile_rows(len(pooled_keys), keys.is_cpu)
            pooled_keys = pad(pooled_keys, (0, 0, 0, padding))
            for start in deep_queries[::tile_size]:
                tile = slice(start, min(start + tile_size, deep_queries.stop))
                blocks[tile, :budget_blocks] = self._best_of_tile(tile, queries, pooled_keys, finished_blocks)
                blocks[tile, budget_blocks] = finished_blocks[tile]
        return blocks

    def _pool(self, keys: Tensor, path: Tensor, block_keys: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns one key for each block of a path, whose tokens are rows of `keys`."""
        block_size = self._index.block
        blocks_per_tile = tile_rows(block_size * keys.size(1), keys.is_cpu)
        pooled = []
        for rows in path.split(block_size * blocks_per_tile):
            pooled.append(block_keys(keys.index_select(0, rows).unflatten(0, (-1, block_size))))
        return torch.cat(pooled)

    def _best_of_tile(self, tile: slice, queries: Tensor, pooled_keys: Tensor, finished_blocks: Tensor) -> Tensor:
        """Returns the best finished blocks of one tile of deep queries, which all lie on one path."""
        block_size = self._index.block
        budget_blocks = self._index.budget // block_size
        finished_for_first = (int(self._host_depths[tile.start]) + 1) // block_size
        finished_for_last = (int(self._host_depths[tile.stop - 1]) + 1) // block_size
        blocks_per_group = group_size(finished_for_last, budget_blocks)
        scored_blocks = math.ceil(finished_for_last / blocks_per_group) * blocks_per_group

        scores = self._kernel.scores(queries[tile], pooled_keys[:scored_blocks])
        late_blocks = torch.arange(finished_for_first, scores.size(1), device=scores.device)
        scores[:, finished_for_first:].masked_fill_(late_blocks >= finished_blocks[tile, None], UNFINISHED)
        return best_blocks(scores, budget_blocks, blocks_per_group)

    def _selected(self, blocks: Tensor) -> Selected:
        return Selected(blocks, self._index.block, self._depths, self._starts, self._paths)

    def _at_all_rows(self, tensor: Tensor, rows: int) -> Tensor:
        """Spreads the wanted queries' results over all the rank's `rows`, with zeros elsewhere."""
        if isinstance(self._rows, slice):
            return tensor
        return tensor.new_zeros(rows, *tensor.shape[1:]).index_copy_(0, self._rows.long(), tensor)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float, blocks: Tensor) -> tuple[Tensor, Tensor]:
        kv = self._history.fetch(torch.stack([k, v], dim=1))
        if not len(blocks):
            return torch.zeros_like(q), q.new_empty(0)
        out, lse = self._kernel.forward(q[self._rows], kv, self._selected(blocks), scale)
        return self._at_all_rows(out, len(q)), lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, blocks: Tensor, scale: float
    ) -> Gradients:
        kv = self._history.fetch(torch.stack([k, v], dim=1))
        rows = self._rows
        if len(blocks):
            dq, dkv = self._kernel.backward(grad[rows], q[rows], kv, out[rows], lse, self._selected(blocks), scale)
        else:
            dq = q[:0]
            dkv = torch.zeros_like(kv)
        del kv
        dk, dv = self._history.return_gradients(dkv, k.dtype).unbind(1)
        return self._at_all_rows(dq, len(q)), dk, dv
