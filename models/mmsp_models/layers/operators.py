"""Rope and linear attention's convolution, and fused forms of those, of RMSNorm and of SwiGLU.

Each fused operator is a forward and a backward function, compiled apart and joined by autograd by hand. So no
compiled graph holds a weight or a saved tensor, and checkpointing and the engines see ordinary operators.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad, silu

_ALIGNMENT = 8  # A GPU's fast matmuls need rows of a multiple of 16 bytes.


class Compiled:
    """A function of tensors, compiled once for any number of rows.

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


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2).contiguous()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rope on [tokens, heads, head size], computed in the type of the tables, which are [tokens, width].

    Tables that are narrower than a head turn only its first values.
    """
    if (width := cos.size(1)) < x.size(2):
        return torch.cat([rotate(x[..., :width], cos, sin), x[..., width:]], dim=2)
    wide = x.to(cos.dtype)
    first, second = wide.chunk(2, dim=-1)
    return (wide * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]).to(x.dtype)


@Compiled
def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rotate(x, cos.float(), sin.float())


@Compiled
def _rope_backward(grad: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned, rest = grad[..., : cos.size(1)].float(), grad[..., cos.size(1) :]
    first, second = (turned * sin[:, None]).chunk(2, dim=-1)
    turned = (turned * cos[:, None] + torch.cat([second, -first], dim=-1)).to(grad.dtype)
    return torch.cat([turned, rest], dim=2) if rest.size(2) else turned


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rope(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _rope_backward(grad.contiguous(), *ctx.saved_tensors), None, None


def fused_rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _Rope.apply(x, cos.contiguous(), sin.contiguous())


def _normalised(x: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    factor = torch.rsqrt(x.float().square().mean(1, keepdim=True) + epsilon)
    return x * factor, factor


@Compiled
def _norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return (_normalised(x, epsilon)[0] * weight).to(x.dtype)


@Compiled
def _norm_backward(grad: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    (unit, factor), weighted = _normalised(x, epsilon), grad.float() * weight
    return ((weighted - unit * (weighted * unit).mean(1, keepdim=True)) * factor).to(x.dtype)


@Compiled
def _norm_weight_backward(grad: Tensor, x: Tensor, epsilon: float) -> Tensor:
    return (grad * _normalised(x, epsilon)[0]).sum(0).to(x.dtype)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.epsilon = epsilon
        ctx.save_for_backward(x, weight)
        return _norm(x, weight, epsilon)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight), grad = ctx.saved_tensors, grad.contiguous()
        weight_grad = _norm_weight_backward(grad, x, ctx.epsilon) if ctx.needs_input_grad[1] else None
        return _norm_backward(grad, x, weight, ctx.epsilon), weight_grad, None


def fused_norm(stock: Any, x: Tensor) -> Tensor:
    """In place of a stock RMSNorm's `forward`."""
    if hasattr(stock, "eps"):  # Qwen3.5's, whose weight is centred on zero.
        return _Norm.apply(_rows(x), 1 + stock.weight.float(), stock.eps).view(x.shape)
    return _Norm.apply(_rows(x), stock.weight, stock.variance_epsilon).view(x.shape)


@Compiled
def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return (silu(gate.float()) * up).to(gate.dtype)


@Compiled
def _swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    sigmoid = gate.float().sigmoid()
    slope = sigmoid * (1 + gate * (1 - sigmoid))
    return (slope * up * grad).to(gate.dtype), (sigmoid * gate * grad).to(gate.dtype)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _swiglu(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _swiglu_backward(grad.contiguous(), *ctx.saved_tensors)


def fused_gated_norm(stock: Any, x: Tensor, gate: Tensor) -> Tensor:
    return _SwiGlu.apply(gate, fused_norm(stock, x))


def fused_mlp(stock: Any, x: Tensor) -> Tensor:
    """In place of a stock SwiGLU MLP's `forward`."""
    rows, layers = _rows(x), (stock.gate_proj, stock.up_proj, stock.down_proj)
    missing = -stock.intermediate_size % _ALIGNMENT
    if not missing or any(type(layer) is not nn.Linear for layer in layers):
        return stock.down_proj(_SwiGlu.apply(stock.gate_proj(rows), stock.up_proj(rows))).view(x.shape)
    # Qwen2.5-VL's tower is 3420 wide. Zeros change no result, and padding copies leaves the stored weights as they are.
    biases = [None if layer.bias is None else pad(layer.bias, (0, missing)) for layer in layers[:2]]
    gate, up = (linear(rows, pad(layers[n].weight, (0, 0, 0, missing)), biases[n]) for n in (0, 1))
    down = stock.down_proj
    return linear(_SwiGlu.apply(gate, up), pad(down.weight, (0, missing)), down.bias).view(x.shape)


def _taps(x: Tensor, taps: Tensor) -> Tensor:
    """In fp32. `taps` is [width, channels], and the result has `width - 1` fewer rows than `x`."""
    rows = len(x) - taps.size(0) + 1
    total = x[:rows] * taps[0]
    for shift in range(1, taps.size(0)):
        total.addcmul_(x[shift : shift + rows], taps[shift])
    return total


@Compiled
def _convolution(x: Tensor, weight: Tensor) -> Tensor:
    return silu(_taps(x, weight.T.contiguous()), inplace=True).to(x.dtype)


@Compiled
def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    taps, margin = weight.T.contiguous(), weight.size(1) - 1
    grad = torch.ops.aten.silu_backward(grad.float(), _taps(x, taps))
    weight_grad = torch.stack([(grad * x[shift : shift + len(grad)]).sum(0) for shift in range(margin + 1)], dim=1)
    return _taps(pad(grad, (0, 0, margin, margin)), taps.flip(0)).to(x.dtype), weight_grad


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, fused: bool) -> Tensor:
        forward, ctx.backward_function = (f if fused else f.plain for f in (_convolution, _convolution_backward))
        ctx.save_for_backward(x, weight)
        return forward(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return *ctx.backward_function(grad.contiguous(), *ctx.saved_tensors), None


def convolve(x: Tensor, weight: Tensor, fused: bool) -> Tensor:
    """A depthwise `Conv1d` with this weight and then SiLU, on [tokens, channels], without padding or transposing."""
    return _Convolution.apply(x, weight.float().flatten(1), fused)
