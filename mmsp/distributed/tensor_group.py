"""Communicates along the tensor axis: a rank's tensor becomes a DTensor with its placement, which torch makes whole.

All ranks of a group hold the same tokens, and make the same calls.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from mmsp_models.layers.tensor_group import TensorGroup


@torch.no_grad()
def added_up(term: Tensor, mesh: DeviceMesh) -> Tensor:
    """Returns the sum of all ranks' terms, without a gradient."""
    return DTensor.from_local(term.contiguous(), mesh, [Partial()]).redistribute(placements=[Replicate()]).to_local()


@torch.no_grad()
def joined(local: Tensor, mesh: DeviceMesh, dim: int, length: int) -> Tensor:
    """Returns the ranks' tensors end to end. The result has `length` along `dim`, divided as by `torch.chunk`."""
    whole = torch.empty(*local.shape[:dim], length, *local.shape[dim + 1 :], device="meta")
    placed = DTensor.from_local(local.contiguous(), mesh, [Shard(dim)], shape=whole.shape, stride=whole.stride())
    return placed.redistribute(placements=[Replicate()]).to_local()


class _Sum(torch.autograd.Function):
    """Sums over the ranks in both passes. The gradient is partial too, where DTensor would take it to be replicated."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, mesh: DeviceMesh) -> Tensor:
        ctx.mesh = mesh
        return added_up(term, mesh)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return added_up(grad, ctx.mesh), None


class MeshTensorGroup(TensorGroup):
    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh = mesh
        self.place = mesh.get_local_rank()
        self.size = mesh.size()

    def sum(self, term: Tensor) -> Tensor:
        return _Sum.apply(term, self._mesh) if term.numel() else term

    def gather(self, local: Tensor) -> Tensor:
        if not local.numel():
            return local.new_empty(self.size, *local.shape)
        return joined(local[None], self._mesh, dim=0, length=self.size)

    def join_columns(self, local: Tensor, columns: int) -> Tensor:
        if not len(local):
            return local.new_empty(0, columns)
        return joined(local, self._mesh, dim=1, length=columns)
