"""Reads peft's `adapter_config.json`. Each field is honoured, has no bearing on the result, or is refused."""

import json
import math
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from mmsp_models.errors import ModelError
from mmsp_models.weights.source import read_settings

CONFIG_FILE = "adapter_config.json"
_HONOURED = (
    "peft_type r lora_alpha use_rslora rank_pattern alpha_pattern lora_bias modules_to_save ensure_weight_tying "
    "target_modules exclude_modules layers_to_transform layers_pattern target_parameters use_dora "
    "trainable_token_indices"
)
# These are labels, and options of something that another field turns on. peft itself ignores `fan_in_fan_out` on linear
# layers.
_WITHOUT_BEARING = (
    "base_model_name_or_path revision peft_version auto_mapping inference_mode runtime_config lora_dropout "
    "fan_in_fan_out megatron_core qalora_group_size loftq_config eva_config corda_config astra_config lora_ga_config"
)
# These only choose the first values of A and B. PiSSA, OLoRA, CorDA, Astra, LoftQ and LoRA-GA also change the base.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")
MERGE_IT = "Merge it into its base with peft's merge_and_unload, and give the result as model_name_or_path."


def read_lora_config(folder: Path) -> Any:
    """Returns peft's `LoraConfig`, with only the fields that bear on what the adapter computes."""
    from peft import LoraConfig

    path = folder / CONFIG_FILE
    stated = read_settings(path)
    if not stated:
        raise ModelError(f"{path} is missing or empty. Copy or download the adapter again.")
    if stated.get("peft_type") != "LORA":
        raise ModelError(f"{path} has peft_type {stated.get('peft_type')}, and mmsp reads only LORA. {MERGE_IT}")
    _refuse_unsupported(stated, LoraConfig().to_dict(), path)
    known = {field.name for field in fields(LoraConfig)} & {*_HONOURED.split(), "task_type"}
    try:
        return LoraConfig(**{key: value for key, value in stated.items() if key in known and value is not None})
    except (TypeError, ValueError) as error:
        raise ModelError(f"peft refuses {path}: {error}") from None


def _refuse_unsupported(stated: dict[str, Any], defaults: dict[str, Any], path: Path) -> None:
    """Raises a `ModelError` if a field turns on something that mmsp does not compute."""
    unrestricted = {*_HONOURED.split(), *_WITHOUT_BEARING.split()}
    allowed_values: dict[str, tuple[Any, ...]] = {key: (default,) for key, default in defaults.items()}
    allowed_values["task_type"] = None, "CAUSAL_LM"
    allowed_values["init_lora_weights"] = _PLAIN_STARTS
    allowed_values["bias"] = "none", "all", "lora_only"  # Trained biases are among the tensors.
    # The default of a field of a later peft is not known here, but it is off.
    off: tuple[Any, ...] = None, False, [], {}
    for key, value in stated.items():
        if key not in unrestricted and value not in allowed_values.get(key, off):
            raise ModelError(f"{path} has {key} {json.dumps(value)}, which mmsp does not support. {MERGE_IT}")


def for_layers(config: Any, layers: dict[str, str], parameters: list[str], folder: Path) -> Any:
    """Returns the config with its patterns resolved to the layers of its weights file, and the experts' `parameters`.

    `layers` gives, by a layer's name in the loaded model, its name in that file. The two differ for an adapter from
    before `transformers` renamed the parts of the VL models, whose patterns are for the old names.
    """
    _require_targeted(config, layers, folder)
    stored_names = layers | {name: name for name in parameters}
    return replace(
        config,
        target_modules=list(layers),
        target_parameters=parameters or None,
        exclude_modules=None,
        layers_to_transform=None,
        layers_pattern=None,
        rank_pattern=_resolve_pattern(config.rank_pattern, stored_names),
        alpha_pattern=_resolve_pattern(config.alpha_pattern, stored_names),
    )


def _require_targeted(config: Any, layers: dict[str, str], folder: Path) -> None:
    """Raises a `ModelError` if the weights file has a layer that the config selects under neither of its names."""
    from peft.tuners.tuners_utils import check_target_module_exists

    if config.target_modules in (None, "all-linear"):
        return
    for loaded_name, stored_name in layers.items():
        is_tied_head = config.ensure_weight_tying and loaded_name == "lm_head"
        if is_tied_head or any(check_target_module_exists(config, name) for name in (loaded_name, stored_name)):
            continue
        raise ModelError(
            f"{folder} has weights for {stored_name}, which target_modules, exclude_modules and "
            f"layers_to_transform in its {CONFIG_FILE} leave out. The two files do not belong together."
        )


def _resolve_pattern(pattern: dict[str, Any], stored_names: dict[str, str]) -> dict[str, Any]:
    """Returns the pattern's value for each layer that it matches, by the loaded name or else by the stored one."""
    from peft.utils.other import get_pattern_key

    values = {}
    for loaded_name, stored_name in stored_names.items():
        for name in (loaded_name, stored_name):
            key = get_pattern_key(pattern, name)
            if key in pattern:
                values[loaded_name] = pattern[key]
                break
    return values


def rank_and_scale(config: Any, layer: str) -> tuple[int, float]:
    """Returns a layer's LoRA rank, and the factor by which its B times A is multiplied."""
    from peft.utils.other import get_pattern_key

    rank = config.rank_pattern.get(get_pattern_key(config.rank_pattern, layer), config.r)
    alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, layer), config.lora_alpha)
    return rank, alpha / (math.sqrt(rank) if config.use_rslora else rank)


def trains_whole(config: Any, name: str) -> bool:
    """Returns whether `modules_to_save` gives the adapter its own copy of a tensor."""
    return any(f".{module}." in f".{name}" for module in config.modules_to_save or ())
