"""Runs a kernel over a list of blocks, and merges the partial results in fp32."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from mmsp.attention.kernels.base import Backend, Gradients, Shapes
from mmsp.attention.running import Rows, RowSum, Softmax, gradient_sums
from mmsp.distributed.device import to_device
from mmsp.sharding.blocks import Block


def index_rows(ranges: Sequence[range], device: torch.device) -> Rows:
    """Returns an index of the rows in `ranges`. It is a slice where they join up, since that needs no copy."""
    if not ranges:
        return slice(0, 0)
    if all(left.stop == right.start for left, right in pairwise(ranges)):
        return slice(ranges[0].start, ranges[-1].stop)
    rows = np.concatenate([np.arange(piece.start, piece.stop) for piece in ranges])
    return to_device(torch.from_numpy(rows), device)


class WithFusedMerging:
    """Stands for a backend whose partial results are merged by the fused operators."""

    def __init__(self, backend: Backend) -> None:
        self.calls = backend.calls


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

        self._fused = isinstance(backend, WithFusedMerging)
        self._calls = []
        for kernel, batch in backend.calls(blocks):
            shapes = Shapes([(len(block.queries), len(block.keys)) for block in batch], batch[0].causal, device)
            queries = select([block.queries for block in batch], query_rows)
            keys = select([block.keys for block in batch], key_rows)
            self._calls.append((kernel, queries, keys, shapes))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float, into: Softmax) -> None:
        """Merges the blocks' results into the queries' running softmax."""
        for kernel, queries, keys, shapes in self._calls:
            into.merge(queries, *kernel.forward(q[queries], k[keys], v[keys], shapes, scale), self._fused)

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
                total.add(rows, term, self._fused)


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
