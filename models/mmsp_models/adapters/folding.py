"""Turns what an adapter holds for the embedding, the head and other layers outside mmsp's LoRA into whole tensors.

peft wraps such a module. It saves what it trained, and at times also the *original* weight inside the wrapper, which
is the base's after any resizing. An embedding and a head that are tied share their original.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmsp_models.adapters.config import CONFIG_FILE, rank_and_scale, trains_whole
from mmsp_models.adapters.dora import MAGNITUDE, row_lengths
from mmsp_models.errors import ModelError
from mmsp_models.weights.source import Source

HEAD = "lm_head.weight"
TRAINED_ROWS = ".token_adapter.trainable_tokens_delta"  # Despite the name, these rows replace the original's.
_IN_VOCABULARY = re.compile(r"(^|\.)(embed_tokens|lm_head)\.")
_ORIGINAL = re.compile(r"\.(?:original_module|token_adapter\.base_layer|base_layer)(\.weight|\.bias)$")
_LINEAR_FACTORS = ".lora_A.weight", ".lora_B.weight"
_EMBEDDING_FACTORS = ".lora_embedding_A", ".lora_embedding_B"

Tensors = dict[str, Tensor]  # The keys are names in a loaded model, with LoRA's as in an adapter's file.


def is_in_vocabulary(name: str) -> bool:
    """Returns whether an adapter's tensor belongs to the embedding or to the head."""
    return bool(_IN_VOCABULARY.search(name))


def plain_name(name: str) -> str:
    """Returns the name that an original, or a trained copy, has without peft's wrapper."""
    return _ORIGINAL.sub(r"\1", name).replace(".modules_to_save.", ".")


def is_table(name: str) -> bool:
    """Returns whether an adapter's tensor is a whole embedding or head."""
    return plain_name(name).endswith(("embed_tokens.weight", HEAD))


def adapted_layer(name: str) -> str | None:
    """Returns the layer whose matrix A has this name, if it is one."""
    for a_ending, _ in (_LINEAR_FACTORS, _EMBEDDING_FACTORS):
        if name.endswith(a_ending):
            return name.removesuffix(a_ending)
    return None


def needs_folding(name: str, shape: list[int]) -> bool:
    """Returns whether a tensor is the A of an embedding, the head or a convolution, where mmsp runs no LoRA."""
    if not adapted_layer(name):
        return False
    return is_in_vocabulary(name) or "lora_embedding" in name or len(shape) > 2


def fold(stored: Tensors, layers: list[str], config: Any, source: Source, folder: Path) -> Tensors:
    """Returns the tensors without peft's wrappers, with trained rows and the LoRA of `layers` merged in."""
    values = _unwrapped(stored, config, source)
    for layer in layers:
        values[f"{layer}.weight"] = _with_lora(layer, values, config, source, folder)
    return _with_trained_rows(values, config, source, folder)


def _unwrapped(stored: Tensors, config: Any, source: Source) -> Tensors:
    """Returns the tensors under their plain names. A trained copy takes the place of its original."""
    values = {name: value for name, value in stored.items() if plain_name(name) == name}
    originals = {name: value for name, value in values.items() if not trains_whole(config, name)}
    for name, value in stored.items():
        if ".modules_to_save." in name:
            values.setdefault(plain_name(name), value)
        elif _ORIGINAL.search(name):
            originals[plain_name(name)] = value
    if source.config.tie_word_embeddings:
        tables = [source.embedding, HEAD]
        shared = [originals[name] for name in tables if name in originals]
        if config.ensure_weight_tying:  # A trained copy is then shared too.
            shared = [values[name] for name in tables if name in values] or shared
        if shared:
            originals |= dict.fromkeys(tables, shared[0])
    return originals | values


def _weight(name: str, values: Tensors, source: Source) -> Tensor:
    """Returns the adapter's own copy of a weight, or else the source's."""
    return values[name] if name in values else source.read(source.stored_as(name))


def _with_lora(layer: str, values: Tensors, config: Any, source: Source, folder: Path) -> Tensor:
    """Returns the layer's merged weight, and takes its LoRA out of `values`."""
    weight = _weight(f"{layer}.weight", values, source)
    is_embedding = f"{layer}.lora_embedding_A" in values
    endings = _EMBEDDING_FACTORS if is_embedding else _LINEAR_FACTORS
    names = [layer + ending for ending in endings]
    if config.use_dora:
        names.append(f"{layer}.{MAGNITUDE}")
    missing = [name for name in names if name not in values]
    if missing:
        raise ModelError(f"{folder} lacks the tensor {missing[0]}. Copy or download it again.")
    a, b, *magnitude = (values.pop(name).float() for name in names)
    matrix = weight.T if is_embedding else weight.flatten(1)  # It is [out, in].
    change = b.flatten(1) @ a.flatten(1)
    if change.shape != matrix.shape:
        raise ModelError(
            f"The LoRA of {layer} in {folder} is for a matrix of {list(change.shape)}, and that of {source.name} is "
            f"{list(matrix.shape)}. If the vocabulary was resized, save the adapter with save_embedding_layers=True."
        )
    _, scale = rank_and_scale(config, layer)
    merged = change.mul_(scale).add_(matrix)
    if magnitude:
        merged *= (magnitude[0].flatten() / row_lengths(merged))[:, None]
    merged = merged.T if is_embedding else merged.view_as(weight)
    return merged.to(weight.dtype).contiguous()


def _with_trained_rows(values: Tensors, config: Any, source: Source, folder: Path) -> Tensors:
    """Writes the rows of `trainable_token_indices` into their tables."""
    rows = {name.removesuffix(TRAINED_ROWS): value for name, value in values.items() if name.endswith(TRAINED_ROWS)}
    ids = {layer: _trained_ids(config.trainable_token_indices, layer) for layer in rows}
    embedding = source.embedding.removesuffix(".weight")
    head = HEAD.removesuffix(".weight")
    can_follow = source.config.tie_word_embeddings and embedding in rows
    # A tied head follows the embedding, unless it has rows of its own.
    if can_follow and (head not in rows or torch.equal(rows[head], rows[embedding])):
        rows[head] = rows[embedding]
        ids[head] = ids[embedding]
    folded = {name: value for name, value in values.items() if not name.endswith(TRAINED_ROWS)}
    for layer, trained in rows.items():
        table = _weight(f"{layer}.weight", values, source).clone()
        if list(trained.shape) != [len(ids[layer]), table.size(1)] or max(ids[layer]) >= len(table):
            raise ModelError(
                f"trainable_token_indices in {folder / CONFIG_FILE} does not suit the {len(trained)} trained rows of "
                f"{layer}, which is {list(table.shape)} in {source.name}."
            )
        table[ids[layer]] = trained.to(table.dtype)
        folded[f"{layer}.weight"] = table
    return folded


def _trained_ids(stated: list[int] | Mapping[str, list[int]] | None, layer: str) -> list[int]:
    """Returns a layer's ids from `trainable_token_indices`, which is one list or a list for each layer."""
    if isinstance(stated, Mapping):
        return next((ids for end, ids in stated.items() if layer.endswith(end)), [])
    return stated or []
