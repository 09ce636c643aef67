"""Checks torch's grouped matmul on a GPU against a plain one for each expert."""

from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from mmsp.distributed.device import compute_capability, to_device
from mmsp.distributed.world import World
from mmsp.errors import UserError
from mmsp.kernel_choice.measuring import on_all_ranks, output_and_gradients, require_close
from mmsp_models.layers.experts import grouped_linear

# These are each expert's rows. An idle one's gradient must be zero, and not what the memory held.
_ROWS = [0, 131, 1, 0, 37, 0]
_INPUTS = 64
_OUTPUTS = 48


def _one_by_one(rows: Tensor, weight: Tensor) -> Tensor:
    return torch.cat([expert_rows @ matrix.T for expert_rows, matrix in zip(rows.split(_ROWS), weight, strict=True)])


def _check(device: torch.device, dtype: torch.dtype) -> float:
    random = partial(torch.randn, device=device, dtype=dtype)
    rows = random(sum(_ROWS), _INPUTS)
    weight = random(len(_ROWS), _OUTPUTS, _INPUTS)
    grad = random(sum(_ROWS), _OUTPUTS)
    ends = to_device(torch.tensor(list(accumulate(_ROWS)), dtype=torch.int32), device)
    found = output_and_gradients(partial(grouped_linear, ends), [rows, weight], trained=2, grad=grad)
    wanted = output_and_gradients(_one_by_one, [rows.float(), weight.float()], trained=2, grad=grad)
    require_close("idle experts", found, wanted, dtype)
    return 0


def check_grouped_matmul(world: World, dtype: torch.dtype) -> str:
    """Checks the grouped matmul, and returns a line for the user. All ranks must call it."""
    fault = on_all_ranks(world, "the grouped matmul", partial(_check, world.device, dtype)).fault
    if fault:
        raise UserError(f"torch's grouped matmul, which runs the experts, {fault}. Install a newer torch.")
    if dtype == torch.bfloat16 and compute_capability(world.device) in (9, 10):
        return "Experts kernel: torch's grouped matmul."
    return "Experts kernel: torch's loop over the experts. Its grouped matmul needs bf16, and an H100 or a B200."
