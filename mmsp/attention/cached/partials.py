"""Defines attention's result over some of a query's keys, and merges such results."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmsp.attention.kernels.masked import MASKED, MaskedKernel, make_bias


class Partial(NamedTuple):
    out: Tensor  # [queries, heads, head size]
    lse: Tensor  # [queries, heads], in fp32.


def without_keys(q: Tensor) -> Partial:
    return Partial(torch.zeros_like(q), q.new_full(q.shape[:2], MASKED, dtype=torch.float32))


def merge_stacked(out: Tensor, lse: Tensor) -> Partial:
    """Merges, in fp32, the partial results that are stacked along the first dimension."""
    if len(out) == 1:
        return Partial(out[0], lse[0])
    log_shares = lse.log_softmax(0)
    # Any part's log-sum-exp less the log of its share is the whole's, and the largest gives it most exactly.
    return Partial((out * log_shares.exp()[..., None]).sum(0), lse.amax(0) - log_shares.amax(0))


def merge(partials: Sequence[Partial]) -> Partial:
    if len(partials) == 1:
        return partials[0]
    if len(partials) == 2:  # This takes half the operators.
        first, second = partials
        second_share = torch.sigmoid(second.lse - first.lse)[..., None]
        return Partial(first.out.float().lerp(second.out.float(), second_share), first.lse.logaddexp(second.lse))
    return merge_stacked(torch.stack([part.out for part in partials]), torch.stack([part.lse for part in partials]))


class MaskedAttention:
    """Lets each row of a batch of queries attend to its own keys. All layers with the same mask share one."""

    def __init__(self, kernel: MaskedKernel, visible: Tensor) -> None:
        """`visible` is [batch, queries, keys]."""
        self._kernel = kernel
        self._visible = visible
        self._bias: Tensor | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Partial:
        """`q` is [batch * queries, heads, size], and `k` and `v` are [batch, keys, KV heads, size]."""
        batch, queries, _ = self._visible.shape
        kv_heads = k.size(2)
        sharing = q.size(1) // kv_heads
        if self._bias is None:
            self._bias = make_bias(self._visible.repeat_interleave(sharing, 1), q.dtype)

        # The heads that share a KV head become further queries, so that its keys are read once.
        packed = q.view(batch, queries, kv_heads, sharing, -1).transpose(1, 2).flatten(2, 3)
        out, lse = self._kernel(packed, k.transpose(1, 2), v.transpose(1, 2), self._bias, scale)

        def by_query(tensor: Tensor) -> Tensor:
            return tensor.unflatten(2, (queries, sharing)).transpose(1, 2).flatten(2, 3).flatten(0, 1)

        return Partial(by_query(out), by_query(lse))


class PickedAttention:
    """Lets each query attend to a few rows of the keys, and reads no others."""

    def __init__(self, kernel: MaskedKernel, rows: Tensor, visible: Tensor) -> None:
        """Both are [queries, picks]. A row that is not visible may have any number."""
        self._rows = torch.where(visible, rows, 0)
        self._attention = MaskedAttention(kernel, visible[:, None])

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Partial:
        """`k` and `v` are [rows, KV heads, size]."""
        rows = self._rows
        picked_k, picked_v = (tensor.index_select(0, rows.flatten()).unflatten(0, rows.shape) for tensor in (k, v))
        return self._attention(q, picked_k, picked_v, scale)
