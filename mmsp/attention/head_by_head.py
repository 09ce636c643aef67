"""Runs attention on one KV head and its query heads at a time, which divides its buffers by the number of KV heads."""

import torch
from torch import Tensor

from mmsp.attention.kernels.base import Gradients, by_kv_head
from mmsp.attention.modes.base import Attention


class HeadByHead:
    def __init__(self, inner: Attention) -> None:
        self._inner = inner

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """Returns the output, and the inner attention's log-sum-exps stacked by KV head."""
        out = q.new_empty(q.shape)
        lses = []
        for head_q, head_k, head_v, head_out in by_kv_head(k.size(1), q, k, v, out):
            result, lse = self._inner.forward(head_q, head_k, head_v, scale)
            head_out.copy_(result)
            lses.append(lse)
        return out, torch.stack(lses)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        dq, dk, dv = (tensor.new_empty(tensor.shape) for tensor in (q, k, v))
        inputs = by_kv_head(k.size(1), grad, q, k, v, out)
        gradients = by_kv_head(k.size(1), dq, dk, dv)
        for head, (head_grad, head_q, head_k, head_v, head_out) in enumerate(inputs):
            results = self._inner.backward(head_grad, head_q, head_k, head_v, head_out, lse[head], scale)
            for gradient, result in zip(gradients[head], results, strict=True):
                gradient.copy_(result)
        return dq, dk, dv
