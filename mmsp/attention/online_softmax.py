"""Runs a kernel over a list of blocks, and merges the partial results in fp32."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from mmsp.attention.kernels.base import Backend, Gradients, Shapes
from mmsp.distributed.device import to_device
from mmsp.sharding.blocks import Block

Rows = slice | Tensor


def select_rows(ranges: Sequence[range], device: torch.device) -> Rows:
    """A slice where the ranges join up, since that needs no copy."""
    if all(left.stop == right.start for left, right in pairwise(ranges)):
        return slice(ranges[0].start, ranges[-1].stop) if ranges else slice(0, 0)
    rows = np.concatenate([np.arange(piece.start, piece.stop) for piece in ranges])
    return to_device(torch.from_numpy(rows), device)


def _is_all(rows: Rows, count: int) -> bool:
    return isinstance(rows, slice) and rows == slice(0, count)


class RowSum:
    """A sum, in the shape of `like`, of terms that each cover some rows. A single whole term is not copied."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._sum: Tensor | None = None

    def add(self, rows: Rows, term: Tensor) -> None:
        if self._sum is None and _is_all(rows, len(self._like)):
            self._sum = term
            return
        like = self._like
        self._sum = like.new_zeros(like.shape, dtype=torch.float32) if self._sum is None else self._sum.float()
        if isinstance(rows, slice):
            self._sum[rows].add_(term)
        else:
            self._sum.index_add_(0, rows, term.float())

    def result(self) -> Tensor:
        return self._like.new_zeros(self._like.shape) if self._sum is None else self._sum.to(self._like.dtype)


class Softmax:
    """The output and log-sum-exp of queries `q` over the keys merged in so far."""

    def __init__(self, q: Tensor) -> None:
        self._q = q
        self._state: tuple[Tensor, Tensor] | None = None

    def _start(self) -> tuple[Tensor, Tensor]:
        q = self._q
        return q.new_zeros(q.shape), q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)

    def merge(self, rows: Rows, out: Tensor, lse: Tensor) -> None:
        if self._state is None and _is_all(rows, len(self._q)):
            self._state = out, lse
            return
        total, total_lse = self._state or self._start()
        total = total.float()
        weight = torch.sigmoid(lse - total_lse[rows]).unsqueeze(-1)
        total[rows] = total[rows].lerp_(out.float(), weight)
        total_lse[rows] = torch.logaddexp(total_lse[rows], lse)
        self._state = total, total_lse

    def result(self) -> tuple[Tensor, Tensor]:
        out, lse = self._state or self._start()
        return out.to(self._q.dtype), lse


class BlockSet:
    """Blocks with their indices on the device. Built once a micro-batch, and used by every layer."""

    def __init__(
        self,
        blocks: Sequence[Block],
        backend: Backend,
        device: torch.device,
        query_rows: np.ndarray | None = None,
        key_rows: np.ndarray | None = None,
    ) -> None:
        """The two lists give the tensors' rows for those that the blocks count, where these are not the same."""

        def select(ranges: list[range], rows: np.ndarray | None) -> Rows:
            if rows is None:
                return select_rows(ranges, device)
            return to_device(torch.from_numpy(np.concatenate([rows[r.start : r.stop] for r in ranges])), device)

        self._calls = []
        for kernel, batch in backend.calls(blocks):
            shapes = Shapes([(len(block.queries), len(block.keys)) for block in batch], batch[0].causal, device)
            queries = select([block.queries for block in batch], query_rows)
            self._calls.append((kernel, queries, select([block.keys for block in batch], key_rows), shapes))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float, into: Softmax) -> None:
        for kernel, queries, keys, shapes in self._calls:
            into.merge(queries, *kernel.forward(q[queries], k[keys], v[keys], shapes, scale))

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        scale: float,
        into: Sequence[RowSum],
    ) -> None:
        """Adds to the gradients of q, k and v, in that order."""
        for kernel, queries, keys, shapes in self._calls:
            tensors = grad[queries], q[queries], k[keys], v[keys], out[queries], lse[queries]
            terms = kernel.backward(*tensors, shapes, scale)
            for total, rows, term in zip(into, (queries, keys, keys), terms, strict=True):
                total.add(rows, term)


class LocalAttention:
    """Over blocks whose keys are all on this rank."""

    def __init__(self, blocks: BlockSet) -> None:
        self._blocks = blocks

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        softmax = Softmax(q)
        self._blocks.forward(q, k, v, scale, softmax)
        return softmax.result()

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        dq, dk, dv = RowSum(q), RowSum(k), RowSum(v)
        self._blocks.backward(grad, q, k, v, out, lse, scale, (dq, dk, dv))
        return dq.result(), dk.result(), dv.result()
