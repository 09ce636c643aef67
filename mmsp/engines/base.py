"""Defines what the step asks of an engine, and what an engine is given."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from mmsp.config.keys import OptimizerKeys
from mmsp_models.model_parallel.cuts import Cut


@dataclass(frozen=True)
class Precision:
    compute: torch.dtype
    master: torch.dtype  # The type of the weights that the optimiser updates.
    loss_scale: float | None = None  # The first loss scale, in fp16.


@dataclass(frozen=True)
class Blueprint:
    """Describes a root module whose parameters are still empty, and how an engine should take it over."""

    root: nn.Module
    layers: Sequence[nn.Module]  # The parts to load and shard one at a time; the root owns the rest.
    read_directly: Sequence[Tensor]  # Parameters that the root uses without calling their module.
    # It gives empty parameters their values. Its second argument is the type of those that train.
    fill: Callable[[Iterable[nn.Parameter], torch.dtype], None]
    precision: Precision
    optimizer: OptimizerKeys
    spread: Sequence[nn.Module] = ()  # Modules within the layers that hold only this rank's experts.
    cuts: Mapping[str, Cut] = field(default_factory=dict)  # The parameters that a tensor group divides, by name.
    tied: Sequence[str] = ()  # The names of the parameters that both the first and the last stage hold.


class Engine(Protocol):
    """Holds a model across ranks, and sums its gradients over ranks and micro-batches.

    Every rank makes the same calls in the same order.
    """

    has_local_state: bool  # Whether `state` needs no other rank, and is untouched by a step that fails halfway.

    @property
    def loss_scale(self) -> dict[str, float]:
        """Returns the state of fp16's search for its scale. It is empty in other precisions and with a fixed scale."""

    def forward(self, shard: Any, holds_weights: bool = False) -> Any:
        """Calls the root module. With `holds_weights`, sharded weights may stay gathered until the step's end."""

    def holding_weights(self) -> AbstractContextManager[None]:
        """Gathers the sharded weights once, for all forward passes of the body, which takes no gradients.

        Spread experts and a tensor group's shares stay divided.
        """

    def backward(self, loss: Tensor, last: bool) -> None:
        """Runs one micro-batch's backward pass. `last` marks the step's last one."""

    def step(self, learning_rate: float) -> float:
        """Updates the weights, unless the gradient is not finite, and returns its norm before clipping."""

    def whole(self, tensor: Tensor) -> Tensor:
        """Returns the full value of one of the root's parameters or buffers."""

    def state(self, kinds: Sequence[str]) -> dict[str, Tensor]:
        """Returns the tensors to save or to load into, under the key `KIND/PARAMETER` for each trained parameter.

        A kind is `weights` or one of Adam's moments.
        """

    def restore(self, state: dict[str, Tensor], updates: int, loss_scale: Mapping[str, float]) -> None:
        """Takes over a `state` that was loaded into, after that many optimiser steps."""
