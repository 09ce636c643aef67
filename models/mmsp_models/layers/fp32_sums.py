"""Adds up in fp32 the gradients of half-precision weights that one pass uses many times, as its tiles and chunks do.

Autograd would add them in the weights' own type, and lose more with every tile.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class _Total(torch.autograd.Function):
    """An fp32 stand-in for a weight, which holds no memory. Its gradient is the sum."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.dtype = weight.dtype
        return weight.new_zeros((), dtype=torch.float32).expand(weight.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.to(ctx.dtype)


class _Use(torch.autograd.Function):
    """The weight's values, whose gradient goes to its stand-in."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.float(), None


def _is_half(weight: Tensor) -> bool:
    return weight.requires_grad and weight.dtype != torch.float32


def has_half_weights(owner: nn.Module) -> bool:
    return any(map(_is_half, owner.parameters()))


def summing_in_fp32(function: Callable[..., Any], owner: nn.Module) -> Callable[..., Any]:
    """`function` uses weights of `owner`. Each call of the result must be recomputed for its backward pass, since
    an engine may have freed the values that it saw.
    """
    totals = [
        (module, name, _Total.apply(weight))
        for module in owner.modules()
        for name, weight in module.named_parameters(recurse=False)
        if _is_half(weight)
    ]

    def call(*arguments: Any) -> Any:
        weights = [getattr(module, name) for module, name, _ in totals]
        try:
            for (module, name, total), weight in zip(totals, weights, strict=True):
                module._parameters[name] = _Use.apply(total, weight.detach())
            return function(*arguments)
        finally:
            for (module, name, _), weight in zip(totals, weights, strict=True):
                module._parameters[name] = weight

    return call
