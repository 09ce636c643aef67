"""Brings the experts' LoRA of older releases into the form that `expert_lora` describes."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmsp_models.adapters.config import CONFIG_FILE, MERGE_IT, rank_and_scale
from mmsp_models.adapters.expert_lora import factor_names
from mmsp_models.errors import ModelError
from mmsp_models.weights.source import read_settings

_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj")
_FIRST_WITH_ONE_LAYOUT = (0, 19)

Shapes = Mapping[str, Sequence[int]]


def with_axes_in_order(
    values: dict[str, Tensor], parameters: list[str], shapes: Shapes, folder: Path
) -> dict[str, Tensor]:
    """Returns the tensors with each A and B in its present role.

    Before 0.19, peft took stacked experts for [experts, in, out], so the two may have each other's.
    """
    with_both_factors = [name for name in parameters if set(factor_names(name)) <= values.keys()]
    stacked = [name for name in with_both_factors if len(shapes[name]) == 3]
    if not stacked or not _is_swapped(values, stacked, shapes, folder):
        return values
    ordered = dict(values)
    for a, b in map(factor_names, stacked):
        ordered[a] = values[b].mT.contiguous()
        ordered[b] = values[a].mT.contiguous()
    return ordered


def _is_swapped(values: dict[str, Tensor], stacked: list[str], shapes: Shapes, folder: Path) -> bool:
    """Tells the layout from the first matrix that is not square, or else from the release of peft."""
    for parameter in stacked:
        _, outputs, inputs = shapes[parameter]
        if outputs != inputs:
            a, b = factor_names(parameter)
            return (values[a].size(2), values[b].size(1)) == (outputs, inputs)
    release = read_settings(folder / CONFIG_FILE).get("peft_version") or ""
    if tuple(int(number) for number in re.findall(r"\d+", release)) < _FIRST_WITH_ONE_LAYOUT:
        raise ModelError(
            f"{folder} is from a peft before 0.19, and its experts' matrices are square, so nothing tells their inputs "
            "from their outputs. Merge it with merge_and_unload in the releases that trained it."
        )
    return False


def is_one_expert(layer: str) -> bool:
    """Returns whether a layer is one matrix of one expert, each of which was a layer under transformers 4."""
    return bool(_ONE_EXPERT.fullmatch(layer))


def stack_factors(
    values: dict[str, Tensor], config: Any, shapes: Shapes, folder: Path
) -> tuple[dict[str, Tensor], Any]:
    """Joins the LoRA of single experts into that of their stacked matrices, and returns it with its config.

    An expert's gate and up are one matrix here. So their ranks add up, and each has zeros in the other's rows of B.
    """
    layers: dict[str, dict[tuple[int, str], str]] = {}  # By stacked parameter, and then by expert and kind.
    for layer in config.target_modules:
        match = _ONE_EXPERT.fullmatch(layer)
        if match:
            module, expert, kind = match.groups()
            parameter = f"{module}.down_proj" if kind == "down" else f"{module}.gate_up_proj"
            layers.setdefault(parameter, {})[int(expert), kind] = layer
    if not layers:
        return values, config
    if config.use_dora or config.lora_bias:
        field = "use_dora" if config.use_dora else "lora_bias"
        raise ModelError(f"{folder / CONFIG_FILE} has {field} true, which mmsp cannot apply to experts. {MERGE_IT}")
    values = dict(values)
    ranks = {name: rank for name, rank in config.rank_pattern.items() if not is_one_expert(name)}
    alphas = {name: alpha for name, alpha in config.alpha_pattern.items() if not is_one_expert(name)}
    for parameter, by_expert in layers.items():
        _, scale = rank_and_scale(config, next(iter(by_expert.values())))
        a, b = _stacked(by_expert, values, config, shapes.get(parameter), scale, folder)
        a_name, b_name = factor_names(parameter)
        values[a_name] = a
        values[b_name] = b
        rank = a.size(1)
        ranks[parameter] = rank
        alphas[parameter] = scale * (math.sqrt(rank) if config.use_rslora else rank)
    return values, replace(
        config,
        target_modules=[layer for layer in config.target_modules if not is_one_expert(layer)],
        target_parameters=[*(config.target_parameters or ()), *layers],
        rank_pattern=ranks,
        alpha_pattern=alphas,
    )


def _stacked(
    layers: dict[tuple[int, str], str],
    values: dict[str, Tensor],
    config: Any,
    shape: Sequence[int] | None,
    scale: float,
    folder: Path,
) -> tuple[Tensor, Tensor]:
    """Returns A and B of one stacked matrix, to be used with `scale`. It takes the layers' factors out of `values`."""
    experts, outputs, inputs = shape or (0, 0, 0)
    kinds = sorted({kind for _, kind in layers})
    rows = outputs if kinds == ["down"] else outputs // 2
    most_rank = max(rank_and_scale(config, layer)[0] for layer in layers.values())
    a = torch.zeros(experts, len(kinds) * most_rank, inputs)
    b = torch.zeros(experts, outputs, len(kinds) * most_rank)
    for (expert, kind), layer in layers.items():
        rank, expert_scale = rank_and_scale(config, layer)
        expert_a = values.pop(f"{layer}.lora_A.weight")
        expert_b = values.pop(f"{layer}.lora_B.weight", None)
        if expert_b is None:
            raise ModelError(f"{folder} lacks the tensor {layer}.lora_B.weight. Copy or download it again.")
        if expert >= experts or expert_a.shape != (rank, inputs) or expert_b.shape != (rows, rank):
            raise ModelError(
                f"The LoRA of {layer} in {folder} does not fit the model's experts. Check that model_name_or_path is "
                "the model that the adapter was trained on."
            )
        first_rank = kinds.index(kind) * most_rank
        first_row = rows if kind == "up" else 0
        rank_slice = slice(first_rank, first_rank + rank)
        a[expert, rank_slice] = expert_a
        b[expert, first_row : first_row + rows, rank_slice] = expert_b.float() * (expert_scale / scale)
    return a, b
