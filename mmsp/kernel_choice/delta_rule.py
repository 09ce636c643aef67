"""Tunes flash-linear-attention's kernels, and checks them against the plain torch ones.

Triton compiles and times many candidates for a kernel at its first call, and keeps the winner for all lengths, on disk
too. So that first call must be as long as the real ones.
"""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from mmsp.attention.linear.kernels import DeltaKernel, fla_delta_rule, torch_delta_rule
from mmsp.distributed.world import World
from mmsp.kernel_choice.measuring import Rejected, on_all_ranks, require_close
from mmsp.progress import working
from mmsp_models.sizes import DeltaHeads

_NAME = "flash-linear-attention"
_ONE_SEQUENCE = [203]
_PACKED_SEQUENCES = [1, 130, 2, 64]


class Variant(NamedTuple):
    """Describes one way of calling the kernel. Triton compiles and tunes each by itself."""

    is_packed: bool
    is_widened: bool  # Whether the values have the extra columns of a span that continues another.
    has_gradients: bool


def needed_variants(gradients: bool, continued_spans: bool) -> list[Variant]:
    """Returns the variants that a run calls.

    The backward pass knows each span's true first state, so it never runs with widened values.
    """
    variants = []
    for is_packed in (False, True):
        variants.append(Variant(is_packed, is_widened=False, has_gradients=gradients))
        if continued_spans:
            variants.append(Variant(is_packed, is_widened=True, has_gradients=False))
    return variants


def _random_call(
    variant: Variant, heads: DeltaHeads, lengths: list[int], device: torch.device, dtype: torch.dtype
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the kernel's inputs, and its results' gradients if the variant has a backward pass."""
    random = partial(torch.randn, device=device)
    tokens = sum(lengths)
    width = heads.value_size + heads.key_size if variant.is_widened else heads.value_size
    q = random(tokens, heads.key_heads, heads.key_size, dtype=dtype)
    k = torch.randn_like(q)
    v = random(tokens, heads.value_heads, width, dtype=dtype)
    g = -random(tokens, heads.value_heads).abs() / 100  # So slow a decay that the first state still counts at the end.
    beta = random(tokens, heads.value_heads, dtype=dtype).sigmoid()
    states = random(len(lengths), heads.value_heads, heads.key_size, width)
    grads = [torch.randn_like(v), torch.randn_like(states)] if variant.has_gradients else []
    return [q, k, v, g, beta, states], grads


@torch.enable_grad()
def _results(kernel: DeltaKernel, inputs: list[Tensor], grads: list[Tensor], lengths: list[int]) -> list[Tensor]:
    """Returns the kernel's output and last states, and then its inputs' gradients if `grads` are given."""
    leaves = [tensor.detach().requires_grad_(bool(grads)) for tensor in inputs]
    q, k, v, g, beta, states = leaves
    results = kernel(q, k, v, g, beta, states, lengths)
    if not grads:
        return list(results)
    grads = [grad.to(result.dtype) for grad, result in zip(grads, results, strict=True)]
    return [*(result.detach() for result in results), *torch.autograd.grad(results, leaves, grads)]


def check(
    kernel: DeltaKernel, heads: DeltaHeads, variants: Sequence[Variant], device: torch.device, dtype: torch.dtype
) -> float:
    """Raises `Rejected` unless the kernel's results are those of plain torch in fp32."""
    for variant in variants:
        case = "packed sequences" if variant.is_packed else "one sequence"
        lengths = _PACKED_SEQUENCES if variant.is_packed else _ONE_SEQUENCE
        inputs, grads = _random_call(variant, heads, lengths, device, dtype)
        wanted = _results(torch_delta_rule, [tensor.float() for tensor in inputs], grads, lengths)
        require_close(case, _results(kernel, inputs, grads, lengths), wanted, dtype)
    return 0


def _tune(world: World, variant: Variant, heads: DeltaHeads, tokens: int, dtype: torch.dtype) -> float:
    """Tunes one variant on a node's first rank. The others then find its choices and binaries in Triton's cache."""
    if find_spec("fla") is None:
        raise Rejected('is not installed (in a clone of mmsp, run: pip install ".[fla]")')
    if world.local_rank == 0:
        lengths = [tokens // 2, tokens // 2] if variant.is_packed else [tokens]
        inputs, grads = _random_call(variant, heads, lengths, world.device, dtype)
        _results(fla_delta_rule, inputs, grads, lengths)
        torch.get_device_module(world.device).synchronize()
    return 0


def why_not_fla(
    world: World, heads: DeltaHeads, variants: Sequence[Variant], tokens: int, dtype: torch.dtype
) -> str | None:
    """Tunes on tiles of `tokens`, checks, and returns any fault. All ranks call it, and get the same."""
    with working(f"Tuning {_NAME}, which takes minutes on a node's first run", len(variants), "variants") as task:
        for variant in variants:
            tune = partial(_tune, world, variant, heads, tokens, dtype)
            fault = on_all_ranks(world, _NAME, tune, in_log=False).fault
            if fault:
                return fault
            task.advance()
    return on_all_ranks(world, _NAME, partial(check, fla_delta_rule, heads, variants, world.device, dtype)).fault
