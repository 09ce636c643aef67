"""Checks and times a candidate on every rank, with one outcome for all."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmsp.distributed.world import World

_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 2e-2}
_REPEATS = 5


class Rejected(Exception):
    """The message says why, and follows the candidate's name."""


class Outcome(NamedTuple):
    value: float  # What the trial measured, on the rank where that was largest.
    fault: str | None = None


def on_all_ranks(world: World, trial: Callable[[], float]) -> Outcome:
    """A candidate that fails on one rank fails on all. `trial` must not communicate."""
    try:
        own = Outcome(trial())
    except Rejected as reason:
        own = Outcome(math.inf, str(reason))
    except Exception as error:  # Kernels and compilers raise errors of every kind, and the run can do without them.
        own = Outcome(math.inf, f"failed with {type(error).__name__}: {' '.join(str(error).split())[:300].rstrip('.')}")
    outcomes = world.all_gather(own)
    if faults := [(rank, outcome.fault) for rank, outcome in enumerate(outcomes) if outcome.fault]:
        rank, fault = faults[0]
        return Outcome(math.inf, fault if len(faults) == world.size else f"{fault} (on rank {rank})")
    return Outcome(max(outcome.value for outcome in outcomes))


def require_close(
    case: str, found: Sequence[Tensor], wanted: Sequence[Tensor], dtype: torch.dtype, slack: float = 1
) -> None:
    """Both hold an output and then its gradients."""
    for number, (ours, true) in enumerate(zip(found, wanted, strict=True)):
        error = ((ours.float() - true).norm() / true.norm()).item()
        if not error <= slack * _TOLERANCES[dtype]:
            amount = f"is off by {error:.1e}" if math.isfinite(error) else "is not finite"
            raise Rejected(f"failed the self-check on {case}: {'a gradient' if number else 'the output'} {amount}")


def gpu_seconds(work: Callable[[], object], device: torch.device) -> float:
    """By the GPU's own clock. The first call, which compiles, is not counted."""
    start, stop = (torch.get_device_module(device).Event(enable_timing=True) for _ in range(2))
    work()
    start.record()
    for _ in range(_REPEATS):
        work()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1000 / _REPEATS
