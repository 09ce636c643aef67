"""Calls torch's memory-efficient attention, the only CUDA kernel that takes fp32."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from mmsp.attention.kernels.base import DenseKernel, aten

_LSE_ALIGNMENT = 32


class EfficientKernel(DenseKernel):
    """Adapts a kernel that wants a KV head for each query head, and pads the log-sum-exp to a multiple of 32."""

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Sequence[Tensor]:
        heads_per_kv_head = q.size(1) // k.size(1)
        if heads_per_kv_head > 1:
            k = k.repeat_interleave(heads_per_kv_head, 1)
            v = v.repeat_interleave(heads_per_kv_head, 1)
        out, lse, _, _ = aten._scaled_dot_product_efficient_attention(
            q, k, v, attn_bias=None, compute_log_sumexp=True, dropout_p=0.0, is_causal=causal, scale=scale
        )
        return out, lse[..., : q.size(2)]

    def _backward(
        self, grad: Tensor, q: Tensor, out: Tensor, lse: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
    ) -> Sequence[Tensor]:
        heads_per_kv_head = q.size(1) // k.size(1)
        k = k.repeat_interleave(heads_per_kv_head, 1)
        v = v.repeat_interleave(heads_per_kv_head, 1)
        out = out.transpose(1, 2).contiguous().transpose(1, 2)  # It assumes this layout, whatever the strides say.
        lse = pad(lse, (0, -q.size(2) % _LSE_ALIGNMENT), value=torch.inf).contiguous()
        seed = torch.zeros((), dtype=torch.long)  # It is read only with dropout.
        dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
            grad,
            q,
            k,
            v,
            attn_bias=None,
            out=out,
            logsumexp=lse,
            philox_seed=seed,
            philox_offset=seed,
            dropout_p=0.0,
            grad_input_mask=[True, True, True, False],  # The last is for the bias.
            is_causal=causal,
            scale=scale,
        )
        by_kv_head = (-1, heads_per_kv_head)
        return dq, dk.unflatten(1, by_kv_head).sum(2), dv.unflatten(1, by_kv_head).sum(2)
