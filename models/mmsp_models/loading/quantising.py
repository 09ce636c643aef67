"""Holds QLoRA's frozen matrices in bitsandbytes' 4 bits, and unpacks them for one layer at a time.

A matrix and its scales are one parameter of bytes, so that FSDP shards it and never casts it. Each expert is packed by
itself, so nothing depends on how experts are spread. bitsandbytes' own layer is not used: it takes only linear modules,
and on some CPUs one evaluation repacks its weight, after which no gradient passes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from mmsp_models.bitsandbytes import bitsandbytes
from mmsp_models.layers.experts import is_experts
from mmsp_models.weights.source import Quantisation

_BLOCK = 64  # This many values share a scale.
_SCALES_BLOCK = 256  # Under double quantisation, this many scales share a scale of their own.
_FP32_BYTES = 4


def bytes_per_weight(quantisation: Quantisation) -> float:
    scale_bytes = 1 + _FP32_BYTES / _SCALES_BLOCK if quantisation.is_double else _FP32_BYTES
    return 0.5 + scale_bytes / _BLOCK


def packable(layer: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Yields a decoder layer's frozen linear weights and routed experts, each as a module and its attribute.

    An adapter's own weights stay whole even where they are frozen, as in a reference model.
    """
    for path, module in layer.named_modules():
        if "lora_" in path or "modules_to_save" in path:
            continue
        if isinstance(module, nn.Linear):
            names = ["weight"]
        elif is_experts(module):
            names = ["gate_up_proj", "down_proj"]
        else:
            continue
        for name in names:
            if not getattr(module, name).requires_grad:
                yield module, name


@cache
def _scale_values(device: torch.device) -> Tensor:
    """Returns the 256 values that an 8-bit scale can stand for."""
    return bitsandbytes().functional.create_dynamic_map().to(device)


@dataclass(frozen=True)
class Packing:
    """Packs a matrix, or each of a stack, into a row of bytes: its fp32 scales, its values, and any 8-bit scales."""

    quantisation: Quantisation
    shape: torch.Size
    dtype: torch.dtype  # The type that it is unpacked to.

    @property
    def _matrix_values(self) -> int:
        return self.shape[-2:].numel()

    @property
    def _blocks(self) -> int:
        return math.ceil(self._matrix_values / _BLOCK)

    @property
    def _part_bytes(self) -> list[int]:
        """Returns the lengths of the three parts of a packed matrix."""
        value_bytes = self._blocks * _BLOCK // 2
        if not self.quantisation.is_double:
            return [_FP32_BYTES * self._blocks, value_bytes, 0]
        # The fp32 part holds the scales of the 8-bit scales, and then the mean that was taken off those.
        fp32_values = math.ceil(self._blocks / _SCALES_BLOCK) + 1
        return [_FP32_BYTES * fp32_values, value_bytes, self._blocks]

    @property
    def packed_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], sum(self._part_bytes))

    def pack(self, value: Tensor) -> Tensor:
        matrices = value.to(self.dtype).reshape(-1, self._matrix_values)
        return torch.stack([self._pack(matrix) for matrix in matrices]).view(self.packed_shape)

    def _pack(self, matrix: Tensor) -> Tensor:
        values, state = bitsandbytes().functional.quantize_4bit(
            pad(matrix, (0, -len(matrix) % _BLOCK)),
            blocksize=_BLOCK,
            compress_statistics=self.quantisation.is_double,
            quant_type=self.quantisation.kind,
        )
        if not state.nested:
            return torch.cat([state.absmax.float().view(torch.uint8), values.flatten()])
        fp32_scales = torch.cat([state.state2.absmax, state.offset[None]])
        return torch.cat([fp32_scales.float().view(torch.uint8), values.flatten(), state.absmax])

    def unpack(self, packed: Tensor) -> Tensor:
        # The parts are copied, since the kernel needs contiguous and aligned memory.
        parts = packed.view(-1, packed.size(-1)).split(self._part_bytes, 1)
        scales, values, scale_codes = (part.clone(memory_format=torch.contiguous_format) for part in parts)
        scales = scales.view(torch.float32)
        if self.quantisation.is_double:
            outer_scales = scales[:, :-1].repeat_interleave(_SCALES_BLOCK, 1)[:, : self._blocks]
            mean_scale = scales[:, -1:]
            scales = _scale_values(packed.device)[scale_codes.int()] * outer_scales + mean_scale
        padded_shape = [len(values), self._blocks * _BLOCK]
        flat = torch.ops.bitsandbytes.dequantize_4bit(
            values.view(-1, 1), scales.flatten(), _BLOCK, self.quantisation.kind, padded_shape, self.dtype
        )
        return flat[:, : self._matrix_values].reshape(self.shape)


@dataclass
class Unpacked:
    """Caches the unpacked weights of the layer that ran last, which all its tiles share."""

    layer: int = -1
    weights: dict[tuple[int, str], Tensor] = field(default_factory=dict)

    def stand_in(self, layer: int, module: nn.Module, name: str, packing: Packing) -> None:
        """Renames the module's parameter, which now holds bytes, and makes its old name give the unpacked matrix."""

        def unpacked_weight(instance: Any) -> Tensor:
            if layer != self.layer:
                self.layer = layer
                self.weights = {}
            key = id(instance), name
            if key not in self.weights:
                self.weights[key] = packing.unpack(getattr(instance, f"packed_{name}").detach())
            return self.weights[key]

        module.register_parameter(f"packed_{name}", module._parameters.pop(name))
        module.__class__ = type(type(module).__name__, (type(module),), {name: property(unpacked_weight)})
