"""Lays an adapter's tensors, or a run's trained ones, over a model's. Each is merged when it is read."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from mmsp_models.adapters.config import CONFIG_FILE, rank_and_scale
from mmsp_models.adapters.dora import MAGNITUDE, row_lengths
from mmsp_models.adapters.expert_lora import factor_names
from mmsp_models.adapters.folding import HEAD, is_in_vocabulary
from mmsp_models.adapters.reading import value_head_shapes
from mmsp_models.errors import ModelError
from mmsp_models.weights.source import Source
from mmsp_models.weights.stored import AnyStored, Changed, Stored

# The keys are names in a loaded model, with LoRA's as in an adapter's file.
Readers = Mapping[str, Callable[[], Tensor]]


def unties(base: Source, adapted: Iterable[str]) -> bool:
    """Returns whether the `adapted` tensors part a tied embedding and head. peft trains its own copy of either."""
    return base.config.tie_word_embeddings and any(is_in_vocabulary(name) for name in adapted)


def _check_places(trained: Readers, base: Source, folder: Path) -> None:
    """Raises a `ModelError` unless the base has a tensor for each trained one to merge into."""
    places = {*base.tensors, HEAD, *value_head_shapes(base)}
    for name in trained:
        place = re.sub(r"\.lora_[AB]\.", ".", name).replace(MAGNITUDE, "weight")
        if place in places:
            continue
        if name.endswith(".lora_B.bias"):
            raise ModelError(
                f"{folder / CONFIG_FILE} has lora_bias true, and {base.name} has no {place} to merge that into. "
                "Load the adapter with peft, without merging it."
            )
        raise ModelError(f"{folder} has {name}, which {base.name} lacks. Check model_name_or_path.")


def _merged(base: Source, trained: Readers, lora: Any, name: str, trained_name: str, rows: slice | None) -> Tensor:
    """Returns some rows of a merged tensor, or all. `trained` may have the whole tensor under `trained_name`."""
    index = ... if rows is None else rows
    original = base.read(base.stored_as(name), rows)
    value = trained[trained_name]()[index] if trained_name in trained else original
    if value.shape != original.shape:
        raise ModelError(f"{name} has another shape in {base.name}, so that is not the model that was trained.")
    if not lora:
        return value  # Weights that were trained in full keep their precision, which may be higher than the base's.

    a_name, b_name = factor_names(name)
    if b_name in trained:
        layer, _, kind = name.rpartition(".")
        is_target_parameter = name in (lora.target_parameters or ())
        _, scale = rank_and_scale(lora, name if is_target_parameter else layer)
        change = scale * trained[b_name]()[index].float()
        if kind != "bias":
            change = change @ trained[a_name]()[index].float()
        value = value.float() + change
        if lora.use_dora:
            magnitude = trained[f"{layer}.{MAGNITUDE}"]().float()
            value *= (magnitude / row_lengths(value))[:, None]
    return value.to(original.dtype)


def overlay(base: Source, trained: Readers, lora: Any, folder: Path) -> dict[str, AnyStored]:
    """Returns the base's tensors with the `trained` ones from `folder` on top.

    `lora` is peft's config if those are an adapter's, and otherwise None.
    """
    _check_places(trained, base, folder)
    tensors = dict(base.tensors)
    is_untied = bool(lora and unties(base, trained))
    if is_untied and HEAD not in tensors:
        tensors[HEAD] = Stored(folder, HEAD, base.stored(base.stored_as(HEAD)).shape)
    stays_tied = base.config.tie_word_embeddings and not is_untied
    for name, stored in tensors.items():
        trained_name = base.embedding if name == HEAD and stays_tied else name
        _, b_name = factor_names(name)
        if name == HEAD or trained_name in trained or b_name in trained:
            tensors[name] = Changed(stored, stored.shape, partial(_merged, base, trained, lora, name, trained_name))
    return tensors
