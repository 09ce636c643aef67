"""Describes the ranks of a run, and holds every way in which mmsp itself talks between them."""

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

from mmsp.distributed.cores import affinity, share_of_cores, usable_cores
from mmsp.distributed.device import is_gpu, keep_fp32_exact, local_device
from mmsp.distributed.mesh import lay_out
from mmsp.distributed.rendezvous import meet
from mmsp.distributed.sizes import ParallelSizes
from mmsp.errors import USER_ERRORS, Interrupted, UserError
from mmsp_models.layers.tensor_group import TensorGroup

PeerTensor = tuple[int, Tensor]  # The other rank, and a contiguous tensor.
T = TypeVar("T")


@dataclass(frozen=True)
class Transfer:
    """Stands for messages that are on their way."""

    works: Sequence[Any]
    sends: Sequence[PeerTensor]  # They are held so that their memory outlives the transfer.
    receives: Sequence[PeerTensor]

    def wait(self) -> list[Tensor]:
        """Waits for all messages, and returns the received tensors in the order in which they were asked for."""
        for work in self.works:
            work.wait()
        return [tensor for _, tensor in self.receives]


def _start_transfer(sends: Sequence[PeerTensor], receives: Sequence[PeerTensor], group: Any) -> Transfer:
    operations = []
    for function, messages in ((dist.irecv, receives), (dist.isend, sends)):
        for peer, tensor in messages:
            if tensor.numel():
                operations.append(dist.P2POp(function, tensor, peer, group))
    assert all(operation.tensor.is_contiguous() for operation in operations), "gloo would be silently wrong"
    works = dist.batch_isend_irecv(operations) if operations else ()
    return Transfer(works, sends, receives)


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
    cores: int = 1  # This rank's share of its node's cores.
    # In these two, None stands for all ranks.
    group: Any = None  # The group that `sum_over_ranks` uses.
    weights_group: Any = None  # The group of `ranks`.
    stage_groups: tuple[Any, Any] | None = None  # The `group` and the `control` of this rank's stage.

    @property
    def ranks(self) -> list[int]:
        """Returns the ranks with the same part of the model as this one, in the order in which a plan counts them."""
        stage_size = self.size // self.stages
        stage_ranks = range(self.stage * stage_size, (self.stage + 1) * stage_size)
        return list(stage_ranks[self.tensor_group.place :: self.tensor_group.size])

    def in_stage(self, stage: int) -> int:
        """Returns the rank that has this one's tokens in another pipeline stage."""
        return self.rank + (stage - self.stage) * (self.size // self.stages)

    @property
    def of_stage(self) -> "World":
        """Returns a world whose sums and agreements leave out the other stages, which are at other micro-batches."""
        if not self.stage_groups:
            return self
        group, control = self.stage_groups
        return replace(self, group=group, control=control)

    @property
    def sequence_group(self) -> Any:
        """Returns the group for attention's traffic. It is not the engine's, so neither queues behind the other."""
        return self.mesh.get_group("sequence")

    @property
    def weights_mesh(self) -> DeviceMesh:
        """Returns the `data` and `sequence` axes as one, over which weights are sharded and gradients summed."""
        everyone: Any = self.weights_group or dist.group.WORLD
        return DeviceMesh.from_group(everyone, self.device.type, self.ranks, mesh_dim_names=("data_sequence",))

    @property
    def holders_mesh(self) -> DeviceMesh:
        """Returns the ranks that have this one's experts, over which those are sharded and their gradients summed."""
        assert self.expert_mesh
        return DeviceMesh.from_group(self.expert_mesh.get_group("holders"), self.device.type)

    def exchange(self, sends: Sequence[PeerTensor], receives: Sequence[PeerTensor], axis: str = "sequence") -> Transfer:
        """Starts all the messages as one batch, which NCCL needs in order not to deadlock.

        There are no tags: messages between two ranks match in order. Both ends leave out empty ones.
        """
        if not sends and not receives:
            return Transfer((), sends, receives)
        return _start_transfer(sends, receives, self.mesh.get_group(axis))

    def exchange_on_host(self, sends: Sequence[PeerTensor], receives: Sequence[PeerTensor]) -> Transfer:
        """Does the same for tensors in host memory, between any ranks."""
        return _start_transfer(sends, receives, self.control)

    def connect(self) -> None:
        """Exchanges a value with each other rank that this one will send messages to. All ranks must call it.

        NCCL allocates a pair's buffers at its first message, which would otherwise come when a step has filled the GPU.
        """
        axes = ("sequence", "pipeline") if self.stages > 1 else ("sequence",)
        for axis in axes:
            members = dist.get_process_group_ranks(self.mesh.get_group(axis))
            place = members.index(self.rank)
            for distance in range(1, len(members)):
                target = members[(place + distance) % len(members)]
                source = members[place - distance]
                sent = torch.zeros(1, device=self.device)
                self.exchange([(target, sent)], [(source, torch.zeros_like(sent))], axis).wait()
        if self.expert_mesh:
            sent = torch.zeros(self.expert_mesh.size(0), device=self.device)
            received = torch.zeros_like(sent)
            dist.all_to_all_single(received, sent, group=self.expert_mesh.get_group("expert"))

    def sum_over_ranks(self, local: Tensor) -> Tensor:
        """Returns the sum over all ranks, through which gradients flow to this rank's own term alone."""
        total = local.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total + (local - local.detach())

    @property
    def store(self) -> Any:
        """Returns the ranks' shared key-value store. Unlike a collective, any thread may use it at any time."""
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
        """Sends a tensor from rank `source` to rank 0 through host memory, and returns it there.

        Only those two ranks take part. All but rank 0 get their own argument back.
        """
        if source == 0:
            return tensor
        if self.rank == source and tensor is not None:
            dist.send_object_list([(tensor.shape, tensor.dtype)], 0, self.control)
            dist.send(tensor.detach().cpu().contiguous(), 0, self.control)
        elif self.rank == 0:
            header: list[Any] = [None]
            dist.recv_object_list(header, source, self.control)
            shape, dtype = header[0]
            tensor = torch.empty(shape, dtype=dtype)
            dist.recv(tensor, source, self.control)
        return tensor

    @contextmanager
    def raising_on_all_ranks(self) -> Iterator[None]:
        """Raises on all ranks a user's mistake that one meets in the body. The body must finish its communication."""
        message = cause = None
        try:
            yield
        except (*USER_ERRORS, OSError) as error:
            message = str(error)
            cause = error.__cause__  # It may be an error in the user's own code, whose traceback a program shows.
        if self.max_over_ranks(message is not None):
            raise UserError(next(text for text in self.all_gather(message) if text is not None)) from cause


def _check_sizes(sizes: ParallelSizes, control: Any) -> None:
    """Raises a `UserError` on all ranks unless they ask for the same sizes, and those divide their number."""
    keys_by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(keys_by_rank, sizes.as_keys(), control)
    differing = [key for key in keys_by_rank[0] if len({keys[key] for keys in keys_by_rank}) > 1]
    if differing:
        raise UserError(f"The nodes differ in {' and '.join(differing)}. Give each the same config.")
    sizes.check_divides(len(keys_by_rank))


def _share_of_cores(control: Any, ranks_on_node: range) -> int:
    affinities: list[Any] = [None] * dist.get_world_size(control)
    dist.all_gather_object(affinities, affinity(), group=control)
    of_node = [cores for rank, cores in enumerate(affinities) if rank in ranks_on_node]
    return share_of_cores(usable_cores(), affinity(), of_node)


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
    nodes = torch.tensor(1 if local_rank == 0 else 0)  # The first rank of each node counts it.
    dist.all_reduce(nodes, group=control)
    try:
        _check_sizes(sizes, control)
        node_size = size // max(1, int(nodes))
        cores = _share_of_cores(control, range(rank - local_rank, rank - local_rank + node_size))
        meshes = lay_out(sizes, device, timeout)
        yield World(rank, size, local_rank, node_size, device, control=control, cores=cores, **meshes)
    except (*USER_ERRORS, Interrupted):
        dist.destroy_process_group()
        raise
    except BaseException:
        # After any other error the peers may be inside a collective, and a tidy shutdown would wait for them.
        if size == 1:
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()
