"""QLoRA: frozen matrices in bitsandbytes' 4 bits, which are unpacked for one layer at a time.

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

_BLOCK, _SCALES_BLOCK = 64, 256  # The values that share a scale, and the scales that share one of their own.


def bytes_per_weight(how: Quantisation) -> float:
    return 0.5 + (1 + 4 / _SCALES_BLOCK if how.is_double else 4) / _BLOCK


def packable(layer: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """A decoder layer's frozen linear weights and routed experts, each as a module and its attribute.

    An adapter's own weights stay whole even where they are frozen, as in a reference model.
    """
    for module in (own for name, own in layer.named_modules() if "lora_" not in name and "modules_to_save" not in name):
        names = ("weight",) if isinstance(module, nn.Linear) else ("gate_up_proj", "down_proj") * is_experts(module)
        yield from ((module, name) for name in names if not getattr(module, name).requires_grad)


@cache
def _scale_values(device: torch.device) -> Tensor:
    return bitsandbytes().functional.create_dynamic_map().to(device)


@dataclass(frozen=True)
class Packing:
    """For a matrix, or a stack of them. Each takes its fp32 scales, then its values, and then any 8-bit scales."""

    how: Quantisation
    shape: torch.Size
    dtype: torch.dtype  # That it is unpacked to.

    @property
    def _blocks(self) -> int:
        return math.ceil(self.shape[-2:].numel() / _BLOCK)

    @property
    def _widths(self) -> list[int]:
        """In bytes. With double quantisation, the first part ends with the mean of the scales."""
        blocks, is_double = self._blocks, self.how.is_double
        widths = [4 * (math.ceil(blocks / _SCALES_BLOCK) + 1 if is_double else blocks), blocks * _BLOCK // 2]
        return [*widths, blocks * is_double]

    @property
    def packed_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], sum(self._widths))

    def pack(self, value: Tensor) -> Tensor:
        matrices = value.to(self.dtype).reshape(-1, self.shape[-2:].numel())
        return torch.stack([self._pack(matrix) for matrix in matrices]).view(self.packed_shape)

    def _pack(self, matrix: Tensor) -> Tensor:
        options = {"blocksize": _BLOCK, "compress_statistics": self.how.is_double, "quant_type": self.how.kind}
        values, state = bitsandbytes().functional.quantize_4bit(pad(matrix, (0, -len(matrix) % _BLOCK)), **options)
        scales = torch.cat([state.state2.absmax, state.offset[None]]) if state.nested else state.absmax
        return torch.cat([scales.float().view(torch.uint8), values.flatten(), *[state.absmax] * state.nested])

    def unpack(self, packed: Tensor) -> Tensor:
        # Copies, since the kernel needs contiguous and aligned memory.
        parts = packed.view(-1, packed.size(-1)).split(self._widths, 1)
        scales, values, small = (part.clone(memory_format=torch.contiguous_format) for part in parts)
        scales = scales.view(torch.float32)
        if self.how.is_double:
            of_scales = scales[:, :-1].repeat_interleave(_SCALES_BLOCK, 1)[:, : self._blocks]
            scales = _scale_values(packed.device)[small.int()] * of_scales + scales[:, -1:]
        shape = [len(values), self._blocks * _BLOCK]
        flat = torch.ops.bitsandbytes.dequantize_4bit(
            values.view(-1, 1), scales.flatten(), _BLOCK, self.how.kind, shape, self.dtype
        )
        return flat[:, : self.shape[-2:].numel()].reshape(self.shape)


@dataclass
class Unpacked:
    """The weights of the layer that ran last, which all its tiles share."""

    layer: int = -1
    weights: dict[tuple[int, str], Tensor] = field(default_factory=dict)

    def stand_in(self, layer: int, module: nn.Module, name: str, packing: Packing) -> None:
        """The module's parameter, which now holds bytes, gets another name. Its own name gives the unpacked matrix."""

        def weight(own: Any) -> Tensor:
            if layer != self.layer:
                self.layer, self.weights = layer, {}
            if (key := (id(own), name)) not in self.weights:
                self.weights[key] = packing.unpack(getattr(own, f"packed_{name}").detach())
            return self.weights[key]

        module.register_parameter(f"packed_{name}", module._parameters.pop(name))
        module.__class__ = type(type(module).__name__, (type(module),), {name: property(weight)})
