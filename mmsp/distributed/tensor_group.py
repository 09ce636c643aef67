"""What crosses the tensor axis: a rank's tensor becomes a DTensor with its placement, which torch then makes whole.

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
    return DTensor.from_local(term.contiguous(), mesh, [Partial()]).redistribute(placements=[Replicate()]).to_local()


@torch.no_grad()
def joined(own: Tensor, mesh: DeviceMesh, dim: int, length: int) -> Tensor:
    """The ranks' tensors end to end. `length` is the result's along `dim`, which they divide as `torch.chunk` would."""
    whole = torch.empty(*own.shape[:dim], length, *own.shape[dim + 1 :], device="meta")
    placed = DTensor.from_local(own.contiguous(), mesh, [Shard(dim)], shape=whole.shape, stride=whole.stride())
    return placed.redistribute(placements=[Replicate()]).to_local()


class _Sum(torch.autograd.Function):
    """The result's gradient is partial too, where DTensor's own backward pass would take it to be replicated."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, mesh: DeviceMesh) -> Tensor:
        ctx.mesh = mesh
        return added_up(term, mesh)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return added_up(grad, ctx.mesh), None


class MeshTensorGroup(TensorGroup):
    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh, self.place, self.size = mesh, mesh.get_local_rank(), mesh.size()

    def sum(self, term: Tensor) -> Tensor:
        return _Sum.apply(term, self._mesh) if term.numel() else term

    def gather(self, own: Tensor) -> Tensor:
        return joined(own[None], self._mesh, 0, self.size) if own.numel() else own.new_empty(self.size, *own.shape)
