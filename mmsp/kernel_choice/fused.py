"""Checks each fused operator against the model's own stock module, and times both."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmsp.distributed.world import World
from mmsp.kernel_choice.measuring import gpu_seconds, on_all_ranks, require_close
from mmsp.progress import counting
from mmsp_models.families.text import Family
from mmsp_models.layers.fusing import Site, find_sites, fuse_module
from mmsp_models.layers.head import log_probabilities
from mmsp_models.layers.operators import convolve, fused_rotate, rotate

LOSS = "loss"
_CHECKED_TOKENS = 203
_TIMING_NOISE = 1.02  # SwiGLU's gain is a few percent of the matmuls that it is timed with.


class _Case(NamedTuple):
    """Both functions take the same arguments, of which the first `trained` get gradients."""

    stock: Callable[..., Tensor]
    fused: Callable[..., Tensor]
    arguments: list[Tensor]
    trained: int


def _module_case(site: Site, stock: Any, random: Callable[..., Tensor], tokens: int) -> _Case:
    fused = copy.deepcopy(stock)
    fuse_module(site, fused)
    shapes = {name: parameter.shape for name, parameter in stock.named_parameters()}
    weights = {name: random(*shape) * (shape[1] ** -0.5 if shape[1:] else 1) for name, shape in shapes.items()}

    inputs = [random(tokens, site.sizes[-1]) for _ in range(2 if site.operator == "gated RMSNorm" else 1)]

    def call(module: Any, *values: Tensor) -> Tensor:
        named = dict(zip(weights, values[len(inputs) :], strict=True))
        return torch.func.functional_call(module, named, values[: len(inputs)])

    arguments = [*inputs, *weights.values()]
    return _Case(partial(call, stock), partial(call, fused), arguments, len(arguments))


def _rope_case(site: Site, _: Any, random: Callable[..., Tensor], tokens: int) -> _Case:
    """With the strides and types of the real call, so that training finds it compiled."""
    width, size, *heads = site.sizes
    inputs = [random(tokens, 3, *heads, size)] if site.in_tower else [random(tokens, count, size) for count in heads]
    tables = [random(tokens, width).float() if site.in_tower else random(tokens, width) for _ in range(2)]

    def call(function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        parts = arguments[0].unbind(1)[:2] if site.in_tower else arguments[:2]
        return torch.cat([function(part, *arguments[-2:]) for part in parts], dim=1)

    return _Case(partial(call, rotate), partial(call, fused_rotate), [*inputs, *tables], len(inputs))


def _convolution_case(site: Site, _: Any, random: Callable[..., Tensor], tokens: int) -> _Case:
    width, channels = site.sizes
    arguments = [random(tokens, channels), random(channels, 1, width) / width]
    return _Case(partial(convolve, fused=False), partial(convolve, fused=True), arguments, 2)


def _loss_case(vocabulary: int, random: Callable[..., Tensor], tokens: int) -> _Case:
    """On a narrow head, since its matmuls are the same either way."""
    hidden, weight = random(tokens, 64), random(vocabulary, 64) / 8
    targets = torch.randint(vocabulary, (tokens,), device=hidden.device)
    return _Case(log_probabilities, partial(log_probabilities, fused=True), [hidden, weight, targets], 2)


@torch.enable_grad()
def _run(function: Callable[..., Tensor], arguments: Sequence[Tensor], trained: int, grad: Tensor) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in arguments[:trained]]
    out = function(*leaves, *arguments[trained:])
    return [out.detach(), *torch.autograd.grad(out, leaves, grad.to(out.dtype))]


def _relative_time(make: Callable[[int], _Case], tokens: int, dtype: torch.dtype) -> float:
    """The fused operator's time over the stock one's. The long input comes first, since the compiler tunes for that."""
    stock, fused, arguments, trained = make(tokens)
    grad = torch.randn_like(stock(*arguments))
    times = [gpu_seconds(partial(_run, f, arguments, trained, grad), grad.device) for f in (stock, fused) * 2]
    stock, fused, arguments, trained = make(_CHECKED_TOKENS)
    grad = torch.randn_like(stock(*arguments))
    wanted = _run(stock, [t.float() if t.is_floating_point() else t for t in arguments], trained, grad)
    require_close(f"{_CHECKED_TOKENS} tokens", _run(fused, arguments, trained, grad), wanted, dtype)
    return min(times[1::2]) / min(times[::2])


def choose_fused(
    world: World, dtype: torch.dtype, family: Family, tokens: int, even_if_slower: bool
) -> tuple[list[Site | str], dict[str, str]]:
    """The operators to fuse, and why each other is not. All ranks call it, and get the same. `family` has no LoRA."""
    random = partial(torch.randn, device=world.device, dtype=dtype)
    makers: dict[Site | str, Callable[[int], _Case]] = {}
    for at, module in find_sites(family):
        case = {"rope": _rope_case, "convolution": _convolution_case}.get(at.operator, _module_case)
        makers[at] = partial(case, at, module, random)
    makers[LOSS] = partial(_loss_case, len(family.head_weight), random)
    chosen, rejected = [], {}
    for site, make in counting(makers.items(), "Compiling and checking the fused operators", "operators"):
        # A tower has several rows for a token, and a norm of heads one for each head: too few would time only launches.
        rows = tokens
        if isinstance(site, Site) and site.operator.endswith("RMSNorm"):
            rows *= max(1, family.head_weight.size(1) // site.sizes[0])
        ratio, fault, _ = on_all_ranks(
            world, f"the fused {site}", partial(_relative_time, make, rows, dtype), in_log=False
        )
        if fault or not (ratio < _TIMING_NOISE or even_if_slower):
            rejected[f"fused {site}"] = fault or f"took {ratio:.2f} times as long as the plain one"
        else:
            chosen.append(site)
    return chosen, rejected
