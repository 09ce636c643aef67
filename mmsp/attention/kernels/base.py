"""Defines what every kernel offers.

Tensors are [tokens, heads, head size], with the blocks of a batch end to end, and a log-sum-exp is fp32 [tokens,
heads]. Keys may have fewer heads than queries. Backward takes the output and log-sum-exp *merged over all blocks*, and
gives this batch's share of the gradients.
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


def by_kv_head(kv_heads: int, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Returns, for each KV head, a view of each of the tensors, which are [tokens, heads, ...]."""
    split = [tensor.tensor_split(kv_heads, dim=1) for tensor in tensors]
    return list(zip(*split, strict=True))


class Shapes:
    """Holds the query and key counts of a batch's blocks.

    Each block has keys. In a forward pass some may have no queries, so that their keys are not read, and `q` may have
    spare rows after the last block, for which a kernel returns nothing or anything.
    """

    def __init__(
        self, sizes: Sequence[tuple[int, int]], causal: bool, device: torch.device, most_queries: int = 0
    ) -> None:
        """A kernel is launched for blocks of at least `most_queries`, which keeps that the same as the sizes change."""
        self.causal = causal
        self._device = device
        self._query_counts = [queries for queries, _ in sizes]
        self._key_counts = [keys for _, keys in sizes]
        # Each run of equal blocks is given by its length, and by the queries and keys of one block.
        self.repeats = [(len(list(run)), queries, keys) for (queries, keys), run in groupby(sizes)]
        # These need only be upper bounds. At 1, FlashAttention would take its path for decoding, which rearranges the
        # heads.
        self.longest = [max(2, most_queries, *self._query_counts), max(2, *self._key_counts)]

    @cached_property
    def bounds(self) -> Sequence[Tensor]:
        """Returns the cumulative counts of the blocks' queries and of their keys, from 0, as int32 on the device."""
        bounds = []
        for counts in (self._query_counts, self._key_counts):
            cumulative = torch.tensor(list(accumulate(counts, initial=0)), dtype=torch.int32)
            bounds.append(to_device(cumulative, self._device))
        return bounds


class Backend(Protocol):
    """Stands for a kernel, or for several that share the work."""

    def calls(self, blocks: Sequence[Block]) -> Iterator[tuple["Kernel", list[Block]]]:
        """Yields batches of blocks that together cover `blocks`, each after the kernel that computes it in one call."""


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
    """Adapts a kernel that takes [blocks, heads, tokens, head size], and so only blocks of one shape at a time."""

    def calls(self, blocks: Sequence[Block]) -> Iterator[tuple[Kernel, list[Block]]]:
        for batch in into_batches(blocks):
            distinct_shapes = {_shape(block) for block in batch}
            # Sorting puts equal shapes into one call. It makes the rows need a copy, so it must spare many calls.
            if len(batch) > 2 * len(distinct_shapes):
                batch.sort(key=_shape)
            yield self, batch

    @abstractmethod
    def _forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Sequence[Tensor]: ...

    @abstractmethod
    def _backward(
        self, grad: Tensor, q: Tensor, out: Tensor, lse: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
    ) -> Sequence[Tensor]: ...

    def forward(self, q: Tensor, k: Tensor, v: Tensor, shapes: Shapes, scale: float) -> tuple[Tensor, Tensor]:
        results = []
        for run_q, run_k, run_v in _dense_runs(shapes, by_query=[q], by_key=[k, v]):
            results.append(self._forward(run_q, run_k, run_v, shapes.causal, scale))
        out, lse = _join_runs(results)
        return out, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, shapes: Shapes, scale: float
    ) -> Gradients:
        runs = _dense_runs(shapes, by_query=[grad, q, out, lse], by_key=[k, v])
        results = []
        for run_grad, run_q, run_out, run_lse, run_k, run_v in runs:
            results.append(self._backward(run_grad, run_q, run_out, run_lse, run_k, run_v, shapes.causal, scale))
        dq, dk, dv = _join_runs(results)
        return dq, dk, dv


def _shape(block: Block) -> tuple[int, int]:
    return len(block.queries), len(block.keys)


def _dense_runs(shapes: Shapes, by_query: Sequence[Tensor], by_key: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Yields, for each run of equal blocks, its part of every tensor as [blocks, heads, tokens, ...]."""

    def dense(tensor: Tensor, start: int, blocks: int, length: int) -> Tensor:
        rows = tensor[start : start + blocks * length]
        if rows.stride(-1) != 1:  # The CPU kernel would read garbage.
            rows = rows.contiguous()
        return rows.unflatten(0, (blocks, length)).transpose(1, 2)

    query_start = 0
    key_start = 0
    for blocks, queries, keys in shapes.repeats:
        if queries:
            query_side = [dense(tensor, query_start, blocks, queries) for tensor in by_query]
            key_side = [dense(tensor, key_start, blocks, keys) for tensor in by_key]
            yield query_side + key_side
        query_start += blocks * queries
        key_start += blocks * keys


def _join_runs(results: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Turns each run's results back into [tokens, heads, ...], with the runs end to end."""
    joined = []
    for by_run in zip(*results, strict=True):
        parts = [tensor.transpose(1, 2).flatten(0, 1) for tensor in by_run]
        joined.append(parts[0] if len(parts) == 1 else torch.cat(parts))
    return joined
