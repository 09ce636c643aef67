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


def index_rows(ranges: Sequence[range], device: torch.device) -> Rows:
    """Returns an index of the rows in `ranges`. It is a slice where they join up, since that needs no copy."""
    if not ranges:
        return slice(0, 0)
    if all(left.stop == right.start for left, right in pairwise(ranges)):
        return slice(ranges[0].start, ranges[-1].stop)
    rows = np.concatenate([np.arange(piece.start, piece.stop) for piece in ranges])
    return to_device(torch.from_numpy(rows), device)


def _is_all(rows: Rows, count: int) -> bool:
    return isinstance(rows, slice) and rows == slice(0, count)


class RowSum:
    """Adds up terms that each cover some rows of a tensor shaped as `like`. A single whole term is not copied."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._sum: Tensor | None = None

    def add(self, rows: Rows, term: Tensor) -> None:
        if self._sum is None and _is_all(rows, len(self._like)):
            self._sum = term
            return
        if self._sum is None:
            self._sum = self._like.new_zeros(self._like.shape, dtype=torch.float32)
        else:
            self._sum = self._sum.float()
        if isinstance(rows, slice):
            self._sum[rows].add_(term)
        else:
            self._sum.index_add_(0, rows, term.float())

    def result(self) -> Tensor:
        if self._sum is None:
            return self._like.new_zeros(self._like.shape)
        return self._sum.to(self._like.dtype)


def gradient_sums(*tensors: Tensor) -> list[RowSum]:
    """Returns an empty sum for the gradient of each tensor."""
    return [RowSum(tensor) for tensor in tensors]


class Softmax:
    """Holds the output and the log-sum-exp of the queries `q` over the keys that have been merged in so far."""

    def __init__(self, q: Tensor) -> None:
        self._q = q
        self._state: tuple[Tensor, Tensor] | None = None

    def _without_keys(self) -> tuple[Tensor, Tensor]:
        out = self._q.new_zeros(self._q.shape)
        lse = self._q.new_full(self._q.shape[:2], -torch.inf, dtype=torch.float32)
        return out, lse

    def merge(self, rows: Rows, out: Tensor, lse: Tensor) -> None:
        """Merges in the output and the log-sum-exp of the queries `rows` over some further keys."""
        if self._state is None and _is_all(rows, len(self._q)):
            self._state = out, lse
            return
        total, total_lse = self._state or self._without_keys()
        total = total.float()
        new_share = torch.sigmoid(lse - total_lse[rows]).unsqueeze(-1)  # The new keys' share of the probability.
        total[rows] = total[rows].lerp_(out.float(), new_share)
        total_lse[rows] = torch.logaddexp(total_lse[rows], lse)
        self._state = total, total_lse

    def result(self) -> tuple[Tensor, Tensor]:
        out, lse = self._state or self._without_keys()
        return out.to(self._q.dtype), lse


class BlockSet:
    """Holds blocks with their indices on the device. It is built once a micro-batch, and used by every layer."""

    def __init__(
        self,
        blocks: Sequence[Block],
        backend: Backend,
        device: torch.device,
        query_rows: np.ndarray | None = None,
        key_rows: np.ndarray | None = None,
    ) -> None:
        """`query_rows` and `key_rows` map the rows that the blocks count to the tensors' rows, where those differ."""

        def select(ranges: list[range], rows: np.ndarray | None) -> Rows:
            if rows is None:
                return index_rows(ranges, device)
            mapped = np.concatenate([rows[piece.start : piece.stop] for piece in ranges])
            return to_device(torch.from_numpy(mapped), device)

        self._calls = []
        for kernel, batch in backend.calls(blocks):
            shapes = Shapes([(len(block.queries), len(block.keys)) for block in batch], batch[0].causal, device)
            queries = select([block.queries for block in batch], query_rows)
            keys = select([block.keys for block in batch], key_rows)
            self._calls.append((kernel, queries, keys, shapes))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float, into: Softmax) -> None:
        """Merges the blocks' results into the queries' running softmax."""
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
        """Adds the blocks' gradients of q, k and v to the three sums `into`, in that order."""
        for kernel, queries, keys, shapes in self._calls:
            tensors = grad[queries], q[queries], k[keys], v[keys], out[queries], lse[queries]
            terms = kernel.backward(*tensors, shapes, scale)
            for total, rows, term in zip(into, (queries, keys, keys), terms, strict=True):
                total.add(rows, term)


class LocalAttention:
    """Computes attention over blocks whose keys are all on this rank."""

    def __init__(self, blocks: BlockSet) -> None:
        self._blocks = blocks

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        softmax = Softmax(q)
        self._blocks.forward(q, k, v, scale, softmax)
        return softmax.result()

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        dq, dk, dv = gradient_sums(q, k, v)
        self._blocks.backward(grad, q, k, v, out, lse, scale, (dq, dk, dv))
        return dq.result(), dk.result(), dv.result()
