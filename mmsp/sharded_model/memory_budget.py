"""Holds the memory model against what a run's steps really use, and corrects what later steps keep."""

import math
from dataclasses import replace
from typing import NamedTuple

from mmsp.distributed.device import is_gpu
from mmsp.distributed.memory import device_capacity, take_peak
from mmsp.distributed.world import World
from mmsp.planning.recomputation import RecomputationPolicy
from mmsp_models.sizes import Recomputation


class _Measured(NamedTuple):
    """What one rank has measured in a step, in bytes."""

    peak: int
    error: float
    capacity: float


class MemoryBudget:
    """Holds a rank's recomputation policy, which all ranks correct alike after each step."""

    def __init__(self, policy: RecomputationPolicy, world: World) -> None:
        self.recomputation = policy
        self.peak_bytes = 0  # The peak of the whole run, on the rank that needed most.
        self._world = world
        self._predicted = 0.0  # The predicted peak of the step under way.
        self._steps = 0
        self._worst_error = -math.inf  # The most by which a step's peak was above the prediction.

    def choose(self, tokens: int, media: int, holds_weights: bool) -> Recomputation:
        recomputation = self.recomputation.choose(tokens, media, holds_weights)
        predicted = self.recomputation.memory.total(tokens) + self.recomputation.extra_bytes(
            tokens, media, recomputation
        )
        self._predicted = max(self._predicted, predicted)
        return recomputation

    def begin_step(self) -> None:
        """Sets aside the peak of whatever came before the step, such as loading or an evaluation."""
        self.peak_bytes = max(self.peak_bytes, take_peak(self._world.device))
        self._predicted = 0

    def end_step(self) -> None:
        """Measures the step's peak and what is free now. All ranks call it."""
        world = self._world
        peak = take_peak(world.device)
        local = _Measured(
            peak=max(self.peak_bytes, peak),
            error=peak - self._predicted,
            capacity=device_capacity(world.device, world.node_size),
        )
        measured = world.all_gather(local)
        self.peak_bytes = max(rank.peak for rank in measured)
        self._steps += 1
        self._worst_error = max(self._worst_error, *(rank.error for rank in measured))
        error = self._worst_error
        if not is_gpu(world.device):  # A process's peak cannot be reset, so it says nothing about one step.
            error = 0
        elif self._steps == 1:  # Its passes ran before the optimiser had its state, so its peak may be too low.
            error = max(0, error)
        profile = replace(self.recomputation.profile, memory_bytes=min(rank.capacity for rank in measured))
        self.recomputation = replace(self.recomputation, profile=profile, measured_error=error)
