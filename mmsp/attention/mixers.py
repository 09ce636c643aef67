"""What a model calls for attention: a mode under autograd, whose result outlives gradient checkpointing."""

from collections.abc import Hashable
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor

from mmsp.attention.kernels.base import Gradients, Kernel
from mmsp.attention.offloading import Stash
from mmsp.attention.online_softmax import BlockSet, RowSum, Softmax
from mmsp.sharding.blocks import Block


class Mode(Protocol):
    """One rank's part in one round's attention. Tensors are [tokens, heads, head size], and may have no tokens."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp in whatever arrangement `backward` wants it."""

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients: ...


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mode: Mode, scale: float, result: tuple[Tensor, Tensor]
    ) -> Tensor:
        ctx.mode, ctx.scale = mode, scale
        ctx.save_for_backward(q, k, v, *result)
        return result[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return *ctx.mode.backward(grad, *ctx.saved_tensors, ctx.scale), None, None, None


class Attention:
    """Serves one forward pass and its backward.

    A layer that calls a second time is being recomputed. It gets its first result back, so neither the attention nor
    its traffic is repeated.
    """

    def __init__(self, stash: Stash | None = None) -> None:
        self.stash = stash or Stash()
        self._kept: dict[Hashable, list[Any]] = {}

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, layer: Hashable, mode: Mode) -> Tensor:
        k, q = k.to(v.dtype), q.to(v.dtype)
        if layer in self._kept:
            lse, out = map(self.stash.get, reversed(self._kept.pop(layer)))
        else:
            with torch.no_grad():
                out, lse = mode.forward(q, k, v, scale)
            if q.requires_grad or k.requires_grad or v.requires_grad:
                self._kept[layer] = [self.stash.put(out), self.stash.put(lse)]
        return _Attend.apply(q, k, v, mode, scale, (out, lse))


class DecoderAttention(Attention):
    def __init__(self, mode: Mode, tokens: int, scored_only: Mode | None = None, stash: Stash | None = None) -> None:
        """Rows beyond `tokens` are filler: they attend to nothing, and nothing attends to them.

        `scored_only` serves the last layer, whose output is read at scored tokens alone.
        """
        super().__init__(stash)
        self._mode, self._tokens = mode, tokens
        self.scored_only = scored_only and DecoderAttention(scored_only, tokens, stash=self.stash)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, layer: Hashable) -> Tensor:
        if len(q) == self._tokens:
            return self._attend(q, k, v, scale, layer, self._mode)
        out = self._attend(q[: self._tokens], k[: self._tokens], v[: self._tokens], scale, layer, self._mode)
        return torch.cat([out, torch.zeros_like(q[self._tokens :], dtype=out.dtype)])


class WindowAttention(Attention):
    """A vision tower's: full attention inside each window, all windows in one batch."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self._kernel = kernel
        self._modes: dict[Tensor, Mode] = {}  # By identity: a tower hands all its blocks the same one or two tensors.

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, layer: Hashable, bounds: Tensor) -> Tensor:
        if bounds not in self._modes:
            windows = [range(start, stop) for start, stop in pairwise(bounds.tolist()) if stop > start]
            self._modes[bounds] = _Local(BlockSet([Block(rows, rows) for rows in windows], self._kernel, q.device))
        return self._attend(q, k, v, scale, layer, self._modes[bounds])


class _Local:
    def __init__(self, blocks: BlockSet) -> None:
        self._blocks = blocks

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        softmax = Softmax(q)
        self._blocks.forward(q, k, v, scale, softmax)
        return softmax.result()

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        dq, dk, dv = RowSum(q), RowSum(k), RowSum(v)
        self._blocks.backward(grad, q, k, v, out, lse, scale, (dq, dk, dv))
        return dq.result(), dk.result(), dv.result()
