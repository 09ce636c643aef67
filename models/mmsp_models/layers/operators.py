"""Defines the token-local operators that have a fused form, and puts those in the place of stock modules."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad, silu, softplus

from mmsp_models.layers.compiling import Compiled, Operator

_ALIGNMENT = 8  # A GPU's fast matmuls need rows of a multiple of 16 bytes.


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


def _normed(x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * (weight.float() + offset)


def norm_constants(stock: Any) -> dict[str, float]:
    """Returns the keywords of the operators below for a stock RMSNorm."""
    if hasattr(stock, "eps"):  # This is Qwen3.5's norm, whose weight is centred on zero.
        return {"epsilon": stock.eps, "offset": 1}
    return {"epsilon": stock.variance_epsilon, "offset": 0}


@Operator
def rms_norm(x: Tensor, weight: Tensor, *, epsilon: float, offset: float, group: int = 0) -> Tensor:
    """With `group`, each run of that many values is normalised by itself."""
    if group:
        return _normed(x.unflatten(1, (-1, group)), weight.view(-1, group), epsilon, offset).flatten(1).to(x.dtype)
    return _normed(x, weight, epsilon, offset).to(x.dtype)


@Operator
def residual_norm(hidden: Tensor, change: Tensor, weight: Tensor, *, epsilon: float, offset: float) -> Any:
    """Returns the sum of the first two, and its norm."""
    hidden = hidden + change
    return hidden, _normed(hidden, weight, epsilon, offset).to(hidden.dtype)


@Operator
def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, *, epsilon: float, activation: str) -> Tensor:
    activated = silu(gate.float()) if activation == "silu" else gate.float().sigmoid()
    return (_normed(x, weight, epsilon, offset=0) * activated).to(x.dtype)


@Operator
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return (silu(gate.float()) * up).to(gate.dtype)


@Operator
def experts_swiglu(gate_and_up: Tensor, weights: Tensor, *updates: Tensor) -> Tensor:
    """Takes both halves side by side, each row's routing weight as a column, and any update of the halves by LoRA."""
    gate, up = sum(updates, gate_and_up).chunk(2, dim=1)
    return silu(gate) * up * weights


@Operator
def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return x * gate.sigmoid()


@Operator
def decay_and_rate(a: Tensor, b: Tensor, log_strength: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the log of each linear attention head's decay in fp32, and its update rate."""
    return -log_strength.float().exp() * softplus(a.float() + bias), b.sigmoid()


@Operator
def mean_of_streams(normed: Tensor, gates: Tensor, *, streams: int) -> Tensor:
    return (normed * gates.sigmoid()).unflatten(1, (streams, -1)).mean(1)


@Operator
def add_to_streams(hidden: Tensor, change: Tensor, gates: Tensor) -> Tensor:
    """Adds `change` to each stream of `hidden`, times twice the sigmoid of its gate over the number of streams."""
    shares = 2 * torch.sigmoid(gates / gates.size(1))
    return hidden + (change[:, None] * shares[..., None]).flatten(1)


def fused_norm(stock: Any, x: Tensor) -> Tensor:
    """Takes the place of a stock RMSNorm's `forward`."""
    group = getattr(stock, "group_size", None) or 0
    return rms_norm(_rows(x), stock.weight, **norm_constants(stock), group=group).view(x.shape)


def fused_gated_norm(stock: Any, x: Tensor, gate: Tensor) -> Tensor:
    """Takes the place of a stock gated RMSNorm's `forward`."""
    constants = {"epsilon": stock.variance_epsilon, "activation": stock.activation}
    return gated_norm(_rows(x), _rows(gate), stock.weight, **constants).view(x.shape)


def fused_mlp(stock: Any, x: Tensor) -> Tensor:
    """Takes the place of a stock SwiGLU MLP's `forward`."""
    padding = -stock.intermediate_size % _ALIGNMENT
    is_plain = all(type(layer) is nn.Linear for layer in (stock.gate_proj, stock.up_proj, stock.down_proj))
    if padding and is_plain:
        return _padded_mlp(stock, _rows(x), padding).view(x.shape)
    gate = _rows(stock.gate_proj(x))
    up = _rows(stock.up_proj(x))
    return stock.down_proj(swiglu(gate, up)).view(x.shape)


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
    return linear(swiglu(gate, up), pad(stock.down_proj.weight, (0, padding)), stock.down_proj.bias)
