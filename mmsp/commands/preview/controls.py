"""Turns the values of the page's controls into the keys that they change, and into a config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmsp.attention.modes import MODES
from mmsp.config import Config, load_config
from mmsp.config.keys.training import USP_DEGREES
from mmsp.errors import UserError
from mmsp.planning.hardware import PROFILES
from mmsp_processors.formats.catalogue import read_entries
from mmsp_processors.media.secrets import without_url_secrets
from mmsp_processors.store.reading import MANIFEST, read_manifest

Values = Mapping[str, Any]  # By control: the keys below, `dataset`, `row`, `piece`, `answers` and `page`.
CHOICES = ("stage", "sequence_parallel_mode", "cost_profile")
SIZES = ("sequence_parallel_size", "tensor_parallel_size", "pipeline_parallel_size", "expert_parallel_size")
LIMITS = ("cutoff_len", "video_fps", "video_maxlen", "video_max_pixels", "image_max_pixels")
_KEYS = (*CHOICES, *SIZES, *LIMITS, "world_size")
# A view is drawn again only when one of its own controls changes.
CONTROLS_OF_VIEWS = {
    "row": ("dataset", "row", "piece", *_KEYS),
    "dataset": ("dataset", "stage", "sequence_parallel_mode", *LIMITS),
    "plan": ("dataset", *_KEYS),
    "answers": ("answers", "page"),
}
_UNSET = {"world_size": "auto", "cost_profile": "h100"}  # What a control shows for a key that has no value.
# These keys make sense only with the config's own datasets.
_DATASET_BOUND_KEYS = (
    "eval_dataset",
    "interleave_probs",
    "tokenized_path",
    "do_eval",
    "do_train",
    "do_predict",
    "eval_strategy",
    "eval_steps",
    "eval_on_start",
    "load_best_model_at_end",
    "metric_for_best_model",
    "early_stopping_steps",
)
_MOST_DIGITS = 15


def whole_number(values: Values, name: str) -> int:
    text = _typed_text(values, name)
    if not text.isdecimal() or len(text) > _MOST_DIGITS:
        raise UserError(f"{name.capitalize()} is {text[:40]!r}, and must be a whole number of 0 or more, such as 3.")
    return int(text)


def _typed_text(values: Values, name: str) -> str:
    return str(values[name] or "").strip()


def _as_text(config: Config, key: str) -> str:
    value = getattr(config, key) or _UNSET[key]
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value).removesuffix(".0")


def _is_same(typed: str, configured: str) -> bool:
    try:
        return float(typed) == float(configured)
    except ValueError:
        return typed == configured


def _stored_datasets(config: Config) -> list[str]:
    """Returns the datasets of a `tokenized_path` that stands for `dataset`."""
    if config.dataset or not config.tokenized_path:
        return []
    folder = Path(config.tokenized_path)
    if not (folder / MANIFEST).exists():
        raise UserError(f"tokenized_path {folder} holds no preprocessed data. Set dataset.")
    return read_manifest(folder)["datasets"]


class Controls:
    """Knows the `datasets` to choose from, and the values that the controls `start` with."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._entries = read_entries(Path(config.dataset_dir))
        self.own_datasets = list(dict.fromkeys([*_stored_datasets(config), *config.dataset, *config.eval_dataset]))
        self.datasets = list(dict.fromkeys([*self.own_datasets, *self._entries]))
        if not self.datasets:
            raise UserError("There is no dataset to show. Set dataset, or a dataset_dir with a dataset_info.json.")
        for name in self.own_datasets:
            if without_url_secrets(name) != name:  # The page would show it in its list of datasets.
                raise UserError(f"The dataset {without_url_secrets(name)} is a URL. Download it, and give its path.")
        self._configured_texts = {key: _as_text(config, key) for key in _KEYS}
        self.profiles = list(dict.fromkeys([*PROFILES, self._configured_texts["cost_profile"]]))
        first = self.datasets[0]
        self.start = self._configured_texts | {
            "dataset": first,
            "stage": self.stage_of(first),
            "row": "0",
            "piece": "0",
            "answers": "",
            "page": "1",
        }

    def stage_of(self, dataset: str) -> str:
        """Returns the config's stage for its own datasets, and for any other the stage that its entry suggests."""
        entry = self._entries.get(dataset)
        if dataset in self.own_datasets or not isinstance(entry, dict):
            return self._config.stage
        if entry.get("ranking"):
            return "dpo"
        columns = set(entry.get("columns") or ())
        if "kto_tag" in columns:
            return "kto"
        return "pt" if columns == {"prompt"} else "sft"

    def changes(self, values: Values) -> dict[str, Any]:
        """Returns the keys that the user changed, and those that had to change with them. None removes a key."""
        config = self._config
        texts = {key: _typed_text(values, key) for key in _KEYS}
        for key, text in texts.items():
            if not text:
                raise UserError(f"{key} is empty. It started as {self._configured_texts[key]}.")
        if values["dataset"] not in self.datasets:
            raise UserError(f"There is no dataset {str(values['dataset'])[:80]!r}. Choose one from the list.")
        if texts["cost_profile"] not in self.profiles:  # Any other name would be read as a file.
            raise UserError("Choose a cost_profile from the list.")

        changed: dict[str, Any] = {
            key: text for key, text in texts.items() if not _is_same(text, self._configured_texts[key])
        }
        if changed.get("world_size") == _UNSET["world_size"]:
            changed["world_size"] = None
        removed: list[str] = []
        if "sequence_parallel_size" in changed or "sequence_parallel_mode" in changed:
            removed += USP_DEGREES
        if values["dataset"] not in self.own_datasets:
            changed["dataset"] = values["dataset"]
            removed += _DATASET_BOUND_KEYS
        changed |= {key: None for key in removed if key in config.model_fields_set}

        mode = MODES.get(texts["sequence_parallel_mode"])
        is_half_precision = config.bf16 or config.pure_bf16 or config.fp16
        if mode and not mode.exact_in_fp32 and not is_half_precision:
            changed["bf16"] = True
        return changed

    def configured(self, values: Values) -> tuple[Config, dict[str, Any]]:
        """Returns the config with the controls' values, and the changes, each in its key's own type."""
        changes = self.changes(values)
        config = load_config(**self._config.stated() | changes)
        typed_changes = {}
        for key, value in changes.items():
            stays_as_given = value is None or key == "dataset"
            typed = value if stays_as_given else config.stated()[key]
            typed_changes[key] = typed[0] if isinstance(typed, list) and len(typed) == 1 else typed
        # The user's own store stays as it is, whatever is tried here. Without datasets, nothing could build it again.
        own_store = None if config.dataset else config.tokenized_path
        config = load_config(**config.stated() | {"tokenized_path": own_store, "overwrite_cache": None})
        return config, typed_changes
