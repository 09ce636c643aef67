"""Computes linear attention's short convolution, and lays its results out as the recurrence reads them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from mmsp_models.layers.compiling import Compiled
from mmsp_models.sizes import DeltaHeads


def _apply_taps(x: Tensor, taps: Tensor) -> Tensor:
    """Convolves `x` with `taps`, which are [width, channels], in fp32. The result has `width - 1` fewer rows."""
    rows = len(x) - taps.size(0) + 1
    total = x[:rows] * taps[0]
    for shift in range(1, taps.size(0)):
        total.addcmul_(x[shift : shift + rows], taps[shift])
    return total


def _parts(x: Tensor, halo: Tensor, weight: Tensor, heads: DeltaHeads) -> list[tuple[Tensor, Tensor]]:
    """Returns for each of q, k and v its channels of the halo and the tokens, and its taps."""
    widths = [heads.key_width, heads.key_width, heads.value_width]
    with_halo = torch.cat([halo, x]).split(widths, dim=1)
    return list(zip(with_halo, weight.T.contiguous().split(widths, dim=1), strict=True))


@Compiled
def _convolution(x: Tensor, halo: Tensor, weight: Tensor, heads: DeltaHeads, zeros: int) -> tuple[Tensor, ...]:
    q, k, v = (silu(_apply_taps(*part), inplace=True).to(x.dtype) for part in _parts(x, halo, weight, heads))
    v = v.unflatten(1, (heads.value_heads, -1))
    by_key_head = (heads.key_heads, -1)
    return q.unflatten(1, by_key_head), k.unflatten(1, by_key_head), pad(v, (0, zeros)) if zeros else v


@Compiled
def _convolution_backward(x: Tensor, halo: Tensor, weight: Tensor, heads: DeltaHeads, *grads: Tensor) -> Any:
    """Returns the gradient of the halo followed by that of `x`, and the weight's, from those of q, k and v."""
    width = weight.size(1)
    input_grads = []
    weight_grads = []
    for (inputs, taps), grad in zip(_parts(x, halo, weight, heads), grads, strict=True):
        grad = torch.ops.aten.silu_backward(grad.flatten(1).float(), _apply_taps(inputs, taps))
        by_shift = [(grad * inputs[shift : shift + len(grad)]).sum(0) for shift in range(width)]
        weight_grads.append(torch.stack(by_shift, dim=1))
        input_grads.append(_apply_taps(pad(grad, (0, 0, width - 1, width - 1)), taps.flip(0)).to(x.dtype))
    return torch.cat(input_grads, dim=1), torch.cat(weight_grads)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, halo: Tensor, weight: Tensor, heads: DeltaHeads, zeros: int, fused: bool) -> Any:
        forward = _convolution if fused else _convolution.plain
        ctx.backward_function = _convolution_backward if fused else _convolution_backward.plain
        ctx.heads = heads
        ctx.save_for_backward(x, halo, weight)
        return forward(x, halo, weight, heads, zeros)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        x, halo, weight = ctx.saved_tensors
        contiguous = [grad.contiguous() for grad in grads]
        inputs_grad, weight_grad = ctx.backward_function(x, halo, weight, ctx.heads, *contiguous)
        return inputs_grad[len(halo) :], inputs_grad[: len(halo)], weight_grad, None, None, None


def convolve(x: Tensor, halo: Tensor, weight: Tensor, heads: DeltaHeads, zeros: int = 0, *, fused: bool) -> Any:
    """Applies a depthwise `Conv1d` with this weight and then SiLU to `x`, which follows the tokens of `halo`.

    Both are [tokens, channels]. It returns q, k and v as [tokens, heads, size]. Where no gradient is taken, each head
    of v may get that many `zeros` appended.
    """
    return _Convolution.apply(x, halo, weight.float().flatten(1), heads, zeros, fused)
