"""What every kernel offers.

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
        query_side = [dense(tensor, query_start, count, queries) for tensor in by_query]
        yield query_side + [dense(tensor, key_start, count, keys) for tensor in by_key]
        query_start, key_start = query_start + count * queries, key_start + count * keys


def _join(results: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    columns = [[tensor.transpose(1, 2).flatten(0, 1) for tensor in column] for column in zip(*results, strict=True)]
    return [column[0] if len(column) == 1 else torch.cat(column) for column in columns]
