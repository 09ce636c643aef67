"""torch's memory-efficient attention, the only CUDA kernel that takes fp32."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from mmsp.attention.kernels.base import DenseKernel, aten


class EfficientKernel(DenseKernel):
    """It wants a KV head for each query head, and pads the log-sum-exp to 32."""

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Sequence[Tensor]:
        k, v = (tensor.repeat_interleave(q.size(1) // tensor.size(1), 1) for tensor in (k, v))
        out, lse, _, _ = aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.0, causal, scale=scale)
        return out, lse[..., : q.size(2)]

    def _backward(
        self, grad: Tensor, q: Tensor, out: Tensor, lse: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
    ) -> Sequence[Tensor]:
        group = q.size(1) // k.size(1)
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        out = out.transpose(1, 2).contiguous().transpose(1, 2)  # It assumes this layout, whatever the strides say.
        lse = pad(lse, (0, -q.size(2) % 32), value=torch.inf).contiguous()
        seed = torch.zeros((), dtype=torch.long)  # Read only with dropout.
        dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
            grad, q, k, v, None, out, lse, seed, seed, 0.0, [True, True, True, False], causal, scale=scale
        )
        return dq, dk.unflatten(1, (-1, group)).sum(2), dv.unflatten(1, (-1, group)).sum(2)
