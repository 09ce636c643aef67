"""What each key changes, which decides whether a run may resume with another value of it."""

from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

from mmsp.config.keys import (
    BestKeys,
    CommandKeys,
    ComputeKeys,
    GenerationKeys,
    LogKeys,
    MediaKeys,
    OptimizerKeys,
    OutputKeys,
    ParallelKeys,
    ScoreKeys,
)
from mmsp.config.settings import Config


class Effect(Enum):
    """Each value says what resuming does."""

    DATA = "Refused"  # The data, the objective or the starting weights.
    OPTIMISATION = "Announced"
    NONE = "Free"  # Speed, memory and reporting.


# These say where things lie, so it is the things that are compared.
DATA_LOCATIONS = ["dataset", "dataset_dir", "media_dir", "tokenized_path"]
MODEL_LOCATIONS = ["model_name_or_path", "model_revision", "adapter_name_or_path", "ref_model", "ref_model_adapters"]
LOCATIONS = [*MODEL_LOCATIONS, *DATA_LOCATIONS]
# These count only through the global batch size, which a resumed run keeps.
BATCH_FACTORS = ["global_batch_size", "per_device_train_batch_size", "gradient_accumulation_steps"]
_DATA = """
rope_scaling stage finetuning_type lora_rank lora_alpha lora_target use_rslora additional_target freeze_vision_tower
freeze_multi_modal_projector train_mm_proj_only freeze_language_model val_size template default_system enable_thinking
cutoff_len max_samples train_on_prompt mask_history packing neat_packing group_by_media mix_strategy interleave_probs
disable_shuffling dataloader_drop_last image_max_pixels image_min_pixels video_max_pixels video_min_pixels video_fps
video_maxlen seed pref_loss sliding_window max_window_layers val_by_media data_seed streaming use_dora
freeze_trainable_layers freeze_trainable_modules freeze_extra_modules create_new_adapter quantization_bit
quantization_type double_quantization ref_model_quantization_bit add_tokens add_special_tokens resize_vocab
inherit_settings
"""
_OPTIMISATION = """
lora_dropout skip_media skip_rows num_train_epochs max_steps bf16 pure_bf16 fp16 pref_beta pref_ftx dpo_label_smoothing
simpo_gamma kto_chosen_weight kto_rejected_weight moe_aux_loss_coef
"""
_NONE = """
cache_dir do_train do_eval eval_dataset overwrite_cache preprocessing_num_workers max_skipped_ratio share_prefix engine
dataloader_num_workers video_backend decode_timeout check_media allow_urls vision_scope feature_cache_gb deepspeed
fsdp_offload do_predict hf_hub_token ms_hub_token initial_loss_scale
"""
_FREE_GROUPS = (ParallelKeys, ComputeKeys, OutputKeys, LogKeys, ScoreKeys, GenerationKeys, CommandKeys)
KEYS = {
    Effect.DATA: [*LOCATIONS, *BATCH_FACTORS, *_DATA.split()],
    Effect.OPTIMISATION: [*OptimizerKeys.model_fields, *BestKeys.model_fields, *_OPTIMISATION.split()],
    Effect.NONE: [*_NONE.split(), *(key for group in _FREE_GROUPS for key in group.model_fields)],
}
MEDIA_LIMITS = [key for key in KEYS[Effect.DATA] if key in MediaKeys.model_fields]
# A trained model's record holds the values of these keys. The first two groups are inherited from there.
INPUT_SETTINGS = ["template", "default_system", "enable_thinking", "cutoff_len", *MEDIA_LIMITS]
QUANTISATION_SETTINGS = ["quantization_bit", "quantization_type", "double_quantization"]
# What these keys change is in a result's own config and tokenizer.
MODEL_EDITS = [
    "rope_scaling",
    "sliding_window",
    "max_window_layers",
    "add_tokens",
    "add_special_tokens",
    "resize_vocab",
]
MODEL_SETTINGS = ["stage", *INPUT_SETTINGS, *QUANTISATION_SETTINGS, *MODEL_EDITS]
# What a run did before these keys existed.
_BEFORE_THE_KEYS: dict[str, Any] = {"inherit_settings": False, "val_by_media": False}
_CHANGED_DEFAULTS = ["inherit_settings", "val_by_media", "do_sample"]


class Change(NamedTuple):
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        before, after = (
            "unset" if value in (None, [], {}) else ",".join(map(str, value)) if isinstance(value, list) else value
            for value in (self.before, self.after)
        )
        return f"{self.key} changed from {before} to {after}"


def _meaning(values: Mapping[str, Any], key: str) -> Any:
    """The same for two spellings of one thing."""
    if key == "lora_alpha":
        return values[key] or 2 * values["lora_rank"]
    if key in ("packing", "neat_packing"):
        return Config.model_construct(**values).packs
    return values[key]


def completed(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the keys that did not exist when a run was recorded, with the values that describe what it did."""
    if not recorded:
        return {}
    values = Config().model_dump(mode="json") | _BEFORE_THE_KEYS | dict(recorded)
    # An earlier record may hold a URL with its password.
    return values | {"skip_media": list(Config(skip_media=values["skip_media"]).skip_media)}


def defaults_of_run(recorded: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """Returns a run's own values of the unstated keys whose default has changed, so that it goes on as it began."""
    before = completed(recorded)
    unstated = [key for key in _CHANGED_DEFAULTS if not config.states(key)]
    values = {key: before[key] for key in unstated if before[key] != getattr(config, key)}
    if not (before["ref_model_adapters"] or config.states("ref_model_adapters")):
        values["ref_model_adapters"] = ()
    return values


def find_changes(recorded: Mapping[str, Any], config: Config, keys: list[str]) -> list[Change]:
    """Against a run's recorded keys, which lack those that came later."""
    now = config.model_dump(mode="json")
    before = now | completed(recorded)
    changed = [key for key in keys if before[key] != now[key] and _meaning(before, key) != _meaning(now, key)]
    return [Change(key, before[key], now[key]) for key in changed]
