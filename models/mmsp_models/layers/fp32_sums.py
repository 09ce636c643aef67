"""Adds up in fp32 the gradients of half-precision weights that one pass uses many times, as its tiles and chunks do.

Autograd would add them in the weights' own type, and lose more with every tile.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class _Total(torch.autograd.Function):
    """Makes an fp32 stand-in for a weight, which holds no memory. The stand-in's gradient is the sum."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.dtype = weight.dtype
        return weight.new_zeros((), dtype=torch.float32).expand(weight.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.to(ctx.dtype)


class _Use(torch.autograd.Function):
    """Passes on a weight's values, and sends their gradient to the weight's stand-in."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.float(), None


def _is_half(weight: Tensor) -> bool:
    return weight.requires_grad and weight.dtype != torch.float32


def has_half_weights(owner: nn.Module) -> bool:
    """Returns whether the module trains any weight that is not in fp32."""
    return any(map(_is_half, owner.parameters()))


def summing_in_fp32(function: Callable[..., Any], owner: nn.Module) -> Callable[..., Any]:
    """Wraps a function that uses weights of `owner`, so that their gradients from all its calls add up in fp32.

    Each call of the result must be recomputed for its backward pass, since an engine may have freed the values that it
    saw.
    """
    totals = []
    for module in owner.modules():
        for name, weight in module.named_parameters(recurse=False):
            if _is_half(weight):
                totals.append((module, name, _Total.apply(weight)))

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
