"""Writes each finished answer to `mmsp_answers.jsonl`, so that a prediction can go on where it stopped."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmsp.checkpoints.output_dir import ANSWERS_FILE, PREDICTION_FILES, REWARDS_FILE
from mmsp.errors import UserError, writing
from mmsp.files import replacing
from mmsp.generation.answers import Answer
from mmsp.scoring.folder import SCORES

FORMAT_VERSION = 2  # In version 1 a row has one answer, without `sample` and `logprobs`.
DATA_SETTING = "the data or its preprocessing"
AnswerName = tuple[str, int, int]  # A dataset, the number of a row in it, and the number of that row's sample.
_PREDICTION_FIELDS = {"prompt", "predict", "label"}


def check_own_predictions(folder: Path) -> None:
    """Refuses a folder whose predictions or scores another program wrote, since a prediction would replace them."""
    predictions, results = (folder / name for name in PREDICTION_FILES)
    found = [path.name for path in (predictions, results) if os.path.lexists(path)]
    has_journal = _is_journal(folder / ANSWERS_FILE) or _is_journal(folder / REWARDS_FILE)
    if found and not (has_journal and _look_like_ours(predictions, results)):
        raise UserError(
            f"{folder} holds {' and '.join(found)}, which mmsp did not write, or not in this form. mmsp never replaces "
            "another program's files. Move them away, or set predict_dir to another folder."
        )


def _is_journal(path: Path) -> bool:
    """mmsp has always written its answers or its rewards before the other two files."""
    try:
        with path.open("rb") as file:
            first = json.loads(file.readline())
    except (FileNotFoundError, ValueError):
        return False
    return isinstance(first, dict) and "version" in first


def _look_like_ours(predictions: Path, results: Path) -> bool:
    """Another program may have used the folder since mmsp did. Either file may be missing."""
    try:
        # What follows the last line's end is a line that a kill or a full disk cut short.
        lines = predictions.read_bytes().split(b"\n")[:-1] if predictions.exists() else []
        rows = [json.loads(line) for line in lines]
        scores = json.loads(results.read_bytes()) if results.exists() else None
    except ValueError:
        return False
    if not all(isinstance(row, dict) and row.keys() >= _PREDICTION_FIELDS for row in rows):
        return False
    # `transformers`' Trainer writes no `predict_samples`.
    return scores is None or (isinstance(scores, dict) and "predict_samples" in scores)


class Journal:
    """The file of finished answers. Its first line holds their settings, by the names that a message gives them.

    It keeps every sample, also those beyond the present `num_return_sequences`.
    """

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        check_own_predictions(folder)
        self._path = folder / ANSWERS_FILE
        self._settings = json.loads(json.dumps(settings))
        lines = read_whole_lines(self._path)
        first = lines.pop(0) if lines else {}
        self.version = first.get("version", FORMAT_VERSION)
        if self.version > FORMAT_VERSION:
            raise UserError(f"{self._path} has format version {self.version}. Upgrade mmsp.")
        earlier = first.get("settings", {})
        changed = [name for name, value in self._settings.items() if earlier.get(name) != value]
        self.changed = changed if lines else []  # The settings that differ from those of the file's answers.
        self.has_several_samples = any(line.get("sample") for line in lines)
        self._lines = [] if changed else lines

    @property
    def answers(self) -> dict[AnswerName, Answer]:
        """The answers that the file had at the start, if they were given with the present settings."""
        answers = {}
        for line in self._lines:
            name = (line["dataset"], line["row"], line.get("sample", 0))
            answers[name] = Answer(line["tokens"], line.get("logprobs", []))
        return answers

    def begin(self) -> None:
        """Call it once the model has loaded. It removes the results, which may be those of other answers."""
        lines = [{"version": FORMAT_VERSION, "settings": self._settings}, *self._lines]
        with replacing(self._path) as partial:
            partial.write_text("".join(json.dumps(line) + "\n" for line in lines))
        for name in (*PREDICTION_FILES, SCORES):
            (self._path.parent / name).unlink(missing_ok=True)

    def add(self, answers: Mapping[AnswerName, Answer]) -> None:
        with writing(self._path), self._path.open("a") as file:
            for (dataset, row, sample), answer in answers.items():
                name = {"dataset": dataset, "row": row, "sample": sample}
                file.write(json.dumps(name | {"tokens": answer.tokens, "logprobs": answer.log_probabilities}) + "\n")


def read_whole_lines(path: Path) -> list[dict[str, Any]]:
    """Reads a file of JSON lines, which may be missing. A line that a kill or a full disk cut short ends it."""
    lines = []
    with suppress(FileNotFoundError, ValueError), path.open("rb") as file:
        for line in file:
            lines.append(json.loads(line))
    return lines
