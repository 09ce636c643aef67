"""Implements rope and linear attention's convolution, and fused forms of those, of RMSNorm and of SwiGLU.

Each fused operator is a forward and a backward function, compiled apart and joined by autograd by hand. So no compiled
graph holds a weight or a saved tensor, and checkpointing and the engines see ordinary operators.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad, silu

_ALIGNMENT = 8  # A GPU's fast matmuls need rows of a multiple of 16 bytes.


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


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2).contiguous()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies rope to [tokens, heads, head size], computing in the type of the tables, which are [tokens, width].

    Tables that are narrower than a head turn only its first values.
    """
    width = cos.size(1)
    if width < x.size(2):
        return torch.cat([rotate(x[..., :width], cos, sin), x[..., width:]], dim=2)
    upcast = x.to(cos.dtype)
    first, second = upcast.chunk(2, dim=-1)
    return (upcast * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]).to(x.dtype)


@Compiled
def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rotate(x, cos.float(), sin.float())


@Compiled
def _rope_backward(grad: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width = cos.size(1)
    turned = grad[..., :width].float()
    rest = grad[..., width:]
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
    """Returns the rows in fp32 with a root mean square of one, and the factor that each was multiplied by."""
    factor = torch.rsqrt(x.float().square().mean(1, keepdim=True) + epsilon)
    return x * factor, factor


@Compiled
def _norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    unit, _ = _normalised(x, epsilon)
    return (unit * weight).to(x.dtype)


@Compiled
def _norm_backward(grad: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    unit, factor = _normalised(x, epsilon)
    unit_grad = grad.float() * weight
    along_unit = (unit_grad * unit).mean(1, keepdim=True)
    return ((unit_grad - unit * along_unit) * factor).to(x.dtype)


@Compiled
def _norm_weight_backward(grad: Tensor, x: Tensor, epsilon: float) -> Tensor:
    unit, _ = _normalised(x, epsilon)
    return (grad * unit).sum(0).to(x.dtype)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.epsilon = epsilon
        ctx.save_for_backward(x, weight)
        return _norm(x, weight, epsilon)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        grad = grad.contiguous()
        weight_grad = _norm_weight_backward(grad, x, ctx.epsilon) if ctx.needs_input_grad[1] else None
        return _norm_backward(grad, x, weight, ctx.epsilon), weight_grad, None


def fused_norm(stock: Any, x: Tensor) -> Tensor:
    """Takes the place of a stock RMSNorm's `forward`."""
    if hasattr(stock, "eps"):  # This is Qwen3.5's norm, whose weight is centred on zero.
        return _Norm.apply(_rows(x), 1 + stock.weight.float(), stock.eps).view(x.shape)
    return _Norm.apply(_rows(x), stock.weight, stock.variance_epsilon).view(x.shape)


@Compiled
def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return (silu(gate.float()) * up).to(gate.dtype)


@Compiled
def _swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    sigmoid = gate.float().sigmoid()
    slope = sigmoid * (1 + gate * (1 - sigmoid))
    gate_grad = (slope * up * grad).to(gate.dtype)
    up_grad = (sigmoid * gate * grad).to(gate.dtype)
    return gate_grad, up_grad


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _swiglu(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _swiglu_backward(grad.contiguous(), *ctx.saved_tensors)


def fused_gated_norm(stock: Any, x: Tensor, gate: Tensor) -> Tensor:
    """Takes the place of a stock gated RMSNorm's `forward`."""
    return _SwiGlu.apply(gate, fused_norm(stock, x))


def fused_mlp(stock: Any, x: Tensor) -> Tensor:
    """Takes the place of a stock SwiGLU MLP's `forward`."""
    rows = _rows(x)
    padding = -stock.intermediate_size % _ALIGNMENT
    is_plain = all(type(layer) is nn.Linear for layer in (stock.gate_proj, stock.up_proj, stock.down_proj))
    if padding and is_plain:
        return _padded_mlp(stock, rows, padding).view(x.shape)
    return stock.down_proj(_SwiGlu.apply(stock.gate_proj(rows), stock.up_proj(rows))).view(x.shape)


def _padded_mlp(stock: Any, rows: Tensor, padding: int) -> Tensor:
    """Runs an MLP whose width is not aligned, such as the 3420 of Qwen2.5-VL's tower, with `padding` more columns.

    Zeros change no result, and padding copies leaves the stored weights as they are.
    """

    def padded_bias(layer: nn.Linear) -> Tensor | None:
        return None if layer.bias is None else pad(layer.bias, (0, padding))

    gate_bias = padded_bias(stock.gate_proj)
    up_bias = padded_bias(stock.up_proj)
    gate = linear(rows, pad(stock.gate_proj.weight, (0, 0, 0, padding)), gate_bias)
    up = linear(rows, pad(stock.up_proj.weight, (0, 0, 0, padding)), up_bias)
    return linear(_SwiGlu.apply(gate, up), pad(stock.down_proj.weight, (0, padding)), stock.down_proj.bias)


def _apply_taps(x: Tensor, taps: Tensor) -> Tensor:
    """Convolves `x` with `taps`, which are [width, channels], in fp32. The result has `width - 1` fewer rows."""
    rows = len(x) - taps.size(0) + 1
    total = x[:rows] * taps[0]
    for shift in range(1, taps.size(0)):
        total.addcmul_(x[shift : shift + rows], taps[shift])
    return total


@Compiled
def _convolution(x: Tensor, weight: Tensor) -> Tensor:
    return silu(_apply_taps(x, weight.T.contiguous()), inplace=True).to(x.dtype)


@Compiled
def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `x` and of the weight."""
    taps = weight.T.contiguous()
    width = weight.size(1)
    grad = torch.ops.aten.silu_backward(grad.float(), _apply_taps(x, taps))
    weight_grad = torch.stack([(grad * x[shift : shift + len(grad)]).sum(0) for shift in range(width)], dim=1)
    x_grad = _apply_taps(pad(grad, (0, 0, width - 1, width - 1)), taps.flip(0))
    return x_grad.to(x.dtype), weight_grad


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, fused: bool) -> Tensor:
        forward = _convolution if fused else _convolution.plain
        ctx.backward_function = _convolution_backward if fused else _convolution_backward.plain
        ctx.save_for_backward(x, weight)
        return forward(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return *ctx.backward_function(grad.contiguous(), *ctx.saved_tensors), None


def convolve(x: Tensor, weight: Tensor, fused: bool) -> Tensor:
    """Applies a depthwise `Conv1d` with this weight and then SiLU to [tokens, channels], without padding."""
    return _Convolution.apply(x, weight.float().flatten(1), fused)
