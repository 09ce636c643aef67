"""Computes DoRA, which is LoRA with every output row scaled to a trained length, its *magnitude*."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from mmsp_models.layers.tensor_group import TensorGroup

MAGNITUDE = "lora_magnitude_vector"


def row_lengths(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32)


@torch.no_grad()
def _adapted_lengths(weight: Tensor, a: Tensor, b: Tensor, scale: float, tensor_group: TensorGroup) -> Tensor:
    """Returns the lengths of the rows of `weight + scale * b @ a`, without building that matrix.

    As in peft, no gradient passes through them. The other ranks of `tensor_group` hold the rows' other columns.
    """
    weight_by_a = (weight @ a.T).float()
    a = a.float()
    b = scale * b.float()
    # For a row w and its update u, |w + u|² is |w|² + 2 w·u + |u|².
    added_square = ((2 * weight_by_a + b @ (a @ a.T)) * b).sum(1)
    return tensor_group.sum(row_lengths(weight).square() + added_square).sqrt()


def _forward(layer: Any, x: Tensor) -> Tensor:
    weight = layer.base_layer.weight
    bias = layer.base_layer.bias
    a = layer.lora_A["default"].weight
    b = layer.lora_B["default"].weight
    magnitude = getattr(layer, MAGNITUDE)["default"].weight
    scale = layer.scaling["default"]

    # The lengths are rounded as the magnitude is, so that a new adapter changes nothing.
    lengths = _adapted_lengths(weight, a, b, scale, layer.tensor_group).to(magnitude.dtype)
    excess = (magnitude.float() / lengths - 1).to(x.dtype)

    x = x.to(weight.dtype)
    base_out = linear(x, weight, bias)
    dropped = layer.lora_dropout["default"](x)
    # What the magnitude rescales sees the input after dropout, and has no bias.
    if dropped is not x:
        rescaled_base = linear(dropped, weight)
    elif bias is not None:
        rescaled_base = base_out - bias
    else:
        rescaled_base = base_out
    update = linear(linear(dropped, a), b) * scale
    return base_out + (update + excess * (rescaled_base + update))


def prepare_dora(model: nn.Module) -> None:
    """Replaces the `forward` of peft's DoRA layers, which would multiply an identity matrix anew for each tile."""
    layer: Any
    for layer in model.modules():
        if getattr(layer, MAGNITUDE, None):
            layer.forward = partial(_forward, layer)
            layer.tensor_group = TensorGroup()
