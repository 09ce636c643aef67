"""Holds the memory model against what a run's steps really use, and corrects what later steps keep."""

import math
from dataclasses import replace

from mmsp.distributed.device import is_gpu
from mmsp.distributed.memory import device_capacity, take_peak
from mmsp.distributed.world import World
from mmsp.planning.recomputation import RecomputationPolicy
from mmsp_models.sizes import Recomputation


class MemoryBudget:
    """Holds a rank's recomputation policy, which all ranks correct alike after each step."""

    def __init__(self, recomputation_policy: RecomputationPolicy, world: World) -> None:
        self.recomputation_policy = recomputation_policy
        self.peak_bytes = 0  # Of the whole run, on the rank that needed most.
        self._world = world
        self._predicted = 0.0  # The peak of the step under way.
        self._steps = 0
        self._worst_error = -math.inf  # The most by which a step's peak was above the prediction.

    def choose(self, tokens: int, media: int, holds_weights: bool) -> Recomputation:
        recomputation = self.recomputation_policy.choose(tokens, media, holds_weights)
        predicted = self.recomputation_policy.memory.total(tokens) + self.recomputation_policy.extra_bytes(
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
        local = max(self.peak_bytes, peak), peak - self._predicted, device_capacity(world.device, world.node_size)
        peaks, errors, capacities = zip(*world.all_gather(local), strict=True)
        self.peak_bytes = max(peaks)
        self._steps += 1
        self._worst_error = max(self._worst_error, *errors)
        error = self._worst_error
        if not is_gpu(world.device):  # A process's peak cannot be reset, so it says nothing about one step.
            error = 0
        elif self._steps == 1:  # Its passes ran before the optimiser had its state, so its peak may be too low.
            error = max(0, error)
        profile = replace(self.recomputation_policy.profile, memory_bytes=min(capacities))
        self.recomputation_policy = replace(self.recomputation_policy, profile=profile, measured_error=error)
