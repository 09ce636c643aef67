"""Compiles functions of rows into fused operators.

An operator is a forward and a backward function, compiled apart and joined by autograd by hand. So no compiled graph
holds a weight or a saved tensor, and checkpointing and the engines see ordinary operators.
"""

from collections.abc import Callable
from functools import cached_property
from types import FunctionType
from typing import Any

import torch
from torch import Tensor


class Compiled:
    """Compiles a function of tensors once for any number of rows.

    Arguments with two or more dimensions have a row for each token, and all their other sizes are fixed.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.plain = function

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        return torch.compile(self.plain, dynamic=False)

    @torch.no_grad()
    def __call__(self, *arguments: Any) -> Any:
        if len(arguments[0]) < 2:  # torch would compile these sizes anew.
            return self.plain(*arguments)
        # An engine's parameter or a view would be compiled anew too, and `data` is neither.
        arguments = tuple(value.data if isinstance(value, Tensor) else value for value in arguments)
        for value in arguments:
            if isinstance(value, Tensor) and value.dim() > 1:
                torch._dynamo.maybe_mark_dynamic(value, 0)
        return self._compiled(*arguments)


def renamed(function: Any, name: str) -> Callable[..., Any]:
    """Returns a copy of the function with code of its own, since torch compiles only a few variants of one code."""
    return FunctionType(function.__code__.replace(co_name=name), function.__globals__, name, None, function.__closure__)


class Operator:
    """Fuses a function whose positional arguments are tensors, of which the first has a row for each token.

    Its backward pass computes the function again, so only those tensors are saved. Keywords are constants.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        def forward(*arguments: Any) -> Any:
            *tensors, constants = arguments
            return function(*tensors, **constants)

        def backward(*arguments: Any) -> Any:
            *grads_and_tensors, count, constants = arguments
            grads = tuple(grads_and_tensors[:count])
            _, pull_back = torch.func.vjp(lambda *given: function(*given, **constants), *grads_and_tensors[count:])[:2]
            return pull_back(grads if count > 1 else grads[0])

        self.plain = function
        self.forward = Compiled(renamed(forward, function.__name__))
        self.backward = Compiled(renamed(backward, f"{function.__name__}_backward"))

    def __call__(self, *tensors: Tensor, **constants: Any) -> Any:
        if len(tensors[0]) < 2:
            return self.plain(*tensors, **constants)
        return _Fused.apply(self, constants, *tensors)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Operator, constants: dict[str, Any], *tensors: Tensor) -> Any:
        ctx.operator = operator
        ctx.constants = constants
        ctx.save_for_backward(*tensors)
        return operator.forward(*tensors, constants)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        contiguous = [grad.contiguous() for grad in grads]
        return None, None, *ctx.operator.backward(*contiguous, *ctx.saved_tensors, len(grads), ctx.constants)
