"""Lays the ranks out in a grid, and makes the process groups along its axes."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from mmsp.distributed.sizes import ParallelSizes
from mmsp.distributed.tensor_group import MeshTensorGroup

_AXES = "pipeline", "data", "sequence", "tensor"  # Ranks that are neighbours, and so in one node, differ in the last.
_EXPERT_AXES = "pipeline", "holders", "expert", "tensor"  # These divide the same ranks under expert parallelism.


def _new_group(
    grid: Tensor, grid_axes: Sequence[str], along: Sequence[str], timeout: timedelta, backend: str | None = None
) -> Any:
    """Returns the group of the ranks that differ from this one only `along` some axes. All ranks must call it.

    The groups of `init_device_mesh` would ignore the timeout, and may be the engine's.
    """
    dims = [grid_axes.index(axis) for axis in along]
    last_dims = list(range(-len(dims), 0))
    ranks_by_group = grid.movedim(dims, last_dims).flatten(-len(dims)).flatten(0, -2).tolist()
    group, _ = dist.new_subgroups_by_enumeration(ranks_by_group, timeout, backend)
    return group


def _local_mesh(grid: Tensor, groups: dict[str, Any], device: torch.device) -> DeviceMesh:
    """Returns the mesh through this rank that has only the axes in `groups`."""
    coordinates = (grid == dist.get_rank()).nonzero()[0].tolist()
    index = [slice(None) if axis in groups else at for axis, at in zip(_AXES, coordinates, strict=True)]
    ranks = grid[tuple(index)].contiguous()
    axes = tuple(axis for axis in _AXES if axis in groups)
    return DeviceMesh.from_group([groups[axis] for axis in axes], device.type, ranks, mesh_dim_names=axes)


def _expert_mesh(sizes: ParallelSizes, stage: int, device: torch.device, timeout: timedelta) -> DeviceMesh:
    """Returns the mesh of `expert` and `holders`. Neighbours trade tokens, so that those stay in a node if they can."""
    grid = torch.arange(dist.get_world_size()).view(sizes.pipeline, -1, sizes.expert, sizes.tensor)
    axes = "expert", "holders"
    groups = [_new_group(grid, _EXPERT_AXES, [axis], timeout) for axis in axes]
    ranks = grid[stage, :, :, dist.get_rank() % sizes.tensor].T.contiguous()
    return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=axes)


def lay_out(sizes: ParallelSizes, device: torch.device, timeout: timedelta) -> dict[str, Any]:
    """Returns the fields of `World` that say who works with whom. All ranks must call it.

    Each NCCL group takes GPU memory as soon as it is made, so only those are made that will carry something.
    """
    sequence_size = sizes.sequence or dist.get_world_size() // sizes.per_model
    grid = torch.arange(dist.get_world_size()).view(sizes.pipeline, -1, sequence_size, sizes.tensor)

    def group_along(*axes: str, backend: str | None = None) -> Any:
        return _new_group(grid, _AXES, axes, timeout, backend)

    groups = {}
    for axis, size in (("pipeline", sizes.pipeline), ("sequence", sequence_size), ("tensor", sizes.tensor)):
        if size > 1:
            groups[axis] = group_along(axis)
    device_groups = [dist.group.WORLD, *groups.values()]
    if sequence_size == 1:  # Nothing is sent in it, but ring-flash-attn asks it for its size.
        groups["sequence"] = group_along("sequence", backend="gloo")

    fields: dict[str, Any] = {"mesh": _local_mesh(grid, groups, device)}
    stage = groups["pipeline"].rank() if sizes.pipeline > 1 else 0
    if sizes.per_model > 1:
        fields["weights_group"] = group_along("data", "sequence")
        device_groups.append(fields["weights_group"])
    if sizes.tensor > 1:
        fields["tensor_group"] = MeshTensorGroup(DeviceMesh.from_group(groups["tensor"], device.type))
    if sizes.pipeline > 1:
        stage_group = group_along("data", "sequence", "tensor")
        stage_control = group_along("data", "sequence", "tensor", backend="gloo")
        fields |= {"stage": stage, "stages": sizes.pipeline, "stage_groups": (stage_group, stage_control)}
        device_groups.append(stage_group)
    if sizes.expert > 1:
        fields["expert_mesh"] = _expert_mesh(sizes, stage, device, timeout)
        device_groups.append(fields["expert_mesh"].get_group("holders"))

    # NCCL lets some of a group's ranks exchange messages only after all of them have used the group. It also allocates
    # a group's buffers at its first use, which must not come when a step has filled the GPU.
    for group in device_groups:
        dist.all_reduce(torch.zeros(1, device=device), group=group)
    return fields
