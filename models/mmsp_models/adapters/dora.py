"""DoRA: LoRA whose every output row is scaled to a trained length, its *magnitude*."""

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
    """Of the rows of `weight + scale * b @ a`, which is never built. As in peft, no gradient passes through them.

    `tensor_group` hold the other columns.
    """
    crossed, a, b = (weight @ a.T).float(), a.float(), scale * b.float()
    return tensor_group.sum(row_lengths(weight).square() + ((2 * crossed + b @ (a @ a.T)) * b).sum(1)).sqrt()


def _forward(layer: Any, x: Tensor) -> Tensor:
    weight, bias, scale = layer.base_layer.weight, layer.base_layer.bias, layer.scaling["default"]
    a, b, magnitude = (getattr(layer, name)["default"].weight for name in ("lora_A", "lora_B", MAGNITUDE))
    # Rounded as the magnitude is, so that a new adapter changes nothing.
    lengths = _adapted_lengths(weight, a, b, scale, layer.tensor_group)
    excess = (magnitude.float() / lengths.to(magnitude.dtype) - 1).to(x.dtype)
    x = x.to(weight.dtype)
    plain, dropped = linear(x, weight, bias), layer.lora_dropout["default"](x)
    base = linear(dropped, weight) if dropped is not x else plain if bias is None else plain - bias
    change = linear(linear(dropped, a), b) * scale
    return plain + (change + excess * (base + change))


def prepare_dora(model: nn.Module) -> None:
    """peft's own `forward` multiplies an identity matrix of the input's width, which each tile would do again."""
    for layer in model.modules():
        if getattr(layer, MAGNITUDE, None):
            layer.forward, layer.tensor_group = partial(_forward, layer), TensorGroup()  # type: ignore[assignment]
