"""Checks and times a candidate on every rank, with one outcome for all."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmsp.distributed.world import World
from mmsp.errors import RankFailure
from mmsp.progress import working

_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 2e-2}
_REPEATS = 5
_ATTEMPTS = 2


class Rejected(Exception):
    """Reports that a candidate cannot be used. The message says why, in words that follow the candidate's name."""


class Outcome(NamedTuple):
    value: float  # What the trial measured, on the rank where that was largest.
    fault: str | None = None
    broke_gpu: bool = False


def on_all_ranks(world: World, name: str, trial: Callable[[], float], in_log: bool = True) -> Outcome:
    """Runs the trial of the candidate `name`. If it fails on one rank, it fails on all. It must not communicate."""
    with working(f"Checking {name}", in_log=in_log):
        outcomes = world.all_gather(_try(trial, world.device))
    for rank, outcome in enumerate(outcomes):
        if outcome.broke_gpu:
            # This is no UserError, after which the ranks would try to shut down NCCL on the broken GPU.
            raise RankFailure(
                f"The GPU of rank {rank} stopped working when {name} {outcome.fault}. Run the command again. If that "
                "recurs, use another GPU, or choose another kernel with attention_kernel, linear_attention_kernel, "
                "sparse_attention_kernel or enable_liger_kernel."
            )
    faults = [(rank, outcome.fault) for rank, outcome in enumerate(outcomes) if outcome.fault]
    if faults:
        rank, fault = faults[0]
        return Outcome(math.inf, fault if len(faults) == world.size else f"{fault} (on rank {rank})")
    return Outcome(max(outcome.value for outcome in outcomes))


def _try(trial: Callable[[], float], device: torch.device) -> Outcome:
    """Runs a trial on this rank, and again after an error.

    An error may be chance, such as a race for a compiler's cache on a shared disk. A wrong result never is.
    """
    for _ in range(_ATTEMPTS):
        try:
            return Outcome(trial())
        except Rejected as reason:
            return Outcome(math.inf, str(reason))
        except Exception as error:  # Kernels and compilers raise errors of every kind.
            message = " ".join(str(error).split())[:300].rstrip(".")
            fault = f"failed with {type(error).__name__}: {message}"
        if _is_broken(device):
            return Outcome(math.inf, fault, broke_gpu=True)
    return Outcome(math.inf, fault)


def _is_broken(device: torch.device) -> bool:
    """Returns whether the GPU has stopped working. After an illegal memory access, every later CUDA call fails."""
    try:
        torch.get_device_module(device).synchronize()
    except RuntimeError:
        return True
    return False


def require_close(
    case: str, found: Sequence[Tensor], wanted: Sequence[Tensor], dtype: torch.dtype, slack: float = 1
) -> None:
    """Raises `Rejected` unless the tensors agree within the type's tolerance. The output comes before gradients."""
    for number, (actual, expected) in enumerate(zip(found, wanted, strict=True)):
        error = ((actual.float() - expected).norm() / expected.norm()).item()
        if error <= slack * _TOLERANCES[dtype]:  # This is false for NaN.
            continue
        tensor = "the output" if number == 0 else "a gradient"
        amount = f"is off by {error:.1e}" if math.isfinite(error) else "is not finite"
        raise Rejected(f"failed the self-check on {case}: {tensor} {amount}")


@torch.enable_grad()
def output_and_gradients(
    function: Callable[..., Tensor], arguments: Sequence[Tensor], trained: int, grad: Tensor
) -> list[Tensor]:
    """Returns a function's output, and the gradients of its first `trained` arguments."""
    leaves = [tensor.detach().requires_grad_() for tensor in arguments[:trained]]
    out = function(*leaves, *arguments[trained:])
    gradients = torch.autograd.grad(out, leaves, grad.to(out.dtype)) if leaves else ()
    return [out.detach(), *gradients]


def gpu_seconds(work: Callable[[], object], device: torch.device) -> float:
    """Returns the seconds of one call by the GPU's own clock. The first call, which compiles, is not counted."""
    gpu = torch.get_device_module(device)
    start = gpu.Event(enable_timing=True)
    stop = gpu.Event(enable_timing=True)
    work()
    start.record()
    for _ in range(_REPEATS):
        work()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1000 / _REPEATS
