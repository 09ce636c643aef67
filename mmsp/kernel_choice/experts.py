"""Checks torch's grouped matmul on a GPU against a plain one for each expert."""

from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from mmsp.distributed.device import to_device
from mmsp.distributed.world import World
from mmsp.errors import UserError
from mmsp.kernel_choice.measuring import on_all_ranks, require_close
from mmsp_models.layers.experts import grouped_linear

_ROWS = [0, 131, 1, 0, 37, 0]  # Of each expert. An idle one's gradient must be zero, and not what the memory held.


def _one_by_one(rows: Tensor, weight: Tensor) -> Tensor:
    return torch.cat([own @ matrix.T for own, matrix in zip(rows.split(_ROWS), weight, strict=True)])


@torch.enable_grad()
def _check(device: torch.device, dtype: torch.dtype) -> float:
    random = partial(torch.randn, device=device, dtype=dtype)
    inputs, grad = (random(sum(_ROWS), 64), random(len(_ROWS), 48, 64)), random(sum(_ROWS), 48)
    ends, results = to_device(torch.tensor(list(accumulate(_ROWS)), dtype=torch.int32), device), []
    for function, kind in ((partial(grouped_linear, ends), dtype), (_one_by_one, torch.float32)):
        out = function(*(leaves := [tensor.detach().to(kind).requires_grad_() for tensor in inputs]))
        results.append([out.detach(), *torch.autograd.grad(out, leaves, grad.to(kind))])
    require_close("idle experts", results[0], results[1], dtype)
    return 0


def check_grouped_matmul(world: World, dtype: torch.dtype) -> str:
    """All ranks call it. It returns a line for the user."""
    if fault := on_all_ranks(world, "the grouped matmul", partial(_check, world.device, dtype)).fault:
        raise UserError(f"torch's grouped matmul, which runs the experts, {fault}. Install a newer torch.")
    major = torch.get_device_module(world.device).get_device_properties(world.device).major
    if dtype == torch.bfloat16 and major in (9, 10):
        return "Experts kernel: torch's grouped matmul."
    return "Experts kernel: torch's loop over the experts. Its grouped matmul needs bf16, and an H100 or a B200."
