"""Finds the answers that a config's run or prediction has stored, and orders them with the worst first."""

import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mmsp.checkpoints.output_dir import COMPLETIONS_FILE, read_run
from mmsp.commands.stored.datasets import columns_of
from mmsp.commands.stored.finding import StoredAnswers, find_evaluations, find_prediction
from mmsp.config import Config
from mmsp.config.effects import INPUT_SETTINGS
from mmsp.errors import USER_ERRORS, UserError


class Answer(NamedTuple):
    dataset: str | None  # LLaMA-Factory's answers do not name their rows.
    row: int | None
    text: str
    scores: dict[str, float | None]
    prompt: str | None = None  # Completions are stored without their prompts and labels.
    label: str | None = None
    step: int | None = None


class Answers(NamedTuple):
    worst_first: list[Answer]
    score: str | None  # They are ordered by it.
    dataset_dirs: dict[str, str]  # Where each dataset's entry was, if that is recorded.
    input_settings: dict[str, Any]  # The keys that chose their frames, if those are recorded.
    fault: str = ""  # Why their rows cannot be shown.


def find_answers(config: Config) -> dict[str, Callable[[], Answers]]:
    """Returns a function that reads each set of answers, by the name that the page lists."""
    found: dict[str, Callable[[], Answers]] = {}
    for folder in dict.fromkeys(filter(None, (config.predict_dir, config.output_dir))):
        if prediction := find_prediction(Path(folder)):
            found[f"The prediction in {folder}"] = partial(_read_stored, prediction, config)
        if (completions := Path(folder, COMPLETIONS_FILE)).is_file():
            found["The last step's completions"] = partial(_read_completions, completions, only_last=True)
            found["All completions"] = partial(_read_completions, completions, only_last=False)
        for step, stored in reversed(find_evaluations(Path(folder)).items()):
            found[f"The evaluation at step {step}"] = partial(_read_stored, stored, config)
    return found


def _ordered(answers: list[Answer], score: str | None) -> list[Answer]:
    """An answer without that score comes last, and of equal ones the later step comes first."""

    def place(answer: Answer) -> tuple[float, int]:
        value = answer.scores.get(score or "")
        return math.inf if value is None else value, -(answer.step or 0)

    return sorted(answers, key=place)


def _input_settings(recorded: dict[str, Any]) -> dict[str, Any]:
    return {key: recorded[key] for key in INPUT_SETTINGS if key in recorded}


def _read_stored(stored: StoredAnswers, config: Config) -> Answers:
    answers = []
    for line in stored.lines:
        scores = line.get("scores", {})
        answers.append(
            Answer(line.get("dataset"), line.get("row"), line["predict"], scores, line["prompt"], line["label"])
        )
    present = dict.fromkeys(name for answer in answers for name in answer.scores)
    main = [name for name in stored.results.get("main_scores", ()) if name in present]
    score = next(iter(main or present), None)
    if main:
        answers = [answer._replace(scores={name: answer.scores.get(name) for name in main}) for answer in answers]

    recorded = stored.results.get("data", {})
    dataset_dirs = {name: entry["dataset_dir"] for name, entry in recorded.items() if entry.get("dataset_dir")}
    fault = ""
    if answers[0].row is not None:
        try:
            columns_of(stored, config)  # It refuses rows that have changed since.
        except USER_ERRORS as error:
            fault = str(error)
    return Answers(
        _ordered(answers, score), score, dataset_dirs, _input_settings(stored.results.get("settings", {})), fault
    )


def _read_completions(path: Path, only_last: bool) -> Answers:
    answers = []
    with path.open("rb") as file:
        for number, text in enumerate(file, start=1):
            if not text.endswith(b"\n"):  # The run is still writing it.
                break
            try:
                line = json.loads(text)
                scores = {name: line[name] for name in ("reward", "advantage") if name in line}
                scores |= {f"rewards/{name}": value for name, value in line.get("rewards", {}).items()}
                answers.append(Answer(line["dataset"], line["row"], line["completion"], scores, step=line["step"]))
            except (ValueError, KeyError, TypeError):
                raise UserError(f"Line {number} of {path} is no completion that mmsp wrote.") from None
    if not answers:
        raise UserError(f"{path} holds no completions yet.")
    if only_last:
        answers = [answer for answer in answers if answer.step == answers[-1].step]
    score = "reward" if "reward" in answers[0].scores else None
    return Answers(
        _ordered(answers, score),
        score,
        dataset_dirs={},
        input_settings=_input_settings(read_run(path.parent).get("config", {})),
    )
