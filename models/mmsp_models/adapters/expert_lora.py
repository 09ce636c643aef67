"""LoRA on stacked experts and on routers, which are no linear layers. peft calls them `target_parameters`.

In a running model A is [experts, rank, in] and B is [experts, out, rank], so that they are spread over ranks as the
experts are. They are named as in `experts.lora_A.down_proj`. An adapter's file has peft's names and shapes.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mmsp_models.adapters.config import rank_and_scale
from mmsp_models.errors import ModelError

_ADAPTABLE = re.compile(r".*\.(experts\.(gate_up|down)_proj|mlp\.gate\.weight)")
_RUNNING = re.compile(r"(.*\.experts)\.(lora_[AB](?:\.default)?)\.(gate_up_proj|down_proj)")


def adaptable(names: Iterable[str]) -> list[str]:
    return [name for name in names if _ADAPTABLE.fullmatch(name)]


def names_of(parameter: str) -> list[str]:
    """What `lora_target` may call it: as it is, by its module, or by the two matrices that it joins."""
    module, _, kind = parameter.rpartition(".")
    return [parameter, module, *[f"{module}.gate_proj", f"{module}.up_proj"] * (kind == "gate_up_proj")]


def factor_shapes(config: Any, parameter: str, shape: Iterable[int]) -> dict[str, list[int]]:
    (*experts, out, width), (rank, _) = shape, rank_and_scale(config, parameter)
    module, _, kind = parameter.rpartition(".")
    return {f"{module}.lora_A.{kind}": [*experts, rank, width], f"{module}.lora_B.{kind}": [*experts, out, rank]}


def attach(model: nn.Module, config: Any) -> None:
    """Gives the modules the empty matrices that `layers/experts.py` uses."""
    for parameter in config.target_parameters or ():
        path, _, kind = parameter.rpartition(".")
        module: Any = model.get_submodule(path)
        if not hasattr(module, "lora_scales"):
            module.lora_A, module.lora_B = (nn.ModuleDict({"default": nn.ParameterDict()}) for _ in range(2))
            module.lora_scales, module.lora_dropout = {}, config.lora_dropout
        shapes = factor_shapes(config, parameter, getattr(module, kind).shape).values()
        for factors, shape in zip((module.lora_A, module.lora_B), shapes, strict=True):
            factors["default"][kind] = nn.Parameter(torch.empty(shape, device="meta"))
        module.lora_scales[kind] = rank_and_scale(config, parameter)[1]


def _peft_name(module: str, factor: str, is_inner: bool) -> str:
    """peft wraps the module once for each parameter, and for `gate_up_proj` first."""
    return f"{module}{'.base_layer' * is_inner}.{factor}.weight"


def to_peft(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    converted = {}
    for name, tensor in tensors.items():
        if found := _RUNNING.fullmatch(name):
            module, factor, kind = found.groups()
            name = _peft_name(module, factor, kind != "down_proj" and f"{module}.{factor}.down_proj" in tensors)
            tensor = tensor.flatten(0, 1) if "A" in factor else tensor.permute(1, 2, 0).flatten(1)
        converted[name] = tensor
    return converted


def from_peft(tensors: Mapping[str, Tensor], experts: Mapping[str, int]) -> dict[str, Tensor]:
    """`experts` gives their number for each of the adapter's parameters. A tensor that does not fit stays as it is."""
    converted = dict(tensors)
    for parameter, count in experts.items():
        module, _, kind = parameter.rpartition(".")
        for factor, axis in (("lora_A", 0), ("lora_B", 1)) if kind != "weight" else ():
            name = _peft_name(module, factor, kind != "down_proj" and f"{module}.down_proj" in experts)
            if name in tensors and tensors[name].dim() == 2 and tensors[name].size(axis) % count == 0:
                flat = converted.pop(name)
                tensor = flat.unflatten(1, (-1, count)).permute(2, 0, 1) if axis else flat.unflatten(0, (count, -1))
                converted[f"{module}.{factor}.{kind}"] = tensor.contiguous()
    return converted


def require_both_halves(targets: Iterable[str], parameters: Iterable[str]) -> None:
    for parameter in (name for name in parameters if name.endswith("gate_up_proj")):
        named = [any(f".{name}".endswith(f".{end}") for end in targets) for name in names_of(parameter)]
        if sum(named) == sum(named[2:]) == 1:
            raise ModelError(
                "lora_target names only one of gate_proj and up_proj, which are one matrix in the experts. Name both."
            )
