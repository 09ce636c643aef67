"""What a model's layers call to look across tokens. Results outlive gradient checkpointing."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmsp.attention.head_by_head import HeadByHead
from mmsp.attention.kernels.base import Kernel
from mmsp.attention.modes.base import Attention, Group, Mode
from mmsp.attention.offloading import Stash
from mmsp.attention.online_softmax import BlockSet, LocalAttention
from mmsp.sharding.blocks import Block
from mmsp.sharding.layout import count_tokens


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, attention: Attention, scale: float, result: tuple[Tensor, Tensor]
    ) -> Tensor:
        ctx.attention, ctx.scale = attention, scale
        ctx.save_for_backward(q, k, v, *result)
        return result[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return *ctx.attention.backward(grad, *ctx.saved_tensors, ctx.scale), None, None, None


class _OnePass:
    """Serves one forward pass and its backward.

    A layer that calls a second time is being recomputed. It gets its first result back, so neither the attention nor
    its traffic is repeated.
    """

    def __init__(self, stash: Stash) -> None:
        self.stash = stash
        self._kept: dict[Hashable, list[Any]] = {}

    def _attend(self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, scale: float, attention: Attention) -> Tensor:
        k, q = k.to(v.dtype), q.to(v.dtype)
        if layer in self._kept:
            lse, out = map(self.stash.get, reversed(self._kept.pop(layer)))
        else:
            with torch.no_grad():
                out, lse = attention.forward(q, k, v, scale)
            if q.requires_grad or k.requires_grad or v.requires_grad:
                self._kept[layer] = [self.stash.put(out), self.stash.put(lse)]
        return _Attend.apply(q, k, v, attention, scale, (out, lse))


class DecoderMixers(_OnePass):
    """One rank's, for one micro-batch. A rank with no tokens passes a filler token, which is kept out of them."""

    def __init__(self, mode: Mode, group: Group, scored: np.ndarray, stash: Stash, head_by_head: bool = False) -> None:
        """`scored` is a mask over all of the group's tokens."""
        super().__init__(stash)
        self._mode, self._group, self._scored, self._head_by_head = mode, group, scored, head_by_head
        self._tokens = count_tokens(group.layout[group.place])

    def _build(self, group: Group) -> Attention:
        attention = self._mode.attention(group)
        return HeadByHead(attention) if self._head_by_head else attention

    @cached_property
    def _everywhere(self) -> Attention:
        return self._build(self._group)

    @cached_property
    def _at_scored_tokens(self) -> Attention:
        return self._build(replace(self._group, wanted=self._scored))

    def attention(self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, scale: float, scored_only: bool) -> Tensor:
        attention = self._at_scored_tokens if scored_only else self._everywhere
        if self._tokens:
            return self._attend(layer, q, k, v, scale, attention)
        out = self._attend(layer, q[:0], k[:0], v[:0], scale, attention)
        return torch.cat([out, torch.zeros_like(q, dtype=out.dtype)])


class TowerAttention(_OnePass):
    """Full attention inside each of a vision tower's windows, all windows in one batch."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(Stash())
        self._kernel = kernel
        # By identity: a tower hands all its blocks the same one or two tensors of bounds.
        self._windows: dict[Tensor, Attention] = {}

    def __call__(self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, scale: float, bounds: Tensor) -> Tensor:
        if bounds not in self._windows:
            windows = [range(start, stop) for start, stop in pairwise(bounds.tolist()) if stop > start]
            self._windows[bounds] = LocalAttention(
                BlockSet([Block(rows, rows) for rows in windows], self._kernel, q.device)
            )
        return self._attend(layer, q, k, v, scale, self._windows[bounds])
