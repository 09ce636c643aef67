"""Draws each tab's view from the values of the page's controls."""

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
View = dict[str, Any]  # A view has its `html`, and may have `noted` rows.


class Preview:
    def __init__(self, config: Config, scratch: Path) -> None:
        self.controls = Controls(config)
        self._scratch = scratch
        self._source = open_source(config)
        self._tokenizer = self._source.tokenizer
        self._stores_lock = Lock()

    def settings(self, values: Values) -> str:
        """Returns the user's changes as YAML, or what is wrong with them as a comment."""
        try:
            _, changes = self.controls.configured(values)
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
            config, _ = self.controls.configured(values)
            return draw[tab](config, values)
        except (*USER_ERRORS, OSError) as error:
            return {"html": problem(error)}

    def _row(self, config: Config, values: Values) -> View:
        row = whole_number(values, "row")
        piece = whole_number(values, "piece") if config.stage == "pt" else 0
        ranks_in_node = min(config.node_size, config.world_size or config.node_size)
        sp_size = config.sp_size or ranks_in_node
        if sp_size > _MOST_RANKS:
            raise UserError(f"sequence_parallel_size is {sp_size}, and this tab draws at most {_MOST_RANKS} ranks.")
        one_group = {"dataset": (values["dataset"],), "eval_dataset": (), "sequence_parallel_size": sp_size}
        view = inspect_row(config.stating(one_group), self._source, row, self._scratch, piece)
        sections = [
            conversation(view, config, self._tokenizer),
            charts.strip(view),
            charts.loads(view, config),
            layer_kinds(view.layers),
            f'<div class="pair">{charts.rope(view)}{charts.block_map(view)}</div>',
            rank_cards(view),
        ]
        return {"html": "".join(sections)}

    @contextmanager
    def _stores_home(self) -> Iterator[Path]:
        """Yields the folder for the preview's stores. Only the newest few stay, and only until the preview ends."""
        with self._stores_lock:
            home = self._scratch / "stores"
            home.mkdir(exist_ok=True)
            newest_first = sorted(home.iterdir(), key=lambda folder: -folder.stat().st_mtime)
            for folder in newest_first[_KEPT_STORES - 1 :]:  # The caller may add one.
                shutil.rmtree(folder, ignore_errors=True)
            yield home

    def _dataset(self, config: Config, _: Values) -> View:
        with self._stores_home() as home:
            preprocessor = replace(make_preprocessor(config, self._source), home=home)
            store = preprocessor.store(preprocessor.recipe())
            summary = overview.summary(store, preprocessor.keys, preprocessor.media)
            return {"html": summary, "noted": overview.noted_rows(store.report)}

    def _plan(self, config: Config, _: Values) -> View:
        with self._stores_home() as home:
            return {"html": overview.step_plan(forecast(config, home))}
