"""FSDP2: weights, gradients and optimiser sharded over all ranks, and spread experts over those that hold the same."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from mmsp.distributed.device import is_gpu
from mmsp.distributed.world import World
from mmsp.engines.base import Blueprint
from mmsp.engines.shares import Shares
from mmsp.engines.updating import Updater


class FsdpEngine:
    has_local_state = True

    def __init__(self, blueprint: Blueprint, world: World, offload: bool) -> None:
        self._root, self._world = blueprint.root, world
        precision, mesh = blueprint.precision, world.weights_mesh
        # Inputs are not cast: a tower's rope tables are fp32 on purpose.
        policy = MixedPrecisionPolicy(precision.compute, torch.float32, cast_forward_inputs=False)
        placement = CPUOffloadPolicy(pin_memory=is_gpu(world.device)) if offload else OffloadPolicy()

        def shard(module: nn.Module, mesh: DeviceMesh) -> FSDPModule:
            sharded = fully_shard(module, mesh=mesh, mp_policy=policy, offload_policy=placement)
            # On every module: set on the root alone, the layers would still average.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
            return sharded

        earlier: list[FSDPModule] = []
        self._units: list[FSDPModule] = []  # The root is the last.
        self._holds_weights = False
        for module in (*blueprint.layers, self._root):
            blueprint.fill(module.parameters(), precision.master)
            inside = set(module.modules()) if module is not self._root else ()
            experts = [shard(part, world.holders_mesh) for part in blueprint.spread if part in inside]
            for part in experts if len(experts) == 1 else ():
                # By itself FSDP fetches one module ahead, and so the experts only when they are needed.
                part.set_modules_to_backward_prefetch(earlier)
            own = shard(module, mesh)
            if not blueprint.spread and module is not self._root:
                # By itself FSDP follows the order of calls, to which remaking a layer's input adds.
                own.set_modules_to_backward_prefetch(earlier or [own])
            earlier = [own, *experts]
            self._units += [*experts, own]
        self._shares = Shares(blueprint, world)
        self._trained: dict[str, Tensor] = {name: p for name, p in self._root.named_parameters() if p.requires_grad}
        self._updater = Updater(blueprint.optimizer, self._trained, precision.loss_scale)
        self.loss_scale = self._updater.loss_scale

    def forward(self, shard: Any, holds_weights: bool = False) -> Any:
        if holds_weights != self._holds_weights:
            self._holds_weights = holds_weights
            for unit in self._units[:-1]:
                unit.set_reshard_after_forward(not holds_weights, recurse=False)
        sums = self._root(shard)
        if not torch.is_grad_enabled():
            cast(FSDPModule, self._root).reshard()  # The root waits, whole, for a backward pass that will not come.
        return sums

    def backward(self, loss: Tensor, last: bool) -> None:
        for unit in self._units:
            unit.set_reshard_after_backward(last or not self._holds_weights, recurse=False)
        self._updater.backward(loss)

    def step(self, learning_rate: float) -> float:
        gradients = {p: p.grad.to_local() for p in self._trained.values() if isinstance(p.grad, DTensor)}
        self._shares.add_up(gradients)
        value = self._updater.step([*gradients.values()], self._shares.norm(gradients, True), learning_rate)
        self._updater.optimizer.zero_grad()
        return value

    def whole(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        return self._shares.whole(tensor, cast(DTensor, tensor.to(self._world.device)).full_tensor())

    def state(self, kinds: Sequence[str]) -> dict[str, Tensor]:
        return self._shares.in_whole(self._updater.state(kinds), self._trained)

    def restore(self, state: dict[str, Tensor], updates: int, loss_scale: Mapping[str, float]) -> None:
        self._updater.restore(updates, loss_scale)
