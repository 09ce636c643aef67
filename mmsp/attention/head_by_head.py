"""Runs attention on one KV head and its query heads at a time, which divides its buffers by the number of KV heads."""

import torch
from torch import Tensor

from mmsp.attention.kernels.base import Gradients
from mmsp.attention.modes.base import Attention


class HeadByHead:
    def __init__(self, inner: Attention) -> None:
        self._inner = inner

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        out, lses = q.new_empty(q.shape), []
        by_head = (tensor.tensor_split(k.size(1), dim=1) for tensor in (q, k, v, out))
        for queries, keys, values, part in zip(*by_head, strict=True):
            result, lse = self._inner.forward(queries, keys, values, scale)
            part.copy_(result)
            lses.append(lse)
        return out, torch.stack(lses)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        dq, dk, dv = (tensor.new_empty(tensor.shape) for tensor in (q, k, v))
        pieces = zip(*(t.tensor_split(k.size(1), dim=1) for t in (grad, q, k, v, out, dq, dk, dv)), lse, strict=True)
        for grads, queries, keys, values, outs, *parts, lses in pieces:
            results = self._inner.backward(grads, queries, keys, values, outs, lses, scale)
            for part, result in zip(parts, results, strict=True):
                part.copy_(result)
        return dq, dk, dv
