"""Puts LoRA on stacked experts and on routers, which are no linear layers. peft calls them `target_parameters`.

In a running model A is [experts, rank, in] and B is [experts, out, rank], so that they are spread over ranks as the
experts are. They are named as in `experts.lora_A.down_proj`. An adapter's file has peft's names and shapes.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mmsp_models.adapters.config import rank_and_scale
from mmsp_models.errors import ModelError

_ADAPTABLE = re.compile(r".*\.(experts\.(gate_up|down)_proj|mlp\.gate\.weight)")
_RUNNING_NAME = re.compile(r"(.*\.experts)\.(lora_[AB](?:\.default)?)\.(gate_up_proj|down_proj)")


def adaptable(names: Iterable[str]) -> list[str]:
    """Returns the names among these that are stacked experts or routers."""
    return [name for name in names if _ADAPTABLE.fullmatch(name)]


def names_of(parameter: str) -> list[str]:
    """Returns what `lora_target` may call a parameter: its own name, its module's, and those of any halves."""
    module, _, _ = parameter.rpartition(".")
    return [parameter, module, *_halves(parameter)]


def _halves(parameter: str) -> list[str]:
    """Returns the names of the two matrices that a `gate_up_proj` joins. Other parameters have none."""
    module, _, kind = parameter.rpartition(".")
    return [f"{module}.gate_proj", f"{module}.up_proj"] if kind == "gate_up_proj" else []


def matching(names: Iterable[str], endings: Collection[str]) -> list[str]:
    """Returns the names that end in one of the `endings`, counting only whole words between dots."""
    return [name for name in names if any(f".{name}".endswith(f".{ending}") for ending in endings)]


def factor_names(parameter: str) -> tuple[str, str]:
    """Returns the names of a parameter's A and B in a running model."""
    module, _, kind = parameter.rpartition(".")
    return f"{module}.lora_A.{kind}", f"{module}.lora_B.{kind}"


def factor_shapes(config: Any, parameter: str, shape: Iterable[int]) -> dict[str, list[int]]:
    """Returns the shapes of A and B, by their names, for a parameter of [experts, out, in] or [out, in]."""
    *experts, outputs, inputs = shape
    rank, _ = rank_and_scale(config, parameter)
    a_name, b_name = factor_names(parameter)
    return {a_name: [*experts, rank, inputs], b_name: [*experts, outputs, rank]}


def attach(model: nn.Module, config: Any) -> None:
    """Gives the modules the empty matrices that `layers/experts.py` uses."""
    for parameter in config.target_parameters or ():
        path, _, kind = parameter.rpartition(".")
        module: Any = model.get_submodule(path)
        if not hasattr(module, "lora_scales"):
            module.lora_A = nn.ModuleDict({"default": nn.ParameterDict()})
            module.lora_B = nn.ModuleDict({"default": nn.ParameterDict()})
            module.lora_scales = {}
            module.lora_dropout = config.lora_dropout
        a_shape, b_shape = factor_shapes(config, parameter, getattr(module, kind).shape).values()
        module.lora_A["default"][kind] = nn.Parameter(torch.empty(a_shape, device="meta"))
        module.lora_B["default"][kind] = nn.Parameter(torch.empty(b_shape, device="meta"))
        _, scale = rank_and_scale(config, parameter)
        module.lora_scales[kind] = scale


def _peft_name(module: str, factor: str, kind: str, adapts_down_proj: bool) -> str:
    """Returns a factor's name in peft, which wraps the module once for each parameter, and for `down_proj` last."""
    is_inner = kind != "down_proj" and adapts_down_proj
    wrapper = f"{module}.base_layer" if is_inner else module
    return f"{wrapper}.{factor}.weight"


def to_peft(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Gives the experts' factors peft's names and shapes: A is [experts * rank, in], and B [out, rank * experts]."""
    converted = {}
    for name, tensor in tensors.items():
        match = _RUNNING_NAME.fullmatch(name)
        if match:
            module, factor, kind = match.groups()
            name = _peft_name(module, factor, kind, adapts_down_proj=f"{module}.{factor}.down_proj" in tensors)
            tensor = tensor.flatten(0, 1) if factor.startswith("lora_A") else tensor.permute(1, 2, 0).flatten(1)
        converted[name] = tensor
    return converted


def from_peft(tensors: Mapping[str, Tensor], experts: Mapping[str, int]) -> dict[str, Tensor]:
    """Undoes `to_peft`. A tensor that does not fit stays as it is.

    `experts` gives the number of experts for each of the adapter's parameters.
    """
    converted = dict(tensors)
    for parameter, count in experts.items():
        module, _, kind = parameter.rpartition(".")
        if kind == "weight":
            continue  # A router's factors are the same in both forms.
        for factor, expert_axis in (("lora_A", 0), ("lora_B", 1)):
            name = _peft_name(module, factor, kind, adapts_down_proj=f"{module}.down_proj" in experts)
            flat = tensors.get(name)
            if flat is None or flat.dim() != 2 or flat.size(expert_axis) % count:
                continue
            if factor == "lora_A":
                stacked = flat.unflatten(0, (count, -1))
            else:
                stacked = flat.unflatten(1, (-1, count)).permute(2, 0, 1)
            del converted[name]
            converted[f"{module}.{factor}.{kind}"] = stacked.contiguous()
    return converted


def require_both_halves(targets: Collection[str], parameters: Iterable[str]) -> None:
    """Raises a `ModelError` if the targets reach a `gate_up_proj` only through the name of one of its halves."""
    for parameter in parameters:
        named = matching(names_of(parameter), targets)
        if len(named) == 1 and named[0] in _halves(parameter):
            raise ModelError(
                "lora_target names only one of gate_proj and up_proj, which are one matrix in the experts. Name both."
            )
