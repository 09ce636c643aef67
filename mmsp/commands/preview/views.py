"""Draws each tab's view from the values of the page's controls."""

import base64
import io
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Lock
from typing import Any

import yaml

from mmsp.commands import assembly
from mmsp.commands.assembly.models import mode_notice
from mmsp.commands.plan.describing import describe
from mmsp.commands.plan.describing_prediction import describe_prediction
from mmsp.commands.plan.estimate import forecast
from mmsp.commands.plan.hardware_table import compares_hardware, describe_hardware, forecast_each
from mmsp.commands.plan.picture import draw_plan
from mmsp.commands.plan.prediction import forecast_prediction
from mmsp.commands.plan.reading import stated_cluster
from mmsp.commands.preview.answers import find_answers
from mmsp.commands.preview.answers_view import answers_view
from mmsp.commands.preview.controls import SIZES, Controls, Values, whole_number
from mmsp.commands.preview.elements import problem, section, text
from mmsp.commands.preview.overview import dataset_view
from mmsp.commands.preview.row_view import row_view
from mmsp.commands.preview.rows import RowReader
from mmsp.config import Config
from mmsp.config.notices import training_notices
from mmsp.errors import USER_ERRORS, UserError
from mmsp_processors.media.secrets import without_secrets

_KEPT_STORES = 3


class Preview:
    def __init__(self, config: Config, scratch: Path) -> None:
        self.controls = Controls(config)
        self._config = config
        self._scratch = scratch
        self._source = assembly.open_source(config)
        self._tokenizer = self._source.tokenizer
        self._stores_lock = Lock()
        self._model_lock = Lock()
        self._accepted: set[tuple[object, ...]] = set()  # The stages and sizes that are known to suit the model.

    def answer_sets(self) -> list[str]:
        return list(find_answers(self._config))

    def settings(self, values: Values) -> str:
        """Returns the user's changes as YAML, or what is wrong with them as a comment."""
        try:
            config, changes = self.controls.configured(values)
            self._check(config)
        except (*USER_ERRORS, OSError) as error:
            return f"# {' '.join(without_secrets(str(error)).split())}"
        return yaml.safe_dump(changes, sort_keys=False, allow_unicode=True) if changes else "# Nothing is changed."

    def view(self, tab: str, values: Values) -> str:
        draw: dict[str, Callable[[Config, Values], str]] = {
            "row": self._row,
            "dataset": self._dataset,
            "plan": self._plan,
            "answers": self._answers,
        }
        try:
            config, _ = self.controls.configured(values)
            return draw[tab](config, values)
        except (*USER_ERRORS, OSError) as error:
            return problem(error)

    def _check(self, config: Config) -> None:
        """Refuses the parallel sizes that training would refuse."""
        ranks = stated_cluster(config).ranks
        asked = config.stage, *(getattr(config, key) for key in SIZES[1:])
        with self._model_lock:
            if asked not in self._accepted and config.parallel_sizes.per_model * config.expert_parallel_size > 1:
                assembly.check_setup(config, assembly.make_policy(config), ranks)
            self._accepted.add(asked)

    def _notices(self, config: Config) -> Iterator[str]:
        """Yields what training would say of the mode and the parallel sizes."""
        if replaced_mode := mode_notice(config, self._source):
            yield replaced_mode
        if config.expert_parallel_size > 1:
            notices = training_notices(config, sees_media=True, has_experts=bool(self._source.experts))
            yield from (notice for notice in notices if "expert_parallel_size" in notice)

    def _row(self, config: Config, values: Values) -> str:
        self._check(config)
        number = whole_number(values, "row")
        piece = whole_number(values, "piece") if config.reads_plain_text else 0
        reader = RowReader(assembly.make_preprocessor(config, self._source), values["dataset"], self._scratch)
        return "".join(map(problem, self._notices(config))) + row_view(config, reader, number, piece)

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

    def _dataset(self, config: Config, _: Values) -> str:
        with self._stores_home() as home:
            preprocessor = replace(assembly.make_preprocessor(config, self._source), home=home)
            stores = []
            if config.tokenized_path:
                stores.append(preprocessor.standing_store())
                others = [name for name in config.eval_dataset if name not in stores[0].manifest["datasets"]]
                preprocessor = preprocessor.with_keys(tokenized_path=None, eval_dataset=others)
            if preprocessor.keys.dataset or preprocessor.keys.eval_dataset:
                stores.append(preprocessor.store(preprocessor.recipe()))
            return dataset_view(stores, config)

    def _plan(self, config: Config, _: Values) -> str:
        with self._stores_home() as home:

            def facts_of(single: Config) -> dict[str, Any]:
                return forecast_prediction(single) if single.only_predicts else forecast(single, home).facts

            if compares_hardware(config):
                return f'<pre class="wide">{text(describe_hardware(forecast_each(config, facts_of)))}</pre>'
            if config.only_predicts:
                return f"<pre>{text(describe_prediction(facts_of(config)))}</pre>"
            result = forecast(config, home)
        data = io.BytesIO()
        draw_plan(result).savefig(data, format="png", dpi=110)
        picture = f'<img class="plan" src="data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}">'
        return f"<pre>{text(describe(result.facts))}</pre>" + section("The first step", picture)

    def _answers(self, config: Config, values: Values) -> str:
        readers = find_answers(config)
        if not readers:
            raise UserError(
                "The config's output_dir and predict_dir hold no answers. mmsp predict writes them, and so does a run "
                "with predict_with_generate or log_completions."
            )
        name = values["answers"] or next(iter(readers))
        if name not in readers:
            raise UserError("Choose the answers from the list.")
        answers = readers[name]()
        preprocessor = assembly.make_preprocessor(config.stating(answers.input_settings), self._source)

        def reader_of(dataset: str) -> RowReader:
            if config.tokenized_path and dataset in self.controls.own_datasets and not answers.dataset_dirs:
                return RowReader(preprocessor, dataset, self._scratch)
            keys = {"tokenized_path": None, "dataset_dir": answers.dataset_dirs.get(dataset, config.dataset_dir)}
            return RowReader(replace(preprocessor.with_keys(**keys), kind="question"), dataset, self._scratch)

        return answers_view(answers, whole_number(values, "page"), reader_of, self._tokenizer)
