"""Reads and writes a folder of answers: a prediction's, or that of one evaluation during a run."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmsp.errors import UserError
from mmsp.files import replacing, write_json
from mmsp.scoring.answers import Line
from mmsp.scoring.chance import LEVEL
from mmsp.scoring.metrics import Scores

ANSWERS = "generated_predictions.jsonl"
PREDICT_RESULTS = "predict_results.json"
SCORES = "mmsp_scores.json"
EVALUATIONS = "mmsp_evaluations"
FORMAT_VERSION = 1
_TEXT_FIELDS = ("prompt", "predict", "label")
_LAST_FIELDS = ("group", "scored", "tokens", "logprobs")  # They are for programs, and so end a line.


def evaluation_folder(evaluations: Path, step: int) -> Path:
    return evaluations / f"step-{step}"


def evaluations_in(evaluations: Path) -> dict[int, Path]:
    """Returns the folders of a run's evaluations by their step, oldest first."""
    found = {}
    for path in evaluations.glob("step-*"):
        if match := re.fullmatch(r"step-(\d+)", path.name):
            found[int(match[1])] = path
    return dict(sorted(found.items()))


def write_lines(folder: Path, lines: Sequence[Line]) -> None:
    with replacing(folder / ANSWERS) as unfinished, unfinished.open("w", encoding="utf-8") as file:
        for line in lines:
            ordered = dict(sorted(line.items(), key=lambda item: item[0] in _LAST_FIELDS))
            print(json.dumps(ordered, ensure_ascii=False, default=str), file=file)


def read_lines(path: Path) -> list[Line]:
    """Reads answers that mmsp or LLaMA-Factory has written."""
    lines = []
    for number, text in enumerate(path.read_bytes().splitlines(), start=1):
        if not text.strip():
            continue
        try:
            line = json.loads(text)
        except ValueError as error:
            raise UserError(f"Line {number} of {path} is not JSON: {error}.") from None
        if not isinstance(line, dict) or not all(isinstance(line.get(name), str) for name in _TEXT_FIELDS):
            raise UserError(f"Line {number} of {path} is no answer, which has the texts {', '.join(_TEXT_FIELDS)}.")
        lines.append(line)
    if not lines:
        raise UserError(f"{path} holds no answers.")
    return lines


def write_origin(folder: Path, origin: Mapping[str, Any]) -> None:
    """Records the model, the data and the settings of answers that have no scores yet."""
    write_json(folder / SCORES, {"version": FORMAT_VERSION, **origin})


def write_scores(folder: Path, scores: Scores, counts: Mapping[str, int]) -> None:
    """Adds the scores to a folder that has its answers and their origin."""
    write_lines(folder, scores.lines)
    estimates = {name: found._asdict() for name, found in scores.estimates.items()}
    results: dict[str, Any] = {"version": FORMAT_VERSION} | read_results(folder)
    results["counts"] = counts
    results["main_scores"] = scores.main
    results["own_scores"] = sorted({*results.get("own_scores", ()), *scores.own})
    results["interval_level"] = LEVEL
    results["scores"] = estimates
    write_json(folder / SCORES, results)


def read_results(folder: Path) -> dict[str, Any]:
    """Returns the content of `mmsp_scores.json`, which is empty if there is no such file."""
    path = folder / SCORES
    try:
        results = json.loads(path.read_bytes())
        version = int(results["version"])
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged: {error}.") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}. Upgrade mmsp.")
    return results
