"""Calls cuDNN's attention, which wants few shapes. It gets the tiles of each block, and a general kernel the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from mmsp.attention.kernels.base import DenseKernel, Gradients, Kernel, Shapes, aten
from mmsp.attention.kernels.tiling import Tiling
from mmsp.sharding.blocks import Block


class CudnnKernel(DenseKernel):
    """Serves only the tiles of `FixedShapes`: it is slow on each new shape, and on some key counts `dq` is NaN."""

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Sequence[Tensor]:
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(
            q, k, v, attn_bias=None, compute_log_sumexp=True, dropout_p=0.0, is_causal=causal, scale=scale
        )
        return out, lse.view(q.shape[:3])

    def _backward(
        self, grad: Tensor, q: Tensor, out: Tensor, lse: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
    ) -> Sequence[Tensor]:
        seed = torch.zeros((), dtype=torch.long, device=q.device)  # It is read only with dropout.
        grad, out = (tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in (grad, out))
        lse = lse.clone(memory_format=torch.contiguous_format)  # A slice of one head's may not be aligned.
        return aten._scaled_dot_product_cudnn_attention_backward(
            grad,
            q,
            k,
            v,
            out,
            lse[..., None],
            philox_seed=seed,
            philox_offset=seed,
            attn_bias=None,
            cum_seq_q=None,
            cum_seq_k=None,
            max_q=q.size(2),
            max_k=k.size(2),
            dropout_p=0.0,
            is_causal=causal,
            scale=scale,
        )


@dataclass(frozen=True)
class FixedShapes:
    """Gives the tiles of each block to the `fixed` kernel, and the rest to the `general` one."""

    fixed: Kernel
    general: Kernel
    tiling: Tiling

    def calls(self, blocks: Sequence[Block]) -> Iterator[tuple[Kernel, list[Block]]]:
        rest = []
        for block in blocks:
            for piece, padded_queries in self.tiling.cut(block):
                if padded_queries:
                    yield _FixedTile(self.fixed, padded_queries), [piece]
                else:
                    rest.append(piece)
        yield from self.general.calls(rest)


class _FixedTile(Kernel):
    """Pads one block with zeros to its tile's shape. Keys are padded only if causal, where no query sees them."""

    def __init__(self, kernel: Kernel, queries: int) -> None:
        self._kernel = kernel
        self._queries = queries

    def _padded(self, shapes: Shapes, by_query: Sequence[Tensor], k: Tensor, v: Tensor) -> tuple[Shapes, list[Tensor]]:
        """Returns the tile's shape, and the padded tensors in the order in which they were given."""
        keys = self._queries if shapes.causal else len(k)
        tensors = [_with_rows(tensor, self._queries) for tensor in by_query]
        tensors += [_with_rows(k, keys), _with_rows(v, keys)]
        return Shapes([(self._queries, keys)], shapes.causal, k.device), tensors

    def forward(self, q: Tensor, k: Tensor, v: Tensor, shapes: Shapes, scale: float) -> tuple[Tensor, Tensor]:
        shapes, (padded_q, padded_k, padded_v) = self._padded(shapes, [q], k, v)
        out, lse = self._kernel.forward(padded_q, padded_k, padded_v, shapes, scale)
        return out[: len(q)], lse[: len(q)]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, shapes: Shapes, scale: float
    ) -> Gradients:
        shapes, (grad, padded_q, out, lse, padded_k, padded_v) = self._padded(shapes, [grad, q, out, lse], k, v)
        dq, dk, dv = self._kernel.backward(grad, padded_q, padded_k, padded_v, out, lse, shapes, scale)
        return dq[: len(q)], dk[: len(k)], dv[: len(k)]


def _with_rows(tensor: Tensor, rows: int) -> Tensor:
    """Pads a tensor with rows of zeros, and gives it the plain strides of its shape, also where a size is 1.

    To cuDNN, other strides would count as another shape.
    """
    if len(tensor) < rows:
        tensor = pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, rows - len(tensor)))
    return tensor.contiguous().view(-1).view(tensor.shape)
