"""Fused attention kernels behind one interface. None of them builds a length x length matrix.

Tensors are [tokens, heads, head size], with the blocks of a batch end to end, and a log-sum-exp is fp32
[tokens, heads]. Keys may have fewer heads than queries. Backward takes the output and log-sum-exp *merged over all
blocks*, and gives this batch's share of the gradients.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, groupby
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from mmsp.distributed.device import to_device
from mmsp.sharding.blocks import Block, into_batches

aten = torch.ops.aten
Gradients = tuple[Tensor, Tensor, Tensor]


class Shapes:
    """The query and key counts of a batch's blocks, none of them zero."""

    def __init__(self, sizes: Sequence[tuple[int, int]], causal: bool, device: torch.device) -> None:
        self.causal, self._sizes, self._device = causal, sizes, device
        self.repeats = [(len(list(equal)), *size) for size, equal in groupby(sizes)]
        # Upper bounds. At 1, FlashAttention would take its path for decoding, which rearranges the heads.
        self.longest = [max(2, *side) for side in zip(*sizes, strict=True)]

    @cached_property
    def bounds(self) -> Sequence[Tensor]:
        """Where each block's queries, and each block's keys, start and stop."""
        sides = (list(accumulate(side, initial=0)) for side in zip(*self._sizes, strict=True))
        return [to_device(torch.tensor(side, dtype=torch.int32), self._device) for side in sides]


class Backend(Protocol):
    """A kernel, or several that share the work."""

    def calls(self, blocks: Sequence[Block]) -> Iterator[tuple["Kernel", list[Block]]]:
        """Batches of blocks that together cover `blocks`, each with the kernel that computes it in one call."""


class Kernel(ABC):
    def calls(self, blocks: Sequence[Block]) -> Iterator[tuple["Kernel", list[Block]]]:
        return ((self, batch) for batch in into_batches(blocks))

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, shapes: Shapes, scale: float) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, shapes: Shapes, scale: float
    ) -> Gradients: ...


class DenseKernel(Kernel):
    """Over a kernel that takes [blocks, heads, tokens, head size], so only blocks of one shape at a time."""

    def calls(self, blocks: Sequence[Block]) -> Iterator[tuple[Kernel, list[Block]]]:
        for batch in into_batches(blocks):
            if len(batch) > 2 * len({(len(block.queries), len(block.keys)) for block in batch}):
                batch.sort(key=lambda block: (len(block.queries), len(block.keys)))
            yield self, batch

    @abstractmethod
    def _forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Sequence[Tensor]: ...

    @abstractmethod
    def _backward(
        self, grad: Tensor, q: Tensor, out: Tensor, lse: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
    ) -> Sequence[Tensor]: ...

    def forward(self, q: Tensor, k: Tensor, v: Tensor, shapes: Shapes, scale: float) -> tuple[Tensor, Tensor]:
        out, lse = _join([self._forward(q, k, v, shapes.causal, scale) for q, k, v in _split(shapes, [q], [k, v])])
        return out, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, shapes: Shapes, scale: float
    ) -> Gradients:
        parts = _split(shapes, [grad, q, out, lse], [k, v])
        dq, dk, dv = _join([self._backward(g, q, o, s, k, v, shapes.causal, scale) for g, q, o, s, k, v in parts])
        return dq, dk, dv


def _split(shapes: Shapes, by_query: Sequence[Tensor], by_key: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    def dense(tensor: Tensor, start: int, count: int, length: int) -> Tensor:
        piece = tensor[start : start + count * length]
        # The CPU kernel reads garbage if the last stride is not 1.
        return (piece if piece.stride(-1) == 1 else piece.contiguous()).unflatten(0, (count, length)).transpose(1, 2)

    query_start = key_start = 0
    for count, queries, keys in shapes.repeats:
        yield [dense(t, query_start, count, queries) for t in by_query] + [
            dense(t, key_start, count, keys) for t in by_key
        ]
        query_start, key_start = query_start + count * queries, key_start + count * keys


def _join(results: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    columns = [[tensor.transpose(1, 2).flatten(0, 1) for tensor in column] for column in zip(*results, strict=True)]
    return [column[0] if len(column) == 1 else torch.cat(column) for column in columns]


class CpuKernel(DenseKernel):
    def _forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Sequence[Tensor]:
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, scale=scale)

    def _backward(
        self, grad: Tensor, q: Tensor, out: Tensor, lse: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
    ) -> Sequence[Tensor]:
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, q, k, v, out, lse, 0.0, causal, scale=scale
        )


class EfficientKernel(DenseKernel):
    """torch's CUDA kernel for fp32. It wants a key head for each query head, and pads the log-sum-exp to 32."""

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


class TorchFlashKernel(Kernel):
    """The FlashAttention that torch ships, for bf16 and fp16 on CUDA."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, shapes: Shapes, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = aten._flash_attention_forward(
            q, k, v, *shapes.bounds, *shapes.longest, 0.0, shapes.causal, False, scale=scale
        )
        return out, lse.T

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, shapes: Shapes, scale: float
    ) -> Gradients:
        state = torch.empty(2, dtype=torch.uint64, device=q.device)  # Read only with dropout.
        tensors = grad.contiguous(), q, k, v, out.contiguous(), lse.T.contiguous()
        return aten._flash_attention_backward(
            *tensors, *shapes.bounds, *shapes.longest, 0.0, shapes.causal, state, state, scale=scale
        )


class FlashAttnKernel(Kernel):
    """The flash-attn package."""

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
        self._library._flash_attn_varlen_backward(
            *(grad, q, k, v, out, lse.T.contiguous(), dq, dk, dv, *shapes.bounds, *shapes.longest),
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


class CudnnKernel(DenseKernel):
    """Only for the tiles of `FixedShapes`: it is slow on each new shape, and on some key counts its `dq` is NaN."""

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Sequence[Tensor]:
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal, False, scale=scale)
        return out, lse.view(q.shape[:3])

    def _backward(
        self, grad: Tensor, q: Tensor, out: Tensor, lse: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
    ) -> Sequence[Tensor]:
        seed = torch.zeros((), dtype=torch.long, device=q.device)  # Read only with dropout.
        grad, out = (tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in (grad, out))
        lse = lse.clone(memory_format=torch.contiguous_format)  # A slice of one head's may not be aligned.
        sizes = None, None, None, q.size(2), k.size(2)
        return aten._scaled_dot_product_cudnn_attention_backward(
            grad, q, k, v, out, lse[..., None], seed, seed, *sizes, 0.0, causal, scale=scale
        )
