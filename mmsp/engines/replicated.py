"""Keeps the whole model on every rank, so that gradients cross the network only once a step. That suits LoRA.

Under expert, tensor or pipeline parallelism, a rank keeps the whole of its own part of the model.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from mmsp.distributed.world import World
from mmsp.engines.base import Blueprint
from mmsp.engines.shares import Shares
from mmsp.engines.updating import Updater, trained_parameters


def _move_gradient(total: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    total.add_(parameter.grad)
    parameter.grad = None


class ReplicatedEngine:
    has_local_state = True

    def __init__(self, blueprint: Blueprint, world: World) -> None:
        self._root = blueprint.root
        self._world = world
        precision = blueprint.precision
        blueprint.fill(self._root.parameters(), precision.master)
        self._shares = Shares(blueprint, world)
        self._trained = trained_parameters(self._root)

        # The optimiser updates a master, which is the parameter's own memory unless their types differ.
        dense = [parameter for parameter in self._trained.values() if parameter not in self._shares.experts]
        experts = [parameter for parameter in self._trained.values() if parameter in self._shares.experts]
        self._masters = {parameter: parameter.detach() for parameter in (*dense, *experts)}

        # All gradients lie in one buffer. Those of spread experts come last, since fewer ranks add them up.
        self._dense_values = sum(parameter.numel() for parameter in dense)
        sizes = [master.numel() for master in self._masters.values()]
        self._gradient = torch.zeros(sum(sizes), dtype=precision.master, device=world.device)
        gradient_views = self._gradient.split(sizes) if sizes else ()
        for (parameter, master), gradient in zip(self._masters.items(), gradient_views, strict=True):
            parameter.data = master.to(precision.compute)
            master.grad = gradient.view_as(master)
            parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master.grad))

        masters_by_name = {name: self._masters[parameter] for name, parameter in self._trained.items()}
        self._updater = Updater(blueprint.optimizer, masters_by_name, precision.loss_scale)
        self.loss_scale = self._updater.loss_scale

    def forward(self, shard: Any, holds_weights: bool = False) -> Any:
        return self._root(shard)

    def holding_weights(self) -> AbstractContextManager[None]:
        return nullcontext()

    def backward(self, loss: Tensor, last: bool) -> None:
        self._updater.backward(loss)

    def step(self, learning_rate: float) -> float:
        dense_gradient = self._gradient[: self._dense_values]
        expert_gradient = self._gradient[self._dense_values :]
        if len(dense_gradient):
            dist.all_reduce(dense_gradient, group=self._world.weights_group)
        if self._world.expert_mesh and len(expert_gradient):
            dist.all_reduce(expert_gradient, group=self._world.expert_mesh.get_group("holders"))

        gradients = {parameter: cast(Tensor, master.grad) for parameter, master in self._masters.items()}
        self._shares.add_up(gradients)
        scaled_norm = self._shares.norm(gradients, are_sharded=False)
        norm = self._updater.step([self._gradient], scaled_norm, learning_rate)
        self._gradient.zero_()
        self._copy_masters_to_model()
        return norm

    def _copy_masters_to_model(self) -> None:
        for parameter, master in self._masters.items():
            if parameter.dtype != master.dtype:
                parameter.data.copy_(master)

    def whole(self, tensor: Tensor) -> Tensor:
        return self._shares.whole(tensor, self._masters.get(tensor, tensor))

    def state(self, kinds: Sequence[str]) -> dict[str, Tensor]:
        return self._shares.in_whole(self._updater.state(kinds), self._trained)

    def restore(self, state: dict[str, Tensor], updates: int, loss_scale: Mapping[str, float]) -> None:
        self._updater.restore(updates, loss_scale)
        self._copy_masters_to_model()
