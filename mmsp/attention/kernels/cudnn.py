"""Runs a kernel that wants few shapes on the tiles of each block, and a general kernel on the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import pad

from mmsp.attention.kernels.base import Gradients, Kernel, Shapes
from mmsp.attention.kernels.tiling import Tiling
from mmsp.sharding.blocks import Block


@dataclass(frozen=True)
class FixedShapes:
    fixed: Kernel
    general: Kernel
    tiling: Tiling

    def calls(self, blocks: Sequence[Block]) -> Iterator[tuple[Kernel, list[Block]]]:
        rest = []
        for block in blocks:
            for piece, padded_queries in self.tiling.cut(block):
                if padded_queries:
                    yield _Tile(self.fixed, padded_queries), [piece]
                else:
                    rest.append(piece)
        yield from self.general.calls(rest)


class _Tile(Kernel):
    """One block, padded with zeros to its tile's shape. Keys are padded only if causal, where no query sees them."""

    def __init__(self, kernel: Kernel, queries: int) -> None:
        self._kernel, self._queries = kernel, queries

    def _padded(self, shapes: Shapes, by_query: Sequence[Tensor], k: Tensor, v: Tensor) -> tuple[Shapes, list[Tensor]]:
        keys = self._queries if shapes.causal else len(k)
        tensors = [*(_with_rows(t, self._queries) for t in by_query), _with_rows(k, keys), _with_rows(v, keys)]
        return Shapes([(self._queries, keys)], shapes.causal, k.device), tensors

    def forward(self, q: Tensor, k: Tensor, v: Tensor, shapes: Shapes, scale: float) -> tuple[Tensor, Tensor]:
        shapes, (queries, keys, values) = self._padded(shapes, [q], k, v)
        out, lse = self._kernel.forward(queries, keys, values, shapes, scale)
        return out[: len(q)], lse[: len(q)]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, shapes: Shapes, scale: float
    ) -> Gradients:
        shapes, (grad, queries, out, lse, keys, values) = self._padded(shapes, [grad, q, out, lse], k, v)
        dq, dk, dv = self._kernel.backward(grad, queries, keys, values, out, lse, shapes, scale)
        return dq[: len(q)], dk[: len(k)], dv[: len(k)]


def _with_rows(tensor: Tensor, rows: int) -> Tensor:
    """With the plain strides of its shape, also where a size is 1: other strides would count as another shape."""
    if len(tensor) < rows:
        tensor = pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, rows - len(tensor)))
    return tensor.contiguous().view(-1).view(tensor.shape)
