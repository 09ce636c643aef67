"""Finds a run's model and reads its data. This happens before the ranks meet, since it is slow and may fork."""

from pathlib import Path
from typing import Any, NamedTuple

from mmsp.commands import assembly
from mmsp.commands.answer.parts import load_questions, load_test_set
from mmsp.commands.results.finding import Found, with_settled_thinking
from mmsp.commands.results.held_out import rows_to_score, unseen_rows
from mmsp.commands.train.resuming import find_run
from mmsp.config import Config
from mmsp.data.datasets import RowNumbers, Rows
from mmsp.generation.questions import Questions
from mmsp_models.weights.source import Source


class Inputs(NamedTuple):
    start: Found  # The model that the run starts from, and the config with that model's settings.
    earlier: dict[str, Any]  # The record of the run that is resumed, if any.
    training: Rows
    evaluation: Rows
    scored: Questions | None  # Each evaluation answers these.
    test_set: Questions | None  # The prediction after training answers these.


def read_inputs(stated: Config) -> Inputs:
    start, earlier = find_run(stated)
    assembly.check_installed(start.config)
    source = assembly.open_source(start.config)
    start = with_settled_thinking(start, source)
    config = start.config
    run_folder = Path(config.output_dir).resolve()
    training, evaluation = assembly.load_rows(config, source, run_folder, earlier, held_out=_held_out(start, source))
    scored = test_set = None
    if config.predict_with_generate and len(evaluation):
        scored = load_questions(config, source, evaluation.by_dataset())
    if config.do_predict:
        test_set = load_test_set(config, source, None if config.eval_dataset else evaluation.by_dataset())
    return Inputs(start, earlier, training, evaluation, scored, test_set)


def _held_out(start: Found, source: Source) -> RowNumbers | None:
    """A model that was trained on these datasets has seen all but the rows that it held out, so those stay held out."""
    if not (start.config.val_size and start.config.inherit_settings and start.record):
        return None
    preprocessor = assembly.make_preprocessor(start.config, source)
    if not start.config.do_train:
        return rows_to_score(start, preprocessor)
    unseen = unseen_rows(start, preprocessor)
    return unseen if len(unseen) == len(set(start.config.dataset)) else None
