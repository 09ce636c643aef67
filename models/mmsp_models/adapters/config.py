"""peft's `adapter_config.json`. Each field is honoured, has no bearing on the adapter's function, or is refused."""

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
# Labels, and options of something that another field turns on. peft itself ignores `fan_in_fan_out` on linear layers.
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
    defaults, free = LoraConfig().to_dict(), f"{_HONOURED} {_WITHOUT_BEARING}".split()
    allowed = {
        "task_type": (None, "CAUSAL_LM"),
        "init_lora_weights": _PLAIN_STARTS,
        "bias": ("none", "all", "lora_only"),  # Trained biases are among the tensors.
    }
    for key, value in stated.items():
        # The default of a field of a later peft is not known here, but it is off.
        plain = allowed.get(key, (defaults[key],) if key in defaults else (None, False, [], {}))
        if key not in free and value not in plain:
            raise ModelError(f"{path} has {key} {json.dumps(value)}, which mmsp does not support. {MERGE_IT}")
    known = {field.name for field in fields(LoraConfig)} & {*_HONOURED.split(), "task_type"}
    try:
        return LoraConfig(**{key: value for key, value in stated.items() if key in known and value is not None})
    except (TypeError, ValueError) as error:
        raise ModelError(f"peft refuses {path}: {error}") from None


def for_layers(config: Any, layers: dict[str, str], parameters: list[str], folder: Path) -> Any:
    """The config with its patterns resolved to the layers of its weights file, and to the `parameters` of experts.

    `layers` gives, by a layer's name in the loaded model, its name in that file. The two differ for an adapter from
    before `transformers` renamed the parts of the VL models, whose patterns are for the old names.
    """
    from peft.tuners.tuners_utils import check_target_module_exists
    from peft.utils.other import get_pattern_key

    if config.target_modules not in (None, "all-linear"):
        for names in layers.items():
            is_tied_head = config.ensure_weight_tying and names[0] == "lm_head"
            if not is_tied_head and not any(check_target_module_exists(config, name) for name in names):
                raise ModelError(
                    f"{folder} has weights for {names[1]}, which target_modules, exclude_modules and "
                    f"layers_to_transform in its {CONFIG_FILE} leave out. The two files do not belong together."
                )

    def resolved(pattern: dict[str, Any]) -> dict[str, Any]:
        old_names = layers | {name: name for name in parameters}
        keys = {layer: [get_pattern_key(pattern, name) for name in (layer, old)] for layer, old in old_names.items()}
        return {layer: pattern[key] for layer in keys for key in reversed(keys[layer]) if key in pattern}

    selectors = dict.fromkeys(["exclude_modules", "layers_to_transform", "layers_pattern"])
    patterns = {"rank_pattern": resolved(config.rank_pattern), "alpha_pattern": resolved(config.alpha_pattern)}
    return replace(config, target_modules=list(layers), target_parameters=parameters or None, **selectors, **patterns)


def rank_and_scale(config: Any, layer: str) -> tuple[int, float]:
    """The scale is the factor of the layer's B times A."""
    from peft.utils.other import get_pattern_key

    rank = config.rank_pattern.get(get_pattern_key(config.rank_pattern, layer), config.r)
    alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, layer), config.lora_alpha)
    return rank, alpha / (math.sqrt(rank) if config.use_rslora else rank)


def trains_whole(config: Any, name: str) -> bool:
    """Whether `modules_to_save` gives the adapter its own copy of a tensor."""
    return any(f".{module}." in f".{name}" for module in config.modules_to_save or ())
