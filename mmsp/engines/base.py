"""What the step asks of an engine, and what an engine is given."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from mmsp.config.keys import OptimizerKeys
from mmsp_models.model_parallel.cuts import Cut


@dataclass(frozen=True)
class Precision:
    compute: torch.dtype
    master: torch.dtype  # Of the weights that the optimiser updates.
    loss_scale: float | None = None  # The first, in fp16.


@dataclass(frozen=True)
class Blueprint:
    """A root module whose parameters are still empty."""

    root: nn.Module
    layers: Sequence[nn.Module]  # The parts to load and shard one at a time; the root owns the rest.
    read_directly: Sequence[Tensor]  # Parameters that the root uses without calling their module.
    fill: Callable[[Iterable[nn.Parameter], torch.dtype], None]  # With the dtype of those that train.
    precision: Precision
    optimizer: OptimizerKeys
    spread: Sequence[nn.Module] = ()  # Modules within the layers that hold only this rank's experts.
    cuts: Mapping[str, Cut] = field(default_factory=dict)  # By name, the parameters that a tensor group divides,
    tied: Sequence[str] = ()  # and those that both the first and the last stage hold.


class Engine(Protocol):
    """Every rank makes the same calls in the same order. Gradients are summed over ranks and micro-batches."""

    has_local_state: bool  # Whether `state` needs no other rank, and is untouched by a step that fails halfway.

    @property
    def loss_scale(self) -> dict[str, float]:
        """The state of fp16's search for its scale. It is empty in other precisions and with a fixed scale."""

    def forward(self, shard: Any, holds_weights: bool = False) -> Any:
        """With `holds_weights`, sharded weights may stay gathered until the step's last backward pass."""

    def backward(self, loss: Tensor, last: bool) -> None:
        """`last` marks a step's last micro-batch."""

    def step(self, learning_rate: float) -> float:
        """Updates the weights, unless the gradient is not finite, and returns its norm before clipping."""

    def whole(self, tensor: Tensor) -> Tensor:
        """The full value of one of the root's parameters or buffers."""

    def state(self, kinds: Sequence[str]) -> dict[str, Tensor]:
        """`KIND/PARAMETER` of each trained parameter, to save or load into. A kind is `weights` or an Adam moment."""

    def restore(self, state: dict[str, Tensor], updates: int, loss_scale: Mapping[str, float]) -> None:
        """Takes over a `state` that was loaded into, after that many optimiser steps."""
