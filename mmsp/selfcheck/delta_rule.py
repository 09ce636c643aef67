"""Checks flash-linear-attention's kernels against the plain torch ones."""

from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from mmsp.attention.linear.kernels import DeltaKernel, fla_delta_rule, torch_delta_rule
from mmsp.distributed.world import World
from mmsp.selfcheck.measuring import Rejected, on_all_ranks, require_close
from mmsp_models.sizes import DeltaHeads

_CASES = {"one sequence": [203], "packed sequences": [1, 130, 2, 64]}


@torch.enable_grad()
def _results(kernel: DeltaKernel, inputs: list[Tensor], grads: list[Tensor], lengths: list[int]) -> list[Tensor]:
    q, k, v, g, beta, states = leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    results = kernel(q, k, v, g, beta, states, lengths)
    grads = [grad.to(result.dtype) for grad, result in zip(grads, results, strict=True)]
    return [*(result.detach() for result in results), *torch.autograd.grad(results, leaves, grads)]


def check(kernel: DeltaKernel, heads: DeltaHeads, device: torch.device, dtype: torch.dtype) -> float:
    """With slow decays, so that the first state still counts at the end, and with both widths of values."""
    random = partial(torch.randn, device=device)
    for name, lengths in _CASES.items():
        for width in (heads.value_size, heads.value_size + heads.key_size):
            tokens, count = sum(lengths), heads.value_heads
            q, k = (random(tokens, heads.key_heads, heads.key_size, dtype=dtype) for _ in range(2))
            v, grad = (random(tokens, count, width, dtype=dtype) for _ in range(2))
            states, states_grad = (random(len(lengths), count, heads.key_size, width) for _ in range(2))
            inputs = [q, k, v, -random(tokens, count).abs() / 100, random(tokens, count, dtype=dtype).sigmoid(), states]
            wanted = _results(torch_delta_rule, [tensor.float() for tensor in inputs], [grad, states_grad], lengths)
            require_close(name, _results(kernel, inputs, [grad, states_grad], lengths), wanted, dtype)
    return 0


def why_not_fla(world: World, heads: DeltaHeads, dtype: torch.dtype) -> str | None:
    """All ranks call it, and get the same."""

    def trial() -> float:
        if dtype == torch.float32:
            raise Rejected("needs bf16 or fp16")
        if find_spec("fla") is None:
            raise Rejected('is not installed (in a clone of mmsp, run: pip install ".[fla]")')
        return check(fla_delta_rule, heads, world.device, dtype)

    return on_all_ranks(world, trial).fault
