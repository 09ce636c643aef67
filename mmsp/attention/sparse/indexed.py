"""One rank's part in Qwen4's attention. It gathers its tokens' whole paths, and selects and attends by itself.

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
from mmsp.sharding.layout import token_places
from mmsp.sharding.paths import tokens_before
from mmsp_models.sizes import IndexHeads, tile_rows


class _Path(NamedTuple):
    """Of one segment's queries that have more blocks behind them than they may keep."""

    queries: range
    tokens: slice  # Its finished blocks, in the list of all paths.


class IndexedAttention:
    """Built once for a micro-batch, and used by every layer."""

    def __init__(self, group: Group, index: IndexHeads) -> None:
        self._kernel, self._index, self._history = group.sparse_kernel, index, History(group, math.inf)
        self._deep: list[_Path] = []
        none = np.empty(0, dtype=np.int64)
        rows, depths, starts, paths = [none], [none], [none], [none]
        row = queries = start = 0
        for _, listed in groupby(group.layout[group.place], key=lambda span: span.segment):
            places, last = token_places(spans := list(listed)), spans[-1]
            path = self._history.rows([*tokens_before(group.segments, last, math.inf), range(last.start, last.stop)])
            wanted = np.arange(len(places)) if group.wanted is None else np.flatnonzero(group.wanted[places])
            if len(wanted):
                own = places[wanted] - last.stop + len(path)
                shallow = int(np.searchsorted(own, index.budget + index.block - 1))
                if deep := range(queries + shallow, queries + len(own)):
                    self._deep.append(_Path(deep, slice(start, start + len(path) // index.block * index.block)))
                for parts, part in zip(
                    (rows, depths, starts, paths), (row + wanted, own, own * 0 + start, path), strict=True
                ):
                    parts.append(part)
                queries, start = queries + len(own), start + len(path)
            row += len(places)
        arrays = [np.concatenate(parts).astype(np.int32) for parts in (rows, depths, starts, paths)]
        self._host_depths = arrays[1]
        chosen, self._depths, self._starts, self._paths = (
            to_device(torch.from_numpy(a), group.world.device) for a in arrays
        )
        self._rows = slice(None) if queries == row else chosen

    def select(self, queries: Tensor, keys: Tensor, block_keys: Callable[[Tensor], Tensor]) -> Tensor:
        """`Selected.blocks`, from the indexer's tensors of this rank's tokens, with any unfinished block."""
        size, count = self._index.block, self._index.budget // self._index.block
        keys, queries = self._history.fetch(keys), queries[self._rows]
        most = min(count, int(self._host_depths.max(initial=0)) // size) + 1
        blocks = torch.arange(most, dtype=torch.int32, device=keys.device).repeat(len(queries), 1)
        finished = (self._depths + 1) // size
        for deep, tokens in self._deep:
            parts = self._paths[tokens].split(size * tile_rows(size * keys.size(1), keys.is_cpu))
            pooled = torch.cat([block_keys(keys.index_select(0, part).unflatten(0, (-1, size))) for part in parts])
            pooled, step = pad(pooled, (0, 0, 0, group_size(len(pooled), count))), tile_rows(len(pooled), keys.is_cpu)
            for tile in (slice(start, min(start + step, deep.stop)) for start in deep[::step]):
                least, width = ((int(self._host_depths[row]) + 1) // size for row in (tile.start, tile.stop - 1))
                groups = group_size(width, count)
                scores = self._kernel.scores(queries[tile], pooled[: width + -width % groups])
                is_later = torch.arange(least, scores.size(1), device=keys.device) >= finished[tile, None]
                scores[:, least:].masked_fill_(is_later, UNFINISHED)
                blocks[tile, :count], blocks[tile, count] = best_blocks(scores, count, groups), finished[tile]
        return blocks

    def _selected(self, blocks: Tensor) -> Selected:
        return Selected(blocks, self._index.block, self._depths, self._starts, self._paths)

    def _at_all_rows(self, tensor: Tensor, rows: int) -> Tensor:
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
        kv, rows = self._history.fetch(torch.stack([k, v], dim=1)), self._rows
        if len(blocks):
            dq, dkv = self._kernel.backward(grad[rows], q[rows], kv, out[rows], lse, self._selected(blocks), scale)
        else:
            dq, dkv = q[:0], torch.zeros_like(kv)
        del kv
        dk, dv = self._history.return_gradients(dkv, k.dtype).unbind(1)
        return self._at_all_rows(dq, len(q)), dk, dv
