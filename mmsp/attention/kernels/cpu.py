"""Calls torch's fused attention for the CPU."""

from collections.abc import Sequence

from torch import Tensor

from mmsp.attention.kernels.base import DenseKernel, aten


class CpuKernel(DenseKernel):
    def _forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Sequence[Tensor]:
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, dropout_p=0.0, is_causal=causal, scale=scale)

    def _backward(
        self, grad: Tensor, q: Tensor, out: Tensor, lse: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
    ) -> Sequence[Tensor]:
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, q, k, v, out, lse, dropout_p=0.0, is_causal=causal, scale=scale
        )
