"""From the values of the page's controls to each of its views."""

from pathlib import Path
from typing import Any

import yaml

from mmsp.assembly import make_preprocessor, open_source
from mmsp.attention.modes import MODES
from mmsp.config import Config, load_config
from mmsp.errors import USER_ERRORS, UserError
from mmsp.forecast.estimate import forecast
from mmsp.ui import charts, overview
from mmsp.ui.cards import rank_cards
from mmsp.ui.elements import problem, text
from mmsp.ui.inspection import inspect_row
from mmsp_processors.formats.catalogue import read_entries

NUMBERS = ("sequence_parallel_size", "cutoff_len", "video_fps", "video_maxlen", "video_max_pixels", "image_max_pixels")
_KEYS = ("dataset", "stage", "sequence_parallel_mode", *NUMBERS)
_MOST_RANKS = 128
# These go back to their defaults, so the user's own store is left as it is, whatever is tried here.
_DROPPED = "eval_dataset interleave_probs tokenized_path overwrite_cache do_eval do_train eval_strategy eval_steps"


class Preview:
    """Each method takes the values of the controls, in the order of `_KEYS`."""

    def __init__(self, config: Config, scratch: Path) -> None:
        self._config, self._scratch, self._source = config, scratch, open_source(config)
        self._tokenizer, self._entries = self._source.tokenizer, read_entries(Path(config.dataset_dir))
        self.datasets = list(dict.fromkeys([*config.dataset, *config.eval_dataset, *self._entries]))
        if not self.datasets:
            raise UserError("There is no dataset to show. Set dataset, or a dataset_dir with a dataset_info.json.")

    def stage_of(self, dataset: str) -> str:
        entry = self._entries.get(dataset)
        if dataset in self._config.dataset + self._config.eval_dataset or not isinstance(entry, dict):
            return self._config.stage
        if entry.get("ranking"):
            return "dpo"
        columns = set(entry.get("columns") or ())
        return "kto" if "kto_tag" in columns else "pt" if columns == {"prompt"} else "sft"

    def _configured(self, values: tuple[Any, ...]) -> Config:
        chosen = dict(zip(_KEYS, values, strict=True))
        if chosen["dataset"] not in self.datasets:
            raise UserError("Choose a dataset from the list.")
        keys = self._config.stated() | dict.fromkeys(_DROPPED.split()) | chosen
        mode = MODES.get(chosen["sequence_parallel_mode"])
        config = load_config(**keys | ({"bf16": True, "fp16": False} if mode and not mode.exact_in_fp32 else {}))
        if (config.sp_size or 1) > _MOST_RANKS:
            raise UserError(f"The preview draws at most {_MOST_RANKS} ranks.")
        return config

    def row(self, number: float | None, *values: Any) -> tuple[str, str]:
        """The page of one row, and the settings as YAML."""
        settings = yaml.safe_dump(dict(zip(_KEYS, values, strict=True)), sort_keys=False, allow_unicode=True)
        try:
            view = inspect_row(self._configured(values), self._source, max(0, int(number or 0)), self._scratch)
        except USER_ERRORS as error:
            return problem(error), settings
        note = text(view.record.name + (f" is shortened: {view.record.shortened}." if view.record.shortened else ""))
        pictures = f'<div class="pair">{charts.rope(view)}{charts.block_map(view)}</div>'
        parts = charts.strip(view), charts.loads(view), pictures, rank_cards(view, self._tokenizer)
        return f'<p class="note">{note}</p>{"".join(parts)}', settings

    def step(self, world_size: float | None, adaptive: bool, *values: Any) -> str:
        try:
            auto = {"sequence_parallel_size": "auto", "sequence_parallel_ring_degree": None}
            keys = {"world_size": world_size} | (auto if adaptive else {})
            config = self._configured(values)
            keys["global_batch_size"] = self._config.batch_size(int(world_size or config.node_size)) or 1
            result = forecast(load_config(**config.stated() | keys))
        except USER_ERRORS as error:
            return problem(error)
        return overview.step_plan(result)

    def dataset(self, *values: Any) -> tuple[str, list[list[Any]]]:
        try:
            preprocessor = make_preprocessor(self._configured(values), self._source)
            report = preprocessor.store(preprocessor.recipe()).report
        except USER_ERRORS as error:
            return problem(error), []
        return overview.histogram(report), overview.noted_rows(report)
