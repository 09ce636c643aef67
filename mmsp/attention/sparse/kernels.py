"""Defines what a kernel for Qwen4's attention offers, and implements one in plain torch."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from mmsp_models.sizes import tile_rows


class Selected(NamedTuple):
    """Names the keys of each query, in int32. A *depth* counts tokens along a path from its sample's start."""

    # [queries, most blocks]. Block b holds the depths from b * size on, and those past the query's are left out.
    blocks: Tensor
    size: int  # The tokens in a block.
    depths: Tensor  # [queries]
    starts: Tensor  # [queries]: where each query's path starts in `paths`.
    paths: Tensor  # The row of the keys for each depth of each path.


class SparseKernel(Protocol):
    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Returns fp32 [queries, blocks], summed over the heads, from [queries, heads, size] and [blocks, size]."""

    def forward(self, q: Tensor, kv: Tensor, selected: Selected, scale: float) -> tuple[Tensor, Tensor]:
        """Returns the output and the log-sum-exp. `kv` is [tokens, 2, KV heads, head size]."""

    def backward(
        self, grad: Tensor, q: Tensor, kv: Tensor, out: Tensor, lse: Tensor, selected: Selected, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Returns the gradient of `q`, and that of `kv` in fp32."""


class _GatheredTile(NamedTuple):
    """Holds a copy of the selected keys of a few queries, in fp32."""

    queries: slice
    key_rows: Tensor  # [queries * selected keys]: the row in `kv` of each key.
    k: Tensor  # [queries, KV heads, selected keys, head size], as `v` is.
    v: Tensor
    logits: Tensor  # [queries, KV heads, query heads of each, selected keys], scaled and masked.


def _gather_tiles(q: Tensor, kv: Tensor, selected: Selected, scale: float) -> Iterator[_GatheredTile]:
    keys_per_query = selected.blocks.size(1) * selected.size
    tile_size = tile_rows(keys_per_query * kv[0].numel(), q.is_cpu)
    within_block = torch.arange(selected.size, device=q.device)
    kv_heads = kv.size(2)
    for start in range(0, len(q), tile_size):
        tile = slice(start, start + tile_size)
        query_depths = selected.depths[tile, None]
        key_depths = (selected.blocks[tile, :, None] * selected.size + within_block).flatten(1)
        # A depth past the query's reads the query's own key, and is masked below.
        path_indices = selected.starts[tile, None] + torch.minimum(key_depths, query_depths)
        key_rows = selected.paths[path_indices].flatten().long()
        k, v = kv.index_select(0, key_rows).float().view(*key_depths.shape, *kv.shape[1:]).permute(2, 0, 3, 1, 4)
        logits = (q[tile].float() * scale).unflatten(1, (kv_heads, -1)) @ k.mT
        logits.masked_fill_((key_depths > query_depths)[:, None, None], -torch.inf)
        yield _GatheredTile(tile, key_rows, k, v, logits)


class TorchSparseKernel:
    """Computes in fp32, on any device. It copies each query's keys, for a few queries at a time."""

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        query_count, heads, _ = queries.shape
        out = queries.new_empty(query_count, len(keys), dtype=torch.float32)
        all_heads = queries.float().transpose(0, 1).flatten(0, 1)  # [heads * queries, size]
        tile_size = tile_rows(8 * heads * query_count, keys.is_cpu)
        for tile_keys, tile_out in zip(keys.split(tile_size), out.split(tile_size, dim=1), strict=True):
            torch.sum((all_heads @ tile_keys.float().T).relu_().unflatten(0, (heads, query_count)), 0, out=tile_out)
        return out

    def forward(self, q: Tensor, kv: Tensor, selected: Selected, scale: float) -> tuple[Tensor, Tensor]:
        out = q.new_empty(q.shape)
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        for tile, _, _, v, logits in _gather_tiles(q, kv, selected, scale):
            weights = logits.softmax(3)
            out[tile] = (weights @ v).flatten(1, 2)
            # Any logit less the log of its weight is the log-sum-exp, and the largest gives it most exactly.
            lse[tile] = (logits.amax(3) - weights.amax(3).log()).flatten(1)
        return out, lse

    def backward(
        self, grad: Tensor, q: Tensor, kv: Tensor, out: Tensor, lse: Tensor, selected: Selected, scale: float
    ) -> tuple[Tensor, Tensor]:
        dq = q.new_empty(q.shape)
        dkv = torch.zeros_like(kv, dtype=torch.float32)
        by_kv_head = (kv.size(2), -1)
        for tile, key_rows, k, v, logits in _gather_tiles(q, kv, selected, scale):
            tile_grad = grad[tile].float().unflatten(1, by_kv_head)
            tile_q = q[tile].float().unflatten(1, by_kv_head)
            weights = logits.softmax(3)
            logits_grad = torch.ops.aten._softmax_backward_data(scale * tile_grad @ v.mT, weights, 3, torch.float32)
            dq[tile] = (logits_grad @ k).flatten(1, 2)
            dk = (logits_grad.mT @ tile_q).transpose(1, 2)
            dv = (weights.mT @ tile_grad).transpose(1, 2)
            dkv.index_add_(0, key_rows, torch.stack([dk, dv], dim=2).flatten(0, 1))
        return dq, dkv
