"""Scores stored answers again, and adds the new scores to their files."""

import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from mmsp.checkpoints.output_dir import locked
from mmsp.commands.stored.datasets import columns_of
from mmsp.commands.stored.finding import StoredAnswers, find_evaluations, find_prediction
from mmsp.config import Config
from mmsp.config.keys import ScoreKeys
from mmsp.config.keys.metrics import BUILT_IN_SCORES
from mmsp.console import printable, say
from mmsp.errors import UserError
from mmsp.files import write_json
from mmsp.scoring.choosing import check_arguments, choose_metrics
from mmsp.scoring.columns import breakdown, require_columns
from mmsp.scoring.coverage import count_rows, describe_coverage, describe_gaps, score_table
from mmsp.scoring.folder import ANSWERS, PREDICT_RESULTS, SCORES, write_scores
from mmsp.scoring.functions import TrainerState
from mmsp.scoring.metrics import Metrics, Scores

_NOTHING_LOST = "The answers are as they were."


def score_folder(path: Path, config: Config) -> None:
    prediction = find_prediction(path)
    evaluations = find_evaluations(path)
    if not (prediction or evaluations):
        raise UserError(
            f"{path} holds no answers. mmsp predict writes {ANSWERS}, and a run keeps those of its evaluations "
            "if predict_with_generate is set."
        )
    metrics = choose_metrics(config.part(ScoreKeys), usual={}, decisive=None, loads_functions=True)
    for step, stored in evaluations.items():
        scores, _ = _score_again(stored, metrics, config)
        values = [f"eval_{name} {scores.values[name]:.4f}" for name in scores.overall if name in scores.values]
        print(printable("  ".join([f"step {step}", *values])))
        scores.raise_failures(_NOTHING_LOST)
    if evaluations:
        for sentence in describe_gaps(scores):
            say(sentence)
        say(f"Each step's scores and their intervals are in its {SCORES}, such as that in {stored.folder}.")
    if prediction:
        _score_and_report(prediction, metrics, config)


def _score_and_report(stored: StoredAnswers, metrics: Metrics, config: Config) -> None:
    scores, counts = _score_again(stored, metrics, config)
    for line in score_table(scores, "predict_" if stored.step is None else "eval_"):
        print(printable(line), flush=True)
    for sentence in describe_coverage(scores, counts):
        say(sentence)
    if stored.is_own:
        say(f"The scores are added to {stored.file} and {SCORES}.")
    else:
        say(f"{stored.file} is from another program or an earlier mmsp, so no scores are stored beside it.")
    scores.raise_failures(_NOTHING_LOST)


def _score_again(stored: StoredAnswers, metrics: Metrics, config: Config) -> tuple[Scores, dict[str, int]]:
    metrics = with_earlier_scores(metrics, stored)
    lines = stored.lines
    columns = columns_of(stored, config) if metrics.needs_columns or config.score_by else [{} for _ in lines]
    try:
        check_arguments(metrics, dict.fromkeys(name for row in columns for name in row))
    except UserError as error:
        if any(columns):
            raise
        raise UserError(f"{error} These answers do not name their rows, so set eval_dataset for its columns.") from None
    if config.score_by:
        by_row = breakdown(columns, config.score_by)
        require_columns(by_row, config.score_by, list(dict.fromkeys(line.get("dataset", "these") for line in lines)))
        lines = [line | {"columns": line.get("columns", {}) | row} for line, row in zip(lines, by_row, strict=True)]

    earlier_results = _read_predict_results(stored)
    earlier_counts = stored.results.get("counts") or {
        name.removeprefix("predict_"): value for name, value in earlier_results.items()
    }
    with ExitStack() as stack:
        if stored.is_own and stored.step is None:
            stack.enter_context(locked(stored.folder, "the folder", "predict.lock"))
        scores = metrics.score(lines, columns, TrainerState(global_step=stored.step or 0))
        skipped = earlier_counts.get("skipped_samples", 0)
        counts = count_rows(scores.lines, skipped, earlier_counts.get("samples_beyond_limit", 0))
        if stored.is_own:
            write_scores(stored.folder, scores, counts)
        if stored.is_own and stored.step is None:
            new_results = {f"predict_{name}": value for name, value in (scores.values | counts).items()}
            write_json(stored.folder / PREDICT_RESULTS, earlier_results | new_results)
    return scores, counts


def _read_predict_results(stored: StoredAnswers) -> dict[str, int]:
    path = stored.folder / PREDICT_RESULTS
    if not (stored.is_own and path.exists()):
        return {}
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from None


def with_earlier_scores(metrics: Metrics, stored: StoredAnswers) -> Metrics:
    """Without `eval_metrics`, the answers get their built-in scores anew. A folder never makes mmsp run its code."""
    earlier = stored.results.get("main_scores", [])
    by_functions = stored.results.get("own_scores", [])
    built_in = [name for name in earlier if name in BUILT_IN_SCORES and name not in by_functions]
    asked = metrics.asked or built_in
    return replace(
        metrics,
        asked=asked,
        kept=[name for name in earlier if name not in asked],
        each_dataset=metrics.each_dataset or stored.each_dataset,
    )
