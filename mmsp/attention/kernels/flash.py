"""Calls FlashAttention, from torch itself or from the flash-attn package."""

import torch
from torch import Tensor

from mmsp.attention.kernels.base import Gradients, Kernel, Shapes, aten


class TorchFlashKernel(Kernel):
    """Calls the FlashAttention that torch ships, for bf16 and fp16 on CUDA."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, shapes: Shapes, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = aten._flash_attention_forward(
            q,
            k,
            v,
            *shapes.bounds,
            *shapes.longest,
            dropout_p=0.0,
            is_causal=shapes.causal,
            return_debug_mask=False,
            scale=scale,
        )
        return out, lse.T

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, shapes: Shapes, scale: float
    ) -> Gradients:
        rng_state = torch.empty(2, dtype=torch.uint64, device=q.device)  # It is read only with dropout.
        tensors = grad.contiguous(), q, k, v, out.contiguous(), lse.T.contiguous()
        return aten._flash_attention_backward(
            *tensors,
            *shapes.bounds,
            *shapes.longest,
            dropout_p=0.0,
            is_causal=shapes.causal,
            rng_state=rng_state,
            unused=rng_state,
            scale=scale,
        )


class FlashAttnKernel(Kernel):
    """Calls the flash-attn package."""

    def __init__(self) -> None:
        from flash_attn import flash_attn_interface

        self._library = flash_attn_interface

    def forward(self, q: Tensor, k: Tensor, v: Tensor, shapes: Shapes, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = self._library._flash_attn_varlen_forward(
            q, k, v, *shapes.bounds, *shapes.longest, dropout_p=0.0, softmax_scale=scale, causal=shapes.causal
        )
        return out, lse.T

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, shapes: Shapes, scale: float
    ) -> Gradients:
        dq, dk, dv = (tensor.new_empty(tensor.shape) for tensor in (q, k, v))
        tensors = grad, q, k, v, out, lse.T.contiguous(), dq, dk, dv
        self._library._flash_attn_varlen_backward(
            *tensors,
            *shapes.bounds,
            *shapes.longest,
            dropout_p=0.0,
            softmax_scale=scale,
            causal=shapes.causal,
            window_size_left=-1,
            window_size_right=-1,
            softcap=0.0,
            alibi_slopes=None,
            deterministic=False,
        )
        return dq, dk, dv
