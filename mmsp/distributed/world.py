"""The ranks of a run, and every way in which mmsp itself talks between them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from mmsp.distributed.device import is_gpu, keep_fp32_exact, local_device
from mmsp.distributed.rendezvous import meet
from mmsp.distributed.sizes import ParallelSizes
from mmsp.distributed.tensor_group import MeshTensorGroup
from mmsp.errors import USER_ERRORS, Interrupted, UserError
from mmsp_models.layers.tensor_group import TensorGroup

PeerTensor = tuple[int, Tensor]  # The other rank, and a contiguous tensor.
T = TypeVar("T")
_AXES = "pipeline", "data", "sequence", "tensor"  # Ranks that are neighbours, and so in one node, differ in the last.


@dataclass(frozen=True)
class Transfer:
    works: Sequence[Any]
    sends: Sequence[PeerTensor]  # Held so that their memory outlives the transfer.
    receives: Sequence[PeerTensor]

    def wait(self) -> list[Tensor]:
        for work in self.works:
            work.wait()
        return [tensor for _, tensor in self.receives]


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    node_size: int
    device: torch.device
    # It has the axis `sequence`, which with adaptive groups spans all ranks, and `pipeline` and `tensor` if in use.
    mesh: DeviceMesh
    control: Any  # A gloo group of all ranks, for agreeing on things without stopping a GPU.
    # The ranks of `data` and `sequence` along two other axes: `expert`, and `holders` of the same experts.
    expert_mesh: DeviceMesh | None = None
    tensor_group: TensorGroup = TensorGroup()  # noqa: RUF009
    stage: int = 0
    stages: int = 1
    # None stands for all ranks.
    group: Any = None  # That `sum_over_ranks` uses.
    weights_group: Any = None  # Of `ranks`.
    stage_groups: tuple[Any, Any] | None = None  # The `group` and the `control` of this rank's stage.

    @property
    def ranks(self) -> list[int]:
        """Those with the same part of the model as this one, in the order in which a plan's groups count them."""
        count = self.size // self.stages
        return list(
            range(self.stage * count + self.tensor_group.place, (self.stage + 1) * count, self.tensor_group.size)
        )

    def in_stage(self, stage: int) -> int:
        """The rank that has this one's tokens there."""
        return self.rank + (stage - self.stage) * (self.size // self.stages)

    @property
    def of_stage(self) -> "World":
        """Its sums and agreements leave out the other stages, which are at other micro-batches."""
        return replace(self, group=self.stage_groups[0], control=self.stage_groups[1]) if self.stage_groups else self

    @property
    def sequence_group(self) -> Any:
        """Carries attention's traffic, apart from the engine's so that neither queues behind the other."""
        return self.mesh.get_group("sequence")

    @property
    def weights_mesh(self) -> DeviceMesh:
        """Weights are sharded, and gradients summed, over the `data` and `sequence` axes as one."""
        everyone: Any = self.weights_group or dist.group.WORLD
        return DeviceMesh.from_group(everyone, self.device.type, self.ranks, mesh_dim_names=("data_sequence",))

    @property
    def holders_mesh(self) -> DeviceMesh:
        """The same for the weights of this rank's experts."""
        assert self.expert_mesh
        return DeviceMesh.from_group(self.expert_mesh.get_group("holders"), self.device.type)

    def exchange(self, sends: Sequence[PeerTensor], receives: Sequence[PeerTensor], axis: str = "sequence") -> Transfer:
        """Starts all the messages as one batch, which NCCL needs in order not to deadlock.

        There are no tags: messages between two ranks match in order. Both ends leave out empty ones.
        """
        operations = [
            dist.P2POp(operation, tensor, peer, self.mesh.get_group(axis))
            for operation, messages in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in messages
            if tensor.numel()
        ]
        assert all(operation.tensor.is_contiguous() for operation in operations), "gloo would be silently wrong"
        return Transfer(dist.batch_isend_irecv(operations) if operations else (), sends, receives)

    def connect(self) -> None:
        """Exchanges a value with each other rank that this one will send messages to. All ranks must call it.

        NCCL allocates a pair's buffers at its first message, which would otherwise come when a step has filled the GPU.
        """
        axes = ("sequence", "pipeline") if self.stages > 1 else ("sequence",)
        for axis in axes:
            members = dist.get_process_group_ranks(self.mesh.get_group(axis))
            place = members.index(self.rank)
            for distance in range(1, len(members)):
                after, before = members[(place + distance) % len(members)], members[place - distance]
                sent, received = (torch.zeros(1, device=self.device) for _ in range(2))
                self.exchange([(after, sent)], [(before, received)], axis).wait()
        if self.expert_mesh:
            sent, received = (torch.zeros(self.expert_mesh.size(0), device=self.device) for _ in range(2))
            dist.all_to_all_single(received, sent, group=self.expert_mesh.get_group("expert"))

    def sum_over_ranks(self, local: Tensor) -> Tensor:
        """The sum over all ranks, through which gradients flow to this rank's own term alone."""
        total = local.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total + (local - local.detach())

    @property
    def store(self) -> Any:
        """Keys and values that all ranks share. Unlike a collective, any thread may use it at any time."""
        return dist.distributed_c10d._get_default_store()

    def barrier(self) -> None:
        dist.barrier(self.control)

    def max_over_ranks(self, value: float) -> float:
        tensor = torch.tensor(value, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.control)
        return tensor.item()

    def all_gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.control.size()
        dist.all_gather_object(values, value, self.control)
        return values

    def to_first_rank(self, source: int, tensor: Tensor | None) -> Tensor | None:
        """Through host memory. Only the two ranks take part, and the others get their own argument back."""
        if source and self.rank == source and tensor is not None:
            dist.send_object_list([(tensor.shape, tensor.dtype)], 0, self.control)
            dist.send(tensor.detach().cpu().contiguous(), 0, self.control)
        elif source and self.rank == 0:
            kind: list[Any] = [None]
            dist.recv_object_list(kind, source, self.control)
            dist.recv(tensor := torch.empty(kind[0][0], dtype=kind[0][1]), source, self.control)
        return tensor

    @contextmanager
    def raising_on_all_ranks(self) -> Iterator[None]:
        """A user's mistake that one rank meets in the body is raised on all. The body must finish any communication."""
        message = None
        try:
            yield
        except (*USER_ERRORS, OSError) as error:
            message = str(error)
        if self.max_over_ranks(message is not None):
            raise UserError(next(text for text in self.all_gather(message) if text is not None))


def _own_group(grid: Tensor, dims: Sequence[int], timeout: timedelta, backend: str | None = None) -> Any:
    """Of the ranks that differ from this one only along `dims`.

    The groups of `init_device_mesh` would ignore the timeout, and may be the engine's.
    """
    lists = grid.movedim(list(dims), list(range(-len(dims), 0))).flatten(-len(dims)).flatten(0, -2).tolist()
    return dist.new_subgroups_by_enumeration(lists, timeout, backend)[0]


def _own_mesh(grid: Tensor, groups: dict[str, Any], device: torch.device) -> DeviceMesh:
    """Makes the mesh through this rank that has only the axes in `groups`."""
    place = (grid == dist.get_rank()).nonzero()[0].tolist()
    index = tuple(slice(None) if axis in groups else at for axis, at in zip(_AXES, place, strict=True))
    names = tuple(axis for axis in _AXES if axis in groups)
    own_groups = [groups[axis] for axis in names]
    return DeviceMesh.from_group(own_groups, device.type, grid[index].contiguous(), mesh_dim_names=names)


def _lay_out(sizes: ParallelSizes, device: torch.device, timeout: timedelta) -> dict[str, Any]:
    """Returns the fields of `World` that say who works with whom.

    Each NCCL group takes GPU memory as soon as it is made, so only those are made that will carry something.
    """
    sequence_size = sizes.sequence or dist.get_world_size() // sizes.per_model
    grid = torch.arange(dist.get_world_size()).view(sizes.pipeline, -1, sequence_size, sizes.tensor)
    groups = {}
    for axis, size in (("pipeline", sizes.pipeline), ("sequence", sequence_size), ("tensor", sizes.tensor)):
        if size > 1:
            groups[axis] = _own_group(grid, [_AXES.index(axis)], timeout)
    on_device = [dist.group.WORLD, *groups.values()]
    if sequence_size == 1:  # Nothing is sent in it, but ring-flash-attn asks it for its size.
        groups["sequence"] = _own_group(grid, [_AXES.index("sequence")], timeout, "gloo")
    fields: dict[str, Any] = {"mesh": _own_mesh(grid, groups, device)}
    stage = groups["pipeline"].rank() if sizes.pipeline > 1 else 0
    if sizes.per_model > 1:
        fields["weights_group"] = _own_group(grid, [1, 2], timeout)
        on_device.append(fields["weights_group"])
    if sizes.tensor > 1:
        fields["tensor_group"] = MeshTensorGroup(DeviceMesh.from_group(groups["tensor"], device.type))
    if sizes.pipeline > 1:
        stage_group = _own_group(grid, [1, 2, 3], timeout)
        stage_control = _own_group(grid, [1, 2, 3], timeout, "gloo")
        fields |= {"stage": stage, "stages": sizes.pipeline, "stage_groups": (stage_group, stage_control)}
        on_device.append(stage_group)
    if sizes.expert > 1:  # Neighbours trade tokens, so that those stay within a node if they can.
        grid = grid.view(sizes.pipeline, -1, sizes.expert, sizes.tensor)
        experts = _own_group(grid, [2], timeout)
        holders = _own_group(grid, [1], timeout)
        own = grid[stage, :, :, dist.get_rank() % sizes.tensor].T.contiguous()
        names = "expert", "holders"
        fields["expert_mesh"] = DeviceMesh.from_group([experts, holders], device.type, own, mesh_dim_names=names)
        on_device.append(holders)
    # NCCL lets some of a group's ranks exchange messages only after all of them have used the group. It also allocates
    # a group's buffers at its first use, which must not come when a step has filled the GPU.
    for group in on_device:
        dist.all_reduce(torch.zeros(1, device=device), group=group)
    return fields


def _check_sizes(sizes: ParallelSizes, control: Any) -> None:
    asked: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(asked, sizes.as_keys(), control)
    if differing := [key for key, size in asked[0].items() if any(other[key] != size for other in asked)]:
        raise UserError(f"The nodes differ in {' and '.join(differing)}. Give each the same config.")
    sizes.check_divides(len(asked))


@contextmanager
def join_world(timeout_seconds: int, sizes: ParallelSizes = ParallelSizes()) -> Iterator[World]:  # noqa: B008
    """Joins the ranks that the launcher's variables describe, or runs alone."""
    timeout = timedelta(seconds=timeout_seconds)
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    device = local_device(local_rank)
    store, rank, size = meet(timeout_seconds)
    torch.get_device_module(device).set_device(device)
    keep_fp32_exact()
    device_backend = dist.get_default_backend_for_device(device)
    backend = f"cpu:gloo,{device.type}:{device_backend}" if is_gpu(device) else "gloo"
    # NCCL must be told its device: from torch 2.15 it no longer follows `set_device`.
    device_id = None if device_backend == "gloo" else device
    dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=size, device_id=device_id)
    control: Any = dist.new_group(timeout=timeout, backend="gloo")
    nodes = torch.tensor(int(local_rank == 0))
    dist.all_reduce(nodes, group=control)
    try:
        _check_sizes(sizes, control)
        node_size = size // max(1, int(nodes))
        yield World(rank, size, local_rank, node_size, device, control=control, **_lay_out(sizes, device, timeout))
    except (*USER_ERRORS, Interrupted):
        dist.destroy_process_group()
        raise
    except BaseException:
        # After any other error the peers may be inside a collective, and a tidy shutdown would wait for them.
        if size == 1:
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()
