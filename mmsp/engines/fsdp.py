"""Shards weights, gradients and optimiser by FSDP2 over all ranks, and spread experts over those with the same."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from mmsp.distributed.device import is_gpu
from mmsp.distributed.world import World
from mmsp.engines.base import Blueprint
from mmsp.engines.hooks import without_forward_hooks
from mmsp.engines.shares import Shares
from mmsp.engines.updating import Updater, trained_parameters

# Qwen4's layers return a view. That would matter only if a layer's output were changed in place, and none is.
warnings.filterwarnings("ignore", message=r"FSDP2-wrapped module \(FSDP(StreamsDeltaRule|Indexed)Layer\) returned")


def _fill_and_shard(blueprint: Blueprint, world: World, offload: bool) -> list[FSDPModule]:
    """Loads and shards one layer at a time. Returns all of FSDP's units, of which the root is the last."""
    precision = blueprint.precision
    weights_mesh = world.weights_mesh
    # Inputs are not cast: a tower's rope tables are fp32 on purpose.
    policy = MixedPrecisionPolicy(param_dtype=precision.compute, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload_policy = CPUOffloadPolicy(pin_memory=is_gpu(world.device)) if offload else OffloadPolicy()

    def shard(module: nn.Module, mesh: DeviceMesh) -> FSDPModule:
        unit = fully_shard(module, mesh=mesh, mp_policy=policy, offload_policy=offload_policy)
        # Every unit needs these two. If only the root had them, the layers would still average.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        return unit

    units: list[FSDPModule] = []
    previous_units: list[FSDPModule] = []  # The layer before this one, and its experts.
    for layer in blueprint.layers:
        blueprint.fill(layer.parameters(), precision.master)
        submodules = set(layer.modules())
        expert_units = [shard(experts, world.holders_mesh) for experts in blueprint.spread if experts in submodules]
        if len(expert_units) == 1:
            # By itself FSDP fetches one module ahead, and so the experts only when they are needed.
            expert_units[0].set_modules_to_backward_prefetch(previous_units)
        layer_unit = shard(layer, weights_mesh)
        if not blueprint.spread:
            # By itself FSDP follows the order of calls, to which rebuilding a layer's input adds.
            layer_unit.set_modules_to_backward_prefetch(previous_units or [layer_unit])
        previous_units = [layer_unit, *expert_units]
        units += [*expert_units, layer_unit]

    blueprint.fill(blueprint.root.parameters(), precision.master)
    return [*units, shard(blueprint.root, weights_mesh)]


class FsdpEngine:
    has_local_state = True

    def __init__(self, blueprint: Blueprint, world: World, offload: bool) -> None:
        self._root = blueprint.root
        self._world = world
        self._units = _fill_and_shard(blueprint, world, offload)
        self._holds_weights = False
        self._is_gathered = False
        self._shares = Shares(blueprint, world)
        self._trained = trained_parameters(self._root)
        self._updater = Updater(blueprint.optimizer, self._trained, blueprint.precision.loss_scale)
        self.loss_scale = self._updater.loss_scale

    def forward(self, shard: Any, holds_weights: bool = False) -> Any:
        if self._is_gathered:
            return self._root(shard)
        if holds_weights != self._holds_weights:
            self._holds_weights = holds_weights
            for unit in self._units[:-1]:
                unit.set_reshard_after_forward(not holds_weights, recurse=False)
        output = self._root(shard)
        if not torch.is_grad_enabled():
            cast(FSDPModule, self._root).reshard()  # The root waits, whole, for a backward pass that will not come.
        return output

    @contextmanager
    def holding_weights(self) -> Iterator[None]:
        self._is_gathered = True
        try:
            for unit in self._units:
                unit.unshard()
            with without_forward_hooks(cast(list[nn.Module], self._units)):
                yield
        finally:
            self._is_gathered = False
            for unit in self._units:
                unit.reshard()

    def backward(self, loss: Tensor, last: bool) -> None:
        for unit in self._units:
            unit.set_reshard_after_backward(last or not self._holds_weights, recurse=False)
        self._updater.backward(loss)

    def step(self, learning_rate: float) -> float:
        gradients = {}
        for parameter in self._trained.values():
            if isinstance(parameter.grad, DTensor):
                gradients[parameter] = parameter.grad.to_local()
        self._shares.add_up(gradients)
        scaled_norm = self._shares.norm(gradients, are_sharded=True)
        norm = self._updater.step(list(gradients.values()), scaled_norm, learning_rate)
        self._updater.optimizer.zero_grad()
        return norm

    def whole(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        return self._shares.whole(tensor, cast(DTensor, tensor.to(self._world.device)).full_tensor())

    def state(self, kinds: Sequence[str]) -> dict[str, Tensor]:
        return self._shares.in_whole(self._updater.state(kinds), self._trained)

    def restore(self, state: dict[str, Tensor], updates: int, loss_scale: Mapping[str, float]) -> None:
        self._updater.restore(updates, loss_scale)
