"""From the values of the page's controls to the keys that they change, and the config with those."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmsp.attention.modes import MODES
from mmsp.config import Config, load_config
from mmsp.errors import UserError
from mmsp_processors.formats.catalogue import read_entries
from mmsp_processors.media.secrets import without_url_secrets

Values = Mapping[str, Any]  # By control: the keys below, `dataset`, `row` and `piece`.
CHOICES = ("stage", "sequence_parallel_mode", "cost_profile")
SIZES = ("sequence_parallel_size", "tensor_parallel_size", "pipeline_parallel_size", "expert_parallel_size")
LIMITS = ("cutoff_len", "video_fps", "video_maxlen", "video_max_pixels", "image_max_pixels")
_KEYS = (*CHOICES, *SIZES, *LIMITS, "world_size")
_UNSET = {"world_size": "auto", "cost_profile": "h100"}  # What a control shows for a key that has no value.
_USP_KEYS = ("sequence_parallel_ulysses_degree", "sequence_parallel_ring_degree")
_OF_THE_DATASETS = """
eval_dataset interleave_probs tokenized_path do_eval do_train do_predict eval_strategy eval_steps eval_on_start
load_best_model_at_end metric_for_best_model early_stopping_steps
"""


def whole_number(values: Values, name: str) -> int:
    if not (text := str(values[name] or "").strip()).isdecimal() or len(text) > 15:
        raise UserError(f"{name.capitalize()} is {text[:40]!r}, and must be a whole number of 0 or more, such as 3.")
    return int(text)


class Controls:
    def __init__(self, config: Config) -> None:
        self._config, self._entries = config, read_entries(Path(config.dataset_dir))
        self._own = config.dataset + config.eval_dataset
        self.datasets = list(dict.fromkeys([*self._own, *self._entries]))
        if not self.datasets:
            raise UserError("There is no dataset to show. Set dataset, or a dataset_dir with a dataset_info.json.")
        for name in self._own:
            if without_url_secrets(name) != name:  # The page would show it in its list of datasets.
                raise UserError(f"The dataset {without_url_secrets(name)} is a URL. Download it, and give its path.")
        values = {key: getattr(config, key) or _UNSET[key] for key in _KEYS}
        self._shown = {key: str(value).removesuffix(".0") for key, value in values.items()}
        first = self.datasets[0]
        self.start = self._shown | {"dataset": first, "stage": self.stage_of(first), "row": "0", "piece": "0"}

    def stage_of(self, dataset: str) -> str:
        entry = self._entries.get(dataset)
        if dataset in self._own or not isinstance(entry, dict):
            return self._config.stage
        if entry.get("ranking"):
            return "dpo"
        columns = set(entry.get("columns") or ())
        return "kto" if "kto_tag" in columns else "pt" if columns == {"prompt"} else "sft"

    def changes(self, values: Values) -> dict[str, Any]:
        """What the user changed, and what had to change with it. None removes a key."""
        config, texts = self._config, {key: str(values[key] or "").strip() for key in _KEYS}
        if empty := [key for key, text in texts.items() if not text]:
            raise UserError(f"{empty[0]} is empty. It started as {self._shown[empty[0]]}.")
        if values["dataset"] not in self.datasets:
            raise UserError("Choose a dataset from the list.")
        changed: dict[str, Any] = {key: text for key, text in texts.items() if text != self._shown[key]}
        changed |= {"world_size": None} if changed.get("world_size") == _UNSET["world_size"] else {}
        removed = [*_USP_KEYS] if changed.keys() & {"sequence_parallel_size", "sequence_parallel_mode"} else []
        if values["dataset"] not in self._own:
            changed["dataset"] = values["dataset"]
            removed += _OF_THE_DATASETS.split()
        changed |= {key: None for key in removed if key in config.model_fields_set}
        mode = MODES.get(texts["sequence_parallel_mode"])
        if mode and not mode.exact_in_fp32 and not (config.bf16 or config.pure_bf16 or config.fp16):
            changed["bf16"] = True
        return changed

    def configured(self, values: Values) -> tuple[Config, dict[str, Any]]:
        """Also the changes, each in its key's own type."""
        changes = self.changes(values)
        config = load_config(**self._config.stated() | changes)
        typed = {key: value and getattr(config, key) for key, value in changes.items()}
        typed |= {"dataset": changes["dataset"]} if "dataset" in changes else {}
        # The user's own store stays as it is, whatever is tried here.
        return load_config(**config.stated() | {"tokenized_path": None, "overwrite_cache": None}), typed
