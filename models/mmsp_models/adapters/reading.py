"""Reads an adapter's folder so that it computes what it does in peft. No tensor of it is left out."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from mmsp_models.adapters import expert_lora
from mmsp_models.adapters.config import (
    CONFIG_FILE,
    MERGE_IT,
    for_layers,
    rank_and_scale,
    read_lora_config,
    trains_whole,
)
from mmsp_models.adapters.dora import MAGNITUDE
from mmsp_models.adapters.lora import PREFIX, WEIGHTS_FILE, Lora, base_name
from mmsp_models.errors import ModelError
from mmsp_models.weights.source import Source
from mmsp_models.weights.tokenizer_files import read_added_tokens

Shapes = Mapping[str, Sequence[int]]  # Of the tensors of a model without LoRA, by their loaded names.


def value_head_shapes(source: Source) -> dict[str, list[int]]:
    """A reward model's adapter may hold its value head."""
    return {"v_head.summary.weight": [1, source.config.get_text_config().hidden_size], "v_head.summary.bias": [1]}


def lora_to_merge(folder: Path, source: Source) -> Lora:
    shapes = {name: source.stored(source.stored_as(name)).shape for name in (*source.tensors, "lm_head.weight")}
    shapes |= value_head_shapes(source)
    lora = _read(folder, source, shapes, to_train=False)
    tied = _tied_names(source, shapes)
    given = [name for name in tied if name in lora.values]
    is_shared = lora.config.ensure_weight_tying or not any(trains_whole(lora.config, name) for name in tied)
    # Where the embedding and the head stay one tensor in peft, a value for either is the value of both.
    shared = dict.fromkeys(tied, lora.values[given[0]]) if given and is_shared else {}
    return replace(lora, values=shared | lora.values)


def lora_to_train(folder: Path, source: Source, shapes: Shapes, dropout: float) -> Lora:
    lora = _read(folder, source, shapes, to_train=True)
    export = "Merge it with mmsp export, and give the result as model_name_or_path."
    if lora.config.ensure_weight_tying and any(trains_whole(lora.config, name) for name in _tied_names(source, shapes)):
        raise ModelError(f"{folder / CONFIG_FILE} has ensure_weight_tying true, which mmsp cannot train. {export}")
    for name, value in lora.values.items():
        is_trained = ".lora_" in name or name.startswith("v_head.") or trains_whole(lora.config, name)
        if not is_trained and not _is_in(source, name, value):
            raise ModelError(f"{folder} replaces {name}, and its modules_to_save does not name that module. {export}")
    return replace(lora, config=replace(lora.config, lora_dropout=dropout))


def _read(folder: Path, source: Source, shapes: Shapes, to_train: bool) -> Lora:
    if not all((folder / name).is_file() for name in (WEIGHTS_FILE, CONFIG_FILE)):
        raise ModelError(f"{folder} holds no {WEIGHTS_FILE} with its {CONFIG_FILE}.")
    config = read_lora_config(folder, to_train)
    try:
        stored = {name.removeprefix(PREFIX): value for name, value in load_file(folder / WEIGHTS_FILE).items()}
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot read the weights {folder / WEIGHTS_FILE}: {error}") from None
    if any(re.search(r"\.experts\.\d+\.", name) for name in stored):
        raise ModelError(f"{folder} has LoRA for each expert apart, as made under transformers 4. {MERGE_IT}")
    parameters = _target_parameters(config, shapes, folder)
    values = {source.loaded_name(name): value for name, value in stored.items()}
    values = expert_lora.from_peft(values, {name: shapes[name][0] for name in parameters})
    ends = [name.removesuffix(".lora_A.weight") for name in stored if name.endswith(".lora_A.weight")]
    layers = {source.loaded_name(name): name for name in ends}
    # Under transformers 4 a router was a linear layer, with the same tensors.
    parameters += sorted(set(expert_lora.adaptable(f"{layer}.weight" for layer in layers)) - set(parameters))
    for module in (name.rpartition(".")[0] for name in parameters):
        layers = {layer: old for layer, old in layers.items() if layer.removesuffix(".base_layer") != module}
    if not (layers or parameters) or "lm_head" in layers or any("lora_embedding" in name for name in values):
        raise ModelError(
            f"{folder} is not plain LoRA on the linear layers below the head, which is what mmsp trains and merges. "
            "Check its target_modules, or merge it with peft's merge_and_unload."
        )
    config = for_layers(config, layers, parameters, folder)
    needed = _lora_shapes(config, shapes)
    places = {**shapes, **needed}
    values |= _with_later_tokens(values, folder, source)
    for name, value in list(values.items()):
        if name not in places and _is_repeated(name, values, source):
            del values[name]
        elif name not in places:
            raise ModelError(f"{folder} has {name}, which {source.name} lacks. Check model_name_or_path.")
        elif list(value.shape) != list(places[name]):
            raise ModelError(
                f"{name} is {list(value.shape)} in {folder}, and {list(places[name])} by its {CONFIG_FILE} and "
                f"{source.name}. Check that model_name_or_path is the model that the adapter was trained on."
            )
    if missing := sorted(needed.keys() - values.keys()):
        raise ModelError(f"{folder / WEIGHTS_FILE} lacks the tensor {missing[0]}. Copy or download it again.")
    return Lora(config, values)


def _with_later_tokens(values: Mapping[str, torch.Tensor], folder: Path, source: Source) -> dict[str, torch.Tensor]:
    """Returns the adapter's embedding and head with the source's rows for tokens that were added after it trained."""
    tables = [name for name in values if name.endswith(("embed_tokens.weight", "lm_head.weight"))]
    tokens = read_added_tokens(folder) if tables else []
    known = 1 + (tokens[-1].id or 0) if tokens else 0
    if not known or known >= len(source.tokenizer):
        return {}
    extended = {}
    for name in tables:
        table = source.read(source.stored_as(name)).to(values[name].dtype, copy=True)
        if table.size(1) == values[name].size(1) and len(values[name]) >= known:  # Otherwise the shapes are refused.
            table[:known] = values[name][:known]
            extended[name] = table
    return extended


def _target_parameters(config: Any, shapes: Shapes, folder: Path) -> list[str]:
    """By their full names."""
    ends, known = [f".{end}" for end in config.target_parameters or ()], expert_lora.adaptable(shapes)
    matched = [name for name in shapes if f".{name}".endswith(tuple(ends)) and not name.startswith("mtp.")]
    if ends and (not matched or set(matched) - set(known)):
        raise ModelError(
            f"{folder / CONFIG_FILE} has target_parameters {json.dumps(sorted(config.target_parameters)[:3])}, and "
            f"mmsp supports only those of a model's experts and routers. {MERGE_IT}"
        )
    return matched


def _lora_shapes(config: Any, shapes: Shapes) -> dict[str, list[int]]:
    needed: dict[str, list[int]] = {}
    for layer in config.target_modules:
        if len(shape := shapes.get(f"{layer}.weight", ())) == 2:
            rank, _ = rank_and_scale(config, layer)
            needed |= {f"{layer}.lora_A.weight": [rank, shape[1]], f"{layer}.lora_B.weight": [shape[0], rank]}
            needed |= {f"{layer}.lora_B.bias": [shape[0]]} if config.lora_bias else {}
            needed |= {f"{layer}.{MAGNITUDE}": [shape[0]]} if config.use_dora else {}
    for name in config.target_parameters or ():
        needed |= expert_lora.factor_shapes(config, name, shapes[name])
    return needed


def _is_repeated(name: str, values: Mapping[str, torch.Tensor], source: Source) -> bool:
    """peft saves a resized embedding under the names of its wrapper too: the trained copy, and the idle original."""
    if ".modules_to_save." in name:
        first = values.get(name.replace(".modules_to_save.", "."))
        return first is not None and torch.equal(first, values[name])
    return ".original_module." in name and base_name(name) in values and _is_in(source, base_name(name), values[name])


def _is_in(source: Source, name: str, value: torch.Tensor) -> bool:
    return torch.equal(source.read(source.stored_as(name)).to(value.dtype), value)


def _tied_names(source: Source, shapes: Shapes) -> list[str]:
    ends = ("embed_tokens.weight", "lm_head.weight")
    return [name for name in shapes if name.endswith(ends)] if source.config.tie_word_embeddings else []
