"""Every rank holds the whole model, and gradients cross the network once a step. It suits LoRA.

Under expert, tensor or pipeline parallelism, that is its own part of the model.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from mmsp.distributed.world import World
from mmsp.engines.base import Blueprint
from mmsp.engines.shares import Shares
from mmsp.engines.updating import Updater


def _move_gradient(total: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    total.add_(parameter.grad)
    parameter.grad = None


class ReplicatedEngine:
    has_local_state = True

    def __init__(self, blueprint: Blueprint, world: World) -> None:
        self._root, precision = blueprint.root, blueprint.precision
        blueprint.fill(self._root.parameters(), precision.master)
        self._world, self._shares = world, Shares(blueprint, world)
        self._trained: dict[str, Tensor] = {name: p for name, p in self._root.named_parameters() if p.requires_grad}
        # The optimiser updates a master, which is the parameter's own memory unless their types differ.
        self._masters = {p: p.detach() for p in sorted(self._trained.values(), key=self._shares.experts.__contains__)}
        sizes = [master.numel() for master in self._masters.values()]
        self._gradient = torch.zeros(sum(sizes), dtype=precision.master, device=world.device)
        self._common = sum(p.numel() for p in self._masters if p not in self._shares.experts)  # These come first.
        parts = self._gradient.split(sizes) if sizes else ()
        for (parameter, master), part in zip(self._masters.items(), parts, strict=True):
            parameter.data = master.to(precision.compute)
            master.grad = part.view_as(master)
            parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master.grad))
        masters = {name: self._masters[parameter] for name, parameter in self._trained.items()}
        self._updater = Updater(blueprint.optimizer, masters, precision.loss_scale)
        self.loss_scale = self._updater.loss_scale

    def forward(self, shard: Any, holds_weights: bool = False) -> Any:
        return self._root(shard)

    def backward(self, loss: Tensor, last: bool) -> None:
        self._updater.backward(loss)

    def step(self, learning_rate: float) -> float:
        common, of_experts = self._gradient[: self._common], self._gradient[self._common :]
        if len(common):
            dist.all_reduce(common, group=self._world.weights_group)
        if (mesh := self._world.expert_mesh) and len(of_experts):
            dist.all_reduce(of_experts, group=mesh.get_group("holders"))
        gradients = {parameter: cast(Tensor, master.grad) for parameter, master in self._masters.items()}
        self._shares.add_up(gradients)
        value = self._updater.step([self._gradient], self._shares.norm(gradients, False), learning_rate)
        self._gradient.zero_()
        self._refresh()
        return value

    def _refresh(self) -> None:
        for parameter, master in self._masters.items():
            if parameter.dtype != master.dtype:
                parameter.data.copy_(master)

    def whole(self, tensor: Tensor) -> Tensor:
        return self._shares.whole(tensor, self._masters.get(tensor, tensor))

    def state(self, kinds: Sequence[str]) -> dict[str, Tensor]:
        return self._shares.in_whole(self._updater.state(kinds), self._trained)

    def restore(self, state: dict[str, Tensor], updates: int, loss_scale: Mapping[str, float]) -> None:
        self._updater.restore(updates, loss_scale)
        self._refresh()
