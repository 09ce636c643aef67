"""Reads an adapter's folder so that it computes what it does in peft. No tensor of it is left out."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mmsp_models.adapters import expert_lora, older_experts
from mmsp_models.adapters.config import (
    CONFIG_FILE,
    MERGE_IT,
    for_layers,
    rank_and_scale,
    read_lora_config,
    trains_whole,
)
from mmsp_models.adapters.dora import MAGNITUDE
from mmsp_models.adapters.files import PREFIX, read_tensors, weights_file
from mmsp_models.adapters.folding import HEAD, adapted_layer, fold, is_table, needs_folding
from mmsp_models.adapters.lora import Lora
from mmsp_models.adapters.merging_only import why_only_merges
from mmsp_models.adapters.trainer_args import adapter_tokens
from mmsp_models.errors import ModelError
from mmsp_models.weights.source import Source

Shapes = Mapping[str, Sequence[int]]  # The shape of each tensor of a model without LoRA, by its loaded name.


def value_head_shapes(source: Source) -> dict[str, list[int]]:
    """Returns the shapes of a value head's tensors, which a reward model's adapter may hold."""
    return {"v_head.summary.weight": [1, source.config.get_text_config().hidden_size], "v_head.summary.bias": [1]}


def lora_to_merge(folder: Path, source: Source) -> Lora:
    """Reads the adapter in `folder`, to be merged into `source`."""
    shapes = {name: source.stored(source.stored_as(name)).shape for name in (*source.tensors, HEAD)}
    return _read(folder, source, shapes | value_head_shapes(source))


def lora_to_train(folder: Path, source: Source, shapes: Shapes, dropout: float) -> Lora:
    """Reads the adapter in `folder`, to go on training it. It refuses one that can only be merged."""
    lora = _read(folder, source, shapes)
    reason = why_only_merges(folder, source)
    if reason:
        advice = "Set create_new_adapter to train on top of it."
        raise ModelError(f"{folder} {reason}, so mmsp can merge it but not continue it. {advice}")
    values = dict(lora.values)
    frozen = tuple(name for name in values if is_table(name) and not trains_whole(lora.config, name))
    if source.config.tie_word_embeddings and frozen == (HEAD,):
        # The head's weight is the one that peft's wrapper keeps beside the embedding's trained copy.
        values[source.embedding.removesuffix("weight") + "original_module.weight"] = values[HEAD]
    return Lora(replace(lora.config, lora_dropout=dropout), values, frozen)


def _read(folder: Path, source: Source, shapes: Shapes) -> Lora:
    stored = {name.removeprefix(PREFIX): value for name, value in read_tensors(weights_file(folder)).items()}
    config = _resolved(read_lora_config(folder), stored, source, shapes, folder)
    values = {source.loaded_name(name): value for name, value in stored.items()}

    parameters = config.target_parameters or []
    values = expert_lora.from_peft(values, {name: shapes[name][0] for name in parameters})
    values = older_experts.with_axes_in_order(values, parameters, shapes, folder)
    folded = {adapted_layer(name) for name, value in values.items() if needs_folding(name, list(value.shape))}
    values = fold(values, [layer for layer in config.target_modules if layer in folded], config, source, folder)
    config = replace(config, target_modules=[layer for layer in config.target_modules if layer not in folded])
    values, config = older_experts.stack_factors(values, config, shapes, folder)
    values |= _with_later_tokens(values, folder, source)

    _check_tensors(values, config, shapes, source, folder)
    return Lora(config, values)


def _resolved(config: Any, names: Iterable[str], source: Source, shapes: Shapes, folder: Path) -> Any:
    """Returns the config with the full names of the layers and the parameters that have LoRA among `names`."""
    parameters = _target_parameters(config, shapes, folder)
    layers = {source.loaded_name(layer): layer for layer in map(adapted_layer, names) if layer}
    # Under transformers 4 a router was a linear layer, with the same tensors.
    routers = expert_lora.adaptable(f"{layer}.weight" for layer in layers)
    parameters += sorted(set(routers) - set(parameters))
    modules = {name.rpartition(".")[0] for name in parameters}
    layers = {layer: old for layer, old in layers.items() if layer.removesuffix(".base_layer") not in modules}
    if not (layers or parameters):
        raise ModelError(f"{weights_file(folder)} holds no LoRA matrices. Save the adapter again.")
    return for_layers(config, layers, parameters, folder)


def _check_tensors(
    values: Mapping[str, torch.Tensor], config: Any, shapes: Shapes, source: Source, folder: Path
) -> None:
    """Raises a `ModelError` unless each tensor fits the model, and none that the config needs is missing."""
    needed = _lora_shapes(config, shapes)
    places = {**shapes, **needed}
    for name, value in values.items():
        if not value.numel():
            raise ModelError(
                f"{name} is empty in {folder}, as when an adapter is saved under ZeRO-3 or FSDP without gathering its "
                "shards. Save it again."
            )
        if name not in places:
            raise ModelError(f"{folder} has {name}, which {source.name} lacks. Check model_name_or_path.")
        if list(value.shape) != list(places[name]):
            raise ModelError(
                f"{name} is {list(value.shape)} in {folder}, and {list(places[name])} by its {CONFIG_FILE} and "
                f"{source.name}. Check that model_name_or_path is the model that the adapter was trained on."
            )
    missing = sorted(needed.keys() - values.keys())
    if missing:
        raise ModelError(f"{weights_file(folder)} lacks the tensor {missing[0]}. Copy or download it again.")


def _with_later_tokens(values: Mapping[str, torch.Tensor], folder: Path, source: Source) -> dict[str, torch.Tensor]:
    """Returns the adapter's embedding and head with the source's rows for tokens that were added after it trained."""
    tables = [name for name in values if is_table(name)]
    tokens = adapter_tokens(folder) if tables else []
    vocabulary = source.tokenizer.get_vocab() if tokens else {}
    ids = [vocabulary.get(token.content, -1) if token.id is None else token.id for token in tokens]
    trained_rows = 1 + max(ids, default=-1)
    if not trained_rows or trained_rows >= len(source.tokenizer):
        return {}
    extended = {}
    for name in tables:
        table = source.read(source.stored_as(name)).to(values[name].dtype, copy=True)
        if (
            table.size(1) == values[name].size(1) and len(values[name]) >= trained_rows
        ):  # Otherwise the shapes are refused.
            table[:trained_rows] = values[name][:trained_rows]
            extended[name] = table
    return extended


def _target_parameters(config: Any, shapes: Shapes, folder: Path) -> list[str]:
    """Returns the full names of the parameters that the config's `target_parameters` select."""
    if not config.target_parameters:
        return []
    loaded_names = [name for name in shapes if not name.startswith("mtp.")]
    matched = expert_lora.matching(loaded_names, config.target_parameters)
    if not matched or matched != expert_lora.adaptable(matched):
        raise ModelError(
            f"{folder / CONFIG_FILE} has target_parameters {json.dumps(sorted(config.target_parameters)[:3])}, and "
            f"mmsp supports only those of a model's experts and routers. {MERGE_IT}"
        )
    return matched


def _lora_shapes(config: Any, shapes: Shapes) -> dict[str, list[int]]:
    """Returns the shape of each LoRA tensor that the config calls for."""
    needed: dict[str, list[int]] = {}
    for layer in config.target_modules:
        shape = shapes.get(f"{layer}.weight", ())
        if len(shape) != 2:
            continue
        outputs, inputs = shape
        rank, _ = rank_and_scale(config, layer)
        needed[f"{layer}.lora_A.weight"] = [rank, inputs]
        needed[f"{layer}.lora_B.weight"] = [outputs, rank]
        if config.lora_bias:
            needed[f"{layer}.lora_B.bias"] = [outputs]
        if config.use_dora:
            needed[f"{layer}.{MAGNITUDE}"] = [outputs]
    for name in config.target_parameters or ():
        needed |= expert_lora.factor_shapes(config, name, shapes[name])
    return needed
