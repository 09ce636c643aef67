"""Reads what `mmsp compare` sets side by side: each folder's keys, its log, and one set of scored answers."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmsp.checkpoints.output_dir import LOG_FILE, read_run
from mmsp.commands.stored.finding import StoredAnswers, find_evaluations, find_prediction
from mmsp.console import counted
from mmsp.errors import UserError
from mmsp.scoring.answers import Line
from mmsp.scoring.folder import ANSWERS
from mmsp.scoring.functions import TrainerState
from mmsp.scoring.metrics import Metrics
from mmsp.scoring.samples import names_for_samples, row_lines, samples_per_row

# These say only where a run writes, and so differ between any two.
_PLACES = ("output_dir", "predict_dir", "logging_dir", "overwrite_output_dir", "run_name", "swanlab_run_name")


@dataclass(frozen=True)
class Contender:
    path: Path
    description: str
    keys: dict[str, Any]
    log: list[Line]
    losses: dict[str, float]  # The log's values at the step whose model the run has left.
    lines: list[Line]  # There is one for each answered row, with the scores of all its samples together.
    main_scores: list[str]
    each_dataset: bool
    evaluations: dict[int, StoredAnswers]


def read_contenders(paths: Sequence[Path]) -> list[Contender]:
    """Takes each folder's prediction, unless only their evaluations are what all of them have."""
    all_have_predictions = all(find_prediction(path) for path in paths)
    prefers_evaluation = not all_have_predictions and all(find_evaluations(path) for path in paths)
    return [_read(path, prefers_evaluation) for path in paths]


def _read(path: Path, prefers_evaluation: bool) -> Contender:
    if not path.exists():
        raise UserError(f"{path} does not exist. Name the folders of runs or of predictions.")
    run = read_run(path) if path.is_dir() else {}
    log = _read_log(path / LOG_FILE)
    evaluations = find_evaluations(path)
    prediction = None if prefers_evaluation else find_prediction(path)
    if not (log or prediction):
        raise UserError(f"{path} holds neither a run's {LOG_FILE} nor a prediction's {ANSWERS}.")

    saved_step = run.get("saved_step") if run.get("finished") else None
    steps = [line["current_steps"] for line in log]
    step = saved_step or max(steps, default=0)
    evaluated = [number for number in evaluations if number <= step]
    stored = prediction or (evaluations[evaluated[-1]] if evaluated else None)
    losses: dict[str, float] = {}
    for line in log:
        if line["current_steps"] <= step:
            losses |= {name: line[name] for name in ("loss", "eval_loss", "eval_accuracy") if name in line}

    keys = {key: value for key, value in run.get("config", {}).items() if key not in _PLACES}
    parts = [f"a run at step {step}"] if log else []
    if not stored:
        return Contender(path, parts[0], keys, log, losses, [], [], False, evaluations)
    answers = counted(len(stored.lines), "answer")
    parts.append(f"{answers} of a prediction" if stored.step is None else f"{answers} given at step {stored.step}")
    lines, main_scores = _scored(stored)
    main_scores = names_for_samples(main_scores, samples_per_row(lines))
    keys |= _keys_of_answers(stored)
    return Contender(
        path, ", with ".join(parts), keys, log, losses, row_lines(lines), main_scores, stored.each_dataset, evaluations
    )


def _read_log(path: Path) -> list[Line]:
    """A run may be writing its last line, which is then left out."""
    if not path.is_file():
        return []
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from None


def _scored(stored: StoredAnswers) -> tuple[list[Line], list[str]]:
    """Answers that were stored without scores get those that suit their labels."""
    if "main_scores" in stored.results:
        return stored.lines, stored.results["main_scores"]
    scores = Metrics().score(stored.lines, [{} for _ in stored.lines], TrainerState())
    return scores.lines, scores.main


def _keys_of_answers(stored: StoredAnswers) -> dict[str, Any]:
    results = stored.results
    if "model" not in results:
        return {}
    model = results["model"]
    name = model.get("run") or model["adapter_name_or_path"] or model["model_name_or_path"]
    return {"answered by": name, "answered rows": ", ".join(results["data"]), **results["settings"]}
