"""The linear maps of a decoder layer, with or without LoRA. Their outputs can be kept while all else is recomputed."""

from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class Products:
    """The outputs of one tile's matmuls, from the call that records them to the next, which takes them."""

    def __init__(self, idle_calls: int = 0) -> None:
        self._calls = -idle_calls
        self._outputs: deque[Tensor] = deque()

    def call(self, work: Callable[..., Any], *arguments: Any) -> Any:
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


class _Product(torch.autograd.Function):
    """Gives `out` the gradients of x W' + bias + narrow B', and computes nothing itself."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, x: Tensor, weight: Tensor, bias: Any, narrow: Any, b: Any) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight, narrow, b)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight, narrow, b), needs, rows = ctx.saved_tensors, ctx.needs_input_grad, grad.flatten(0, -2)
        return (
            None,
            grad @ weight if needs[1] else None,
            rows.T @ x.flatten(0, -2) if needs[2] else None,
            rows.sum(0) if needs[3] else None,
            grad @ b if needs[4] else None,
            rows.T @ narrow.flatten(0, -2) if needs[5] else None,
        )


def product(base: Any, x: Tensor, narrow: Tensor | None = None, b: Tensor | None = None) -> Tensor:
    """What the linear module `base` gives, plus `narrow @ b.T` in the same memory.

    The values are filled in last. Recomputation stops once it has a tile's last saved tensor, and so skips the
    tile's last matmul.
    """
    products, weight, bias = _current.get(), base.weight, base.bias
    if products is None and narrow is None:
        return nn.functional.linear(x, weight, bias)
    known = products.take() if products else None
    out = x.new_empty(*x.shape[:-1], len(weight)) if known is None else known
    result = _Product.apply(out, x, weight, bias, narrow, b)
    if known is None:
        with torch.no_grad():
            rows, inputs = out.flatten(0, -2), x.flatten(0, -2)
            torch.mm(inputs, weight.T, out=rows) if bias is None else torch.addmm(bias, inputs, weight.T, out=rows)
            if narrow is not None and b is not None:
                rows.addmm_(narrow.flatten(0, -2), b.T)
        if products:
            products.record(out)
    return result


def prepare_products(layer: nn.Module) -> None:
    for module in layer.modules():
        if type(module) is nn.Linear:
            module.forward = partial(product, module)  # type: ignore[method-assign]
