"""A model's tensors with an adapter's, or a run's trained ones, laid over them. Each is merged when it is read."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from mmsp_models.adapters.config import CONFIG_FILE, rank_and_scale
from mmsp_models.adapters.dora import MAGNITUDE, row_lengths
from mmsp_models.adapters.folding import HEAD, is_in_vocabulary
from mmsp_models.adapters.reading import value_head_shapes
from mmsp_models.errors import ModelError
from mmsp_models.weights.source import Source
from mmsp_models.weights.stored import AnyStored, Changed, Stored

Readers = Mapping[str, Callable[[], Tensor]]  # By the names of a loaded model, with LoRA's as in an adapter's file.


def unties(base: Source, adapted: Iterable[str]) -> bool:
    """peft trains its own copy of an embedding or head, which parts them."""
    return base.config.tie_word_embeddings and any(is_in_vocabulary(name) for name in adapted)


def _check_places(trained: Readers, base: Source, folder: Path) -> None:
    places = {*base.tensors, HEAD, *value_head_shapes(base)}
    for name in trained:
        if (place := re.sub(r"\.lora_[AB]\.", ".", name).replace(MAGNITUDE, "weight")) in places:
            continue
        if name.endswith(".lora_B.bias"):
            raise ModelError(
                f"{folder / CONFIG_FILE} has lora_bias true, and {base.name} has no {place} to merge that into. "
                "Load the adapter with peft, without merging it."
            )
        raise ModelError(f"{folder} has {name}, which {base.name} lacks. Check model_name_or_path.")


def _merged(base: Source, trained: Readers, lora: Any, name: str, key: str, rows: slice | None) -> Tensor:
    """`key` is the name under which `trained` may have the whole tensor."""
    original, (layer, _, kind), at = base.read(base.stored_as(name), rows), name.rpartition("."), rows or ...
    value = trained[key]()[at] if key in trained else original
    if value.shape != original.shape:
        raise ModelError(f"{name} has another shape in {base.name}, so that is not the model that was trained.")
    if lora and f"{layer}.lora_B.{kind}" in trained:
        target = name if name in (lora.target_parameters or ()) else layer
        change = rank_and_scale(lora, target)[1] * trained[f"{layer}.lora_B.{kind}"]()[at].float()
        value = value.float() + (change if kind == "bias" else change @ trained[f"{layer}.lora_A.{kind}"]()[at].float())
        if lora.use_dora:
            value *= (trained[f"{layer}.{MAGNITUDE}"]().float() / row_lengths(value))[:, None]
    # Weights that were trained in full keep their precision, which may be higher than the base's.
    return value.to(original.dtype) if lora else value


def overlay(base: Source, trained: Readers, lora: Any, folder: Path) -> dict[str, AnyStored]:
    """`lora` is peft's config, if `trained` is an adapter. They come from `folder`."""
    _check_places(trained, base, folder)
    tensors, untied = dict(base.tensors), bool(lora and unties(base, trained))
    if untied and HEAD not in tensors:
        tensors[HEAD] = Stored(folder, HEAD, base.stored(base.stored_as(HEAD)).shape)
    for name, stored in tensors.items():
        key = base.embedding if name == HEAD and base.config.tie_word_embeddings and not untied else name
        if key in trained or name == HEAD or ".lora_B.".join(name.rsplit(".", 1)) in trained:
            tensors[name] = Changed(stored, stored.shape, partial(_merged, base, trained, lora, name, key))
    return tensors
