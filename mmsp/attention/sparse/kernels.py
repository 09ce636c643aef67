"""What a kernel for Qwen4's attention offers, and the one in plain torch."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from mmsp_models.sizes import tile_rows


class Selected(NamedTuple):
    """The keys of each query, all in int32. A *depth* counts tokens along the query's path from its sample's start."""

    blocks: (
        Tensor  # [queries, most]. Block b holds the depths from b * size on, and those past the query's are left out.
    )
    size: int
    depths: Tensor  # [queries]
    starts: Tensor  # [queries]: where the query's path starts in `paths`,
    paths: Tensor  # which gives the row of the keys for each depth.


class SparseKernel(Protocol):
    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        """fp32 [queries, blocks], summed over the heads, from [queries, heads, size] and [blocks, size]."""

    def forward(self, q: Tensor, kv: Tensor, selected: Selected, scale: float) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp. `kv` is [tokens, 2, KV heads, head size]."""

    def backward(
        self, grad: Tensor, q: Tensor, kv: Tensor, out: Tensor, lse: Tensor, selected: Selected, scale: float
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `q`, and in fp32 of `kv`."""


class TorchSparseKernel:
    """In fp32, on any device. It copies each query's keys, for a few queries at a time."""

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        out, heads = queries.new_empty(len(queries), len(keys), dtype=torch.float32), queries.float().transpose(0, 1)
        step, flat = tile_rows(8 * heads.size(0) * heads.size(1), keys.is_cpu), heads.flatten(0, 1)
        for part, total in zip(keys.split(step), out.split(step, dim=1), strict=True):
            torch.sum((flat @ part.float().T).relu_().unflatten(0, heads.shape[:2]), 0, out=total)
        return out

    def _tiles(
        self, q: Tensor, kv: Tensor, selected: Selected, scale: float
    ) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor]]:
        """The queries, their keys' rows, and for each KV head their keys, their values and their scaled logits."""
        blocks, size, depths, starts, paths = selected
        count, within = tile_rows(blocks.size(1) * size * kv[0].numel(), q.is_cpu), torch.arange(size, device=q.device)
        for tile in (slice(start, start + count) for start in range(0, len(q), count)):
            asked = (blocks[tile, :, None] * size + within).flatten(1)
            rows = paths[starts[tile, None] + torch.minimum(asked, depths[tile, None])].flatten().long()
            k, v = kv.index_select(0, rows).float().view(*asked.shape, *kv.shape[1:]).permute(2, 0, 3, 1, 4)
            logits = (q[tile].float() * scale).unflatten(1, (kv.size(2), -1)) @ k.mT
            yield tile, rows, k, v, logits.masked_fill_((asked > depths[tile, None])[:, None, None], -torch.inf)

    def forward(self, q: Tensor, kv: Tensor, selected: Selected, scale: float) -> tuple[Tensor, Tensor]:
        out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
        for tile, _, _, v, logits in self._tiles(q, kv, selected, scale):
            weights = logits.softmax(3)
            out[tile], lse[tile] = (weights @ v).flatten(1, 2), (logits.amax(3) - weights.amax(3).log()).flatten(1)
        return out, lse

    def backward(
        self, grad: Tensor, q: Tensor, kv: Tensor, out: Tensor, lse: Tensor, selected: Selected, scale: float
    ) -> tuple[Tensor, Tensor]:
        dq, dkv = q.new_empty(q.shape), torch.zeros_like(kv, dtype=torch.float32)
        for tile, rows, k, v, logits in self._tiles(q, kv, selected, scale):
            grads, queries = (tensor[tile].float().unflatten(1, (kv.size(2), -1)) for tensor in (grad, q))
            weights = logits.softmax(3)
            logits_grad = torch.ops.aten._softmax_backward_data(scale * grads @ v.mT, weights, 3, torch.float32)
            dq[tile] = (logits_grad @ k).flatten(1, 2)
            terms = (logits_grad.mT @ queries).transpose(1, 2), (weights.mT @ grads).transpose(1, 2)
            dkv.index_add_(0, rows, torch.stack(terms, dim=2).flatten(0, 1))
        return dq, dkv
