"""Computes a layer's linear maps, with or without LoRA, so that their outputs can be saved and the rest recomputed."""

from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class Products:
    """Holds the outputs of one tile's matmuls, from the call that records them to the next, which takes them.

    The first `idle_calls` neither record nor take.
    """

    def __init__(self, idle_calls: int = 0) -> None:
        self._calls = -idle_calls
        self._outputs: deque[Tensor] = deque()

    def call(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `work`, whose matmuls then record their outputs here or take them from here."""
        self._calls += 1
        earlier = _current.set(self)
        try:
            return work(*arguments)
        finally:
            _current.reset(earlier)

    def take(self) -> Tensor | None:
        return self._outputs.popleft() if self._calls > 1 else None

    def record(self, output: Tensor) -> None:
        if self._calls == 1:
            self._outputs.append(output)


_current: ContextVar[Products | None] = ContextVar("products", default=None)


class _InputGradient:
    """Adds up the gradient of an input that several matmuls read. Each adds its term as it computes it."""

    def __init__(self) -> None:
        self.rows: Tensor | None = None

    def add(self, grad_rows: Tensor, weight: Tensor) -> None:
        self.rows = grad_rows @ weight if self.rows is None else self.rows.addmm_(grad_rows, weight)


class _SharedInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gradient: _InputGradient) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.gradient = gradient
        ctx.shape = x.shape
        return x.detach()

    @staticmethod
    def backward(ctx: Any, of_other_readers: Tensor | None) -> Any:
        rows = ctx.gradient.rows
        ctx.gradient.rows = None
        if rows is None:
            return of_other_readers, None
        grad = rows.view(ctx.shape)
        return grad if of_other_readers is None else grad.add_(of_other_readers), None


def shared_input(x: Tensor) -> Tensor:
    """Returns `x` for several calls of `product`, whose gradients then need no pass of their own to add up."""
    if not (x.requires_grad and torch.is_grad_enabled()) or hasattr(x, "input_gradient"):
        return x
    gradient = _InputGradient()
    shared = _SharedInput.apply(x, gradient)
    shared.input_gradient = gradient
    return shared


class _Product(torch.autograd.Function):
    """Gives `out` the gradients of `x @ weight.T + bias + low_rank @ lora_b.T`, and computes nothing itself."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, x: Tensor, weight: Tensor, bias: Any, low_rank: Any, lora_b: Any) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight, low_rank, lora_b)
        ctx.input_gradient = getattr(x, "input_gradient", None)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, low_rank, lora_b = ctx.saved_tensors
        _, needs_x, needs_weight, needs_bias, needs_low_rank, needs_lora_b = ctx.needs_input_grad
        grad_rows = grad.flatten(0, -2)
        x_grad = None
        if ctx.input_gradient:
            ctx.input_gradient.add(grad_rows, weight)
        elif needs_x:
            x_grad = grad @ weight
        weight_grad = grad_rows.T @ x.flatten(0, -2) if needs_weight else None
        bias_grad = grad_rows.sum(0) if needs_bias else None
        low_rank_grad = grad @ lora_b if needs_low_rank else None
        lora_b_grad = grad_rows.T @ low_rank.flatten(0, -2) if needs_lora_b else None
        return None, x_grad, weight_grad, bias_grad, low_rank_grad, lora_b_grad


def product(base: Any, x: Tensor, low_rank: Tensor | None = None, lora_b: Tensor | None = None) -> Tensor:
    """Returns what the linear module `base` gives for `x`, plus `low_rank @ lora_b.T` in the same memory."""
    products = _current.get()
    weight, bias = base.weight, base.bias
    if products is None and low_rank is None and not hasattr(x, "input_gradient"):
        return nn.functional.linear(x, weight, bias)
    recorded = products.take() if products else None
    if recorded is not None:
        return _Product.apply(recorded, x, weight, bias, low_rank, lora_b)

    # The values are filled in last. Recomputation stops once it has a tile's last saved tensor, and so skips the
    # tile's last matmul.
    out = x.new_empty(*x.shape[:-1], len(weight))
    result = _Product.apply(out, x, weight, bias, low_rank, lora_b)
    with torch.no_grad():
        out_rows = out.flatten(0, -2)
        x_rows = x.flatten(0, -2)
        if bias is None:
            torch.mm(x_rows, weight.T, out=out_rows)
        else:
            torch.addmm(bias, x_rows, weight.T, out=out_rows)
        if low_rank is not None and lora_b is not None:
            out_rows.addmm_(low_rank.flatten(0, -2), lora_b.T)
    if products:
        products.record(out)
    return result


def prepare_products(layer: nn.Module) -> None:
    """Makes the layer's plain linear modules compute through `product`."""
    for module in layer.modules():
        if type(module) is nn.Linear:
            module.forward = partial(product, module)  # type: ignore[method-assign]
