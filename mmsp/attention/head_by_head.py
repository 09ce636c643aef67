"""Runs a mode on one key head and its query heads at a time, which divides its buffers by the number of key heads."""

import torch
from torch import Tensor

from mmsp.attention.kernels.base import Gradients
from mmsp.attention.mixers import Mode


class Piecewise:
    def __init__(self, mode: Mode) -> None:
        self._mode = mode

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        out, lses = q.new_empty(q.shape), []
        for queries, keys, values, part in zip(
            *(t.tensor_split(k.size(1), dim=1) for t in (q, k, v, out)), strict=True
        ):
            result, lse = self._mode.forward(queries, keys, values, scale)
            part.copy_(result)
            lses.append(lse)
        return out, torch.stack(lses)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        dq, dk, dv = (tensor.new_empty(tensor.shape) for tensor in (q, k, v))
        pieces = zip(*(t.tensor_split(k.size(1), dim=1) for t in (grad, q, k, v, out, dq, dk, dv)), lse, strict=True)
        for grads, queries, keys, values, outs, *parts, lses in pieces:
            for part, result in zip(
                parts, self._mode.backward(grads, queries, keys, values, outs, lses, scale), strict=True
            ):
                part.copy_(result)
        return dq, dk, dv
