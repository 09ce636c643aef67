"""What the step asks of an engine, and what an engine is given."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from mmsp.config.keys import OptimizerKeys


@dataclass(frozen=True)
class Precision:
    compute: torch.dtype
    master: torch.dtype  # Of the weights that the optimiser updates.


@dataclass(frozen=True)
class Blueprint:
    """A root module whose parameters are still empty."""

    root: nn.Module
    layers: Sequence[nn.Module]  # The parts to load and shard one at a time; the root owns the rest.
    read_directly: Sequence[Tensor]  # Parameters that the root uses without calling their module.
    fill: Callable[[Iterable[nn.Parameter], torch.dtype, torch.dtype], None]  # With the trained and the frozen dtype.
    precision: Precision
    optimizer: OptimizerKeys
    spread: Sequence[nn.Module] = ()  # Modules within the layers that hold only this rank's experts.


class Engine(Protocol):
    """Every rank makes the same calls in the same order. Gradients are summed over ranks and micro-batches."""

    def forward(self, shard: Any) -> Tensor: ...

    def backward(self, loss: Tensor, last: bool) -> None:
        """`last` marks a step's last micro-batch."""

    def step(self, learning_rate: float) -> float:
        """Updates the weights, unless the gradient is not finite, and returns its norm before clipping."""

    def whole(self, tensor: Tensor) -> Tensor:
        """The full value of one of the root's parameters or buffers."""

    def state(self, kinds: Sequence[str]) -> dict[str, Tensor]:
        """`KIND/PARAMETER` of each trained parameter, to save or load into. A kind is `weights` or an Adam moment."""

    def restore(self, state: dict[str, Tensor], updates: int) -> None:
        """Takes over a `state` that was loaded into, after that many optimiser steps."""


def adam_state(optimizer: torch.optim.Optimizer, master: Tensor) -> dict[str, Tensor]:
    """Made here if need be, since the optimiser has none for a parameter that has not had a gradient."""
    if not optimizer.state[master]:
        moments = {name: torch.zeros_like(master) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[master] = {"step": torch.zeros((), device=master.device), **moments}
    return optimizer.state[master]


def live_state(optimizer: torch.optim.Optimizer, masters: dict[str, Tensor], kinds: Sequence[str]) -> dict[str, Tensor]:
    return {
        f"{kind}/{name}": master.detach() if kind == "weights" else adam_state(optimizer, master)[kind]
        for name, master in masters.items()
        for kind in kinds
    }


def set_updates(optimizer: torch.optim.Optimizer, updates: int) -> None:
    for state in optimizer.state.values():
        if "step" in state:
            state["step"].fill_(updates)


def clip_and_step(
    optimizer: torch.optim.Optimizer, gradients: list[Tensor], norm: Tensor, max_norm: float, learning_rate: float
) -> float:
    """`gradients` are this rank's plain tensors, and `norm` is that of the whole gradient."""
    value = norm.item()
    if norm.isfinite():
        if 0 < max_norm < value + 1e-6:
            torch._foreach_mul_(gradients, max_norm / (value + 1e-6))
        for group in optimizer.param_groups:
            group["lr"] = learning_rate
        optimizer.step()
    return value


def squared_norm(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(list(tensors), 2, dtype=torch.float32)).square().sum()
