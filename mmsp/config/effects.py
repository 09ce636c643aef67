"""Groups the keys by what they change, and finds those in which a config differs from a run's record."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from mmsp.config.keys import DataKeys, MediaKeys
from mmsp.config.keys.fields import OnResuming
from mmsp.config.keys.online import ROLLOUT_KEYS
from mmsp.config.settings import Config


def _keys_with(effect: OnResuming) -> list[str]:
    return [key for key in Config.model_fields if Config.on_resuming(key) is effect]


LOCATIONS = _keys_with(OnResuming.LOCATION)
DATA_LOCATIONS = [key for key in LOCATIONS if key in DataKeys.model_fields]
FIXED_KEYS = _keys_with(OnResuming.FIXED)
ANNOUNCED_KEYS = _keys_with(OnResuming.ANNOUNCED)
# These change the weights only where the run learns from its own completions.
_OF_COMPLETIONS = [*ROLLOUT_KEYS, "reward_model"]
# These count only through the global batch size, which a resumed run keeps.
BATCH_FACTORS = ["global_batch_size", "per_device_train_batch_size", "gradient_accumulation_steps"]
MEDIA_LIMITS = [key for key in FIXED_KEYS if key in MediaKeys.model_fields]
# A trained model's record holds the values of `MODEL_SETTINGS`. The next two groups are inherited from there.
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


class Change(NamedTuple):
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.key} changed from {_shown(self.before)} to {_shown(self.after)}"


def _shown(value: Any) -> str:
    if value in (None, [], {}):
        return "unset"
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value)


def announced_keys(config: Config) -> list[str]:
    return [*ANNOUNCED_KEYS, *_OF_COMPLETIONS] if config.reads_questions else ANNOUNCED_KEYS


def default_values() -> dict[str, Any]:
    """Returns every key's default, as a run's record would hold it."""
    return Config().model_dump(mode="json")


def _meaning(values: Mapping[str, Any], key: str) -> Any:
    """Returns a value that is the same for two spellings of one thing."""
    if key == "lora_alpha":
        return values[key] or 2 * values["lora_rank"]
    if key in ("packing", "neat_packing"):
        return Config.model_construct(**values).packs
    return values[key]


def find_changes(recorded: Mapping[str, Any], config: Config, keys: Iterable[str]) -> list[Change]:
    """Returns those of `keys` whose value in the config means something else than the one in a run's record."""
    now = config.recorded()
    changes = []
    for key in keys:
        if recorded[key] != now[key] and _meaning(recorded, key) != _meaning(now, key):
            changes.append(Change(key, recorded[key], now[key]))
    return changes
