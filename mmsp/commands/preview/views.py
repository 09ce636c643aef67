"""From the values of the page's controls to each of its views."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Lock
from typing import Any

import yaml

from mmsp.commands.assembly import make_preprocessor, open_source
from mmsp.commands.inspection import inspect_row
from mmsp.commands.plan.estimate import forecast
from mmsp.commands.preview import charts, overview
from mmsp.commands.preview.cards import rank_cards
from mmsp.commands.preview.controls import Controls, Values, whole_number
from mmsp.commands.preview.conversation import conversation
from mmsp.commands.preview.elements import problem
from mmsp.commands.preview.layers import layer_kinds
from mmsp.config import Config
from mmsp.errors import USER_ERRORS, UserError
from mmsp_processors.media.secrets import without_secrets

_MOST_RANKS = 128
_KEPT_STORES = 3
View = dict[str, Any]  # Its `html`, and any `noted` rows.


class Preview:
    def __init__(self, config: Config, scratch: Path) -> None:
        self.controls, self._scratch, self._source = Controls(config), scratch, open_source(config)
        self._tokenizer, self._lock = self._source.tokenizer, Lock()

    def settings(self, values: Values) -> str:
        try:
            changes = self.controls.configured(values)[1]
        except USER_ERRORS as error:
            return f"# {' '.join(without_secrets(str(error)).split())}"
        return yaml.safe_dump(changes, sort_keys=False, allow_unicode=True) if changes else "# Nothing is changed."

    def view(self, tab: str, values: Values) -> View:
        draw: dict[str, Callable[[Config, Values], View]] = {
            "row": self._row,
            "dataset": self._dataset,
            "plan": self._plan,
        }
        try:
            return draw[tab](self.controls.configured(values)[0], values)
        except (*USER_ERRORS, OSError) as error:
            return {"html": problem(error)}

    def _row(self, config: Config, values: Values) -> View:
        row, piece = whole_number(values, "row"), whole_number(values, "piece") if config.stage == "pt" else 0
        size = config.sp_size or min(config.node_size, config.world_size or config.node_size)
        if size > _MOST_RANKS:
            raise UserError(f"sequence_parallel_size is {size}, and this tab draws at most {_MOST_RANKS} ranks.")
        own = config.model_copy(
            update={"dataset": (values["dataset"],), "eval_dataset": (), "sequence_parallel_size": size}
        )
        view = inspect_row(own, self._source, row, self._scratch, piece)
        pictures = f'<div class="pair">{charts.rope(view)}{charts.block_map(view)}</div>'
        parts = conversation(view, config, self._tokenizer), charts.strip(view), charts.loads(view, config)
        return {"html": "".join([*parts, layer_kinds(view.layers), pictures, rank_cards(view)])}

    @contextmanager
    def _stores(self) -> Iterator[Path]:
        """Only the newest few stay, and those only until the preview ends."""
        with self._lock:
            (home := self._scratch / "stores").mkdir(exist_ok=True)
            for folder in sorted(home.iterdir(), key=lambda folder: -folder.stat().st_mtime)[_KEPT_STORES - 1 :]:
                shutil.rmtree(folder, ignore_errors=True)
            yield home

    def _dataset(self, config: Config, _: Values) -> View:
        with self._stores() as home:
            preprocessor = replace(make_preprocessor(config, self._source), home=home)
            store = preprocessor.store(preprocessor.recipe())
            summary = overview.summary(store, preprocessor.keys, preprocessor.media)
            return {"html": summary, "noted": overview.noted_rows(store.report)}

    def _plan(self, config: Config, _: Values) -> View:
        with self._stores() as home:
            return {"html": overview.step_plan(forecast(config, home))}
