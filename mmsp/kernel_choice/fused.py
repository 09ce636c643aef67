"""Checks each fused operator against the model's own stock module, and times both."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmsp.attention.running import MOST_TERMS, RowSum, Softmax
from mmsp.distributed.world import World
from mmsp.kernel_choice.measuring import gpu_seconds, on_all_ranks, output_and_gradients, require_close
from mmsp.progress import counting
from mmsp_models.families.text import Family
from mmsp_models.layers.convolution import convolve
from mmsp_models.layers.decoder import Use
from mmsp_models.layers.fusing import Site, find_sites, fuse_module
from mmsp_models.layers.head import log_probabilities
from mmsp_models.layers.operators import fused_rotate, rotate
from mmsp_models.sizes import DeltaHeads

LOSS = "loss"
MERGING = "merging of attention"
_CHECKED_TOKENS = 203
_TIMING_NOISE = 1.02  # SwiGLU's gain is a few percent of the matmuls that it is timed with.


class _Case(NamedTuple):
    """Holds two functions that take the same arguments, of which the first `trained` get gradients."""

    stock: Callable[..., Tensor]
    fused: Callable[..., Tensor]
    arguments: list[Tensor]
    trained: int


def _module_case(site: Site, stock: Any, random: Callable[..., Tensor], tokens: int) -> _Case:
    """Compares a stock norm or MLP with a fused copy. The arguments are its inputs, and then random weights."""
    fused = copy.deepcopy(stock)
    fuse_module(site, fused)
    weights = {}
    for name, parameter in stock.named_parameters():
        scale = parameter.size(1) ** -0.5 if parameter.dim() > 1 else 1
        weights[name] = random(*parameter.shape) * scale
    input_count = 2 if site.operator == "gated RMSNorm" else 1
    inputs = [random(tokens, site.sizes[-1]) for _ in range(input_count)]

    def call(module: Any, *arguments: Tensor) -> Tensor:
        named_weights = dict(zip(weights, arguments[input_count:], strict=True))
        return torch.func.functional_call(module, named_weights, arguments[:input_count])

    arguments = [*inputs, *weights.values()]
    return _Case(partial(call, stock), partial(call, fused), arguments, trained=len(arguments))


def _rope_case(site: Site, random: Callable[..., Tensor], tokens: int) -> _Case:
    """Turns q and k with the strides and types of the real call, so that training finds the operator compiled."""
    rope_width, head_size, *head_counts = site.sizes
    if site.in_tower:  # There q, k and v are one tensor, and the tables are fp32.
        inputs = [random(tokens, 3, *head_counts, head_size)]
        tables = [random(tokens, rope_width).float() for _ in range(2)]
    else:
        inputs = [random(tokens, heads, head_size) for heads in head_counts]
        tables = [random(tokens, rope_width) for _ in range(2)]

    def call(function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        if site.in_tower:
            qkv, cos, sin = arguments
            q, k, _ = qkv.unbind(1)
        else:
            q, k, cos, sin = arguments
        return torch.cat([function(q, cos, sin), function(k, cos, sin)], dim=1)

    return _Case(partial(call, rotate), partial(call, fused_rotate), [*inputs, *tables], trained=len(inputs))


def _joined(function: Callable[..., Any], *arguments: Tensor) -> Tensor:
    """Returns all of the function's results side by side."""
    results = function(*arguments)
    return results if isinstance(results, Tensor) else torch.cat([result.flatten(1) for result in results], dim=1)


def _operator_case(use: Use, random: Callable[..., Tensor], tokens: int) -> _Case:
    arguments = [random(tokens, *row) for row in use.rows] + [random(size) for size in use.weights]
    constants = dict(use.constants)
    plain, fused = (partial(_joined, partial(form, **constants)) for form in (use.operator.plain, use.operator))
    return _Case(plain, fused, arguments, trained=len(arguments))


def _convolution_case(site: Site, random: Callable[..., Tensor], tokens: int) -> _Case:
    heads = DeltaHeads(*site.sizes)
    width = heads.convolution_width
    channels = heads.qkv_width
    arguments = [random(tokens, channels), random(width - 1, channels), random(channels, 1, width) / width]

    def call(fused: bool, x: Tensor, halo: Tensor, weight: Tensor) -> list[Tensor]:
        with torch.no_grad():
            _, _, widened = convolve(x, halo, weight, heads, zeros=heads.key_size, fused=fused)
        return [*convolve(x, halo, weight, heads, fused=fused), widened]

    return _Case(partial(_joined, partial(call, False)), partial(_joined, partial(call, True)), arguments, trained=3)


def _merging_case(head_size: int, random: Callable[..., Tensor], tokens: int) -> _Case:
    """Merges terms that each start a little later, so that a pass takes any number of them."""
    heads = 8
    starts = [(1 + number) * tokens // 16 for number in range(MOST_TERMS)]
    terms = [random(tokens - start, heads, head_size) for start in starts]

    def call(fused: bool, *outputs: Tensor) -> list[Tensor]:
        like = outputs[0].new_empty(tokens, heads, head_size)
        softmax = Softmax(like)
        total = RowSum(like)
        for start, out in zip(starts, outputs, strict=True):
            softmax.merge(slice(start, tokens), out, out[..., 0].float(), fused)
            total.add(slice(start, tokens), out, fused)
        return [result[starts[0] :] for result in (*softmax.result(), total.result())]

    return _Case(partial(_joined, partial(call, False)), partial(_joined, partial(call, True)), terms, trained=0)


def _loss_case(vocabulary: int, random: Callable[..., Tensor], tokens: int) -> _Case:
    """Compares the log-probabilities on a narrow head, since its matmuls are the same either way."""
    width = 64
    hidden = random(tokens, width)
    weight = random(vocabulary, width) / width**0.5
    targets = torch.randint(vocabulary, (tokens,), device=hidden.device)
    return _Case(log_probabilities, partial(log_probabilities, fused=True), [hidden, weight, targets], trained=2)


def _relative_time(make: Callable[[int], _Case], tokens: int, dtype: torch.dtype) -> float:
    """Returns the fused operator's time over the stock one's, and raises `Rejected` if its results are wrong."""
    # The long input comes first, since the compiler tunes for that.
    stock_seconds, fused_seconds = _time(make(tokens))
    _check(make(_CHECKED_TOKENS), dtype)
    return fused_seconds / stock_seconds


def _time(case: _Case) -> tuple[float, float]:
    """Returns the seconds of the stock and of the fused operator, each the better of two turns."""
    grad = torch.randn_like(case.stock(*case.arguments))

    def seconds(function: Callable[..., Tensor]) -> float:
        return gpu_seconds(partial(output_and_gradients, function, case.arguments, case.trained, grad), grad.device)

    stock_times = []
    fused_times = []
    for _ in range(2):
        stock_times.append(seconds(case.stock))
        fused_times.append(seconds(case.fused))
    return min(stock_times), min(fused_times)


def _check(case: _Case, dtype: torch.dtype) -> None:
    grad = torch.randn_like(case.stock(*case.arguments))
    in_fp32 = [tensor.float() if tensor.is_floating_point() else tensor for tensor in case.arguments]
    wanted = output_and_gradients(case.stock, in_fp32, case.trained, grad)
    found = output_and_gradients(case.fused, case.arguments, case.trained, grad)
    require_close(f"{_CHECKED_TOKENS} tokens", found, wanted, dtype)


def all_operators(family: Family) -> list[Site | str]:
    """Returns each operator of the model that has a fused form."""
    return list(_case_makers(family, torch.randn))


def _case_makers(family: Family, random: Callable[..., Tensor]) -> dict[Site | str, Callable[[int], _Case]]:
    """Returns, for each operator of the model, a function that makes its case for a number of tokens."""
    makers: dict[Site | str, Callable[[int], _Case]] = {}
    for site, module in find_sites(family):
        if site.use:
            makers[site] = partial(_operator_case, site.use, random)
        elif site.operator == "rope":
            makers[site] = partial(_rope_case, site, random)
        elif site.operator == "convolution":
            makers[site] = partial(_convolution_case, site, random)
        else:
            makers[site] = partial(_module_case, site, module, random)
    _, _, head_size = family.attention_heads()[0]
    makers[MERGING] = partial(_merging_case, head_size, random)
    makers[LOSS] = partial(_loss_case, len(family.head_weight), random)
    return makers


def choose_fused(
    world: World, dtype: torch.dtype, family: Family, tokens: int, even_if_slower: bool
) -> tuple[list[Site | str], dict[str, str]]:
    """Returns the operators to fuse, and why each other is not. All ranks call it, and get the same.

    `family` must have no LoRA.
    """
    makers = _case_makers(family, random=partial(torch.randn, device=world.device, dtype=dtype))
    chosen = []
    rejected = {}
    for site, make in counting(makers.items(), "Compiling and checking the fused operators", "operators"):
        # A tower has several rows for a token, and a norm of heads one for each head: too few would time only launches.
        rows = tokens
        if isinstance(site, Site) and site.operator in ("RMSNorm", "gated RMSNorm"):
            hidden_size = family.head_weight.size(1)
            rows *= max(1, hidden_size // site.sizes[0])
        outcome = on_all_ranks(world, f"the fused {site}", partial(_relative_time, make, rows, dtype), in_log=False)
        if outcome.fault:
            rejected[f"fused {site}"] = outcome.fault
        elif outcome.value < _TIMING_NOISE or even_if_slower:
            chosen.append(site)
        else:
            rejected[f"fused {site}"] = f"took {outcome.value:.2f} times as long as the plain one"
    return chosen, rejected
