"""Every rank holds the whole model, and gradients cross the network once a step. It suits LoRA.

Under expert parallelism a rank holds only its own experts.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mmsp.distributed.world import World
from mmsp.engines.base import Blueprint, clip_and_step, live_state, set_updates, squared_norm
from mmsp.engines.optimizer import make_optimizer
from mmsp.engines.spread import Spread


def _move_gradient(total: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    total.add_(parameter.grad)
    parameter.grad = None


class ReplicatedEngine:
    def __init__(self, blueprint: Blueprint, world: World) -> None:
        self._root, self._max_norm, precision = blueprint.root, blueprint.optimizer.max_grad_norm, blueprint.precision
        blueprint.fill(self._root.parameters(), precision.master, precision.compute)
        self._world, self._spread = world, Spread(blueprint.spread, world)
        self._trained: dict[str, Tensor] = {name: p for name, p in self._root.named_parameters() if p.requires_grad}
        # The optimiser updates a master, which is the parameter's own memory unless their types differ.
        self._masters = {p: p.detach() for p in sorted(self._trained.values(), key=self._spread.__contains__)}
        sizes = [master.numel() for master in self._masters.values()]
        self._gradient = torch.zeros(sum(sizes), dtype=precision.master, device=world.device)
        self._common = sum(p.numel() for p in self._masters if p not in self._spread)  # The first of the gradient.
        parts = self._gradient.split(sizes) if sizes else ()
        for (parameter, master), part in zip(self._masters.items(), parts, strict=True):
            parameter.data = master.to(precision.compute)
            master.grad = part.view_as(master)
            parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master.grad))
        self._optimizer = make_optimizer(blueprint.optimizer, self._masters.values())

    def forward(self, shard: Any) -> Tensor:
        return self._root(shard)

    def backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()

    def step(self, learning_rate: float) -> float:
        common, of_experts = self._gradient[: self._common], self._gradient[self._common :]
        dist.all_reduce(common)
        square = squared_norm(common.split(2**20))
        if (mesh := self._world.expert_mesh) and len(of_experts):
            dist.all_reduce(of_experts, group=mesh.get_group("holders"))
            dist.all_reduce(own := squared_norm(of_experts.split(2**20)), group=mesh.get_group("expert"))
            square += own
        value = clip_and_step(self._optimizer, [self._gradient], square.sqrt(), self._max_norm, learning_rate)
        self._gradient.zero_()
        self._refresh()
        return value

    def _refresh(self) -> None:
        for parameter, master in self._masters.items():
            if parameter.dtype != master.dtype:
                parameter.data.copy_(master)

    def whole(self, tensor: Tensor) -> Tensor:
        return self._spread.whole(tensor, self._masters.get(tensor, tensor))

    def state(self, kinds: Sequence[str]) -> dict[str, Tensor]:
        masters = {name: self._masters[parameter] for name, parameter in self._trained.items()}
        return self._spread.in_whole(live_state(self._optimizer, masters, kinds), self._trained)

    def restore(self, state: dict[str, Tensor], updates: int) -> None:
        set_updates(self._optimizer, updates)
        self._refresh()
