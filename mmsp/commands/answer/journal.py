"""Writes each finished answer to `mmsp_answers.jsonl`, so that a prediction can go on where it stopped."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmsp.checkpoints.output_dir import ANSWERS_FILE, PREDICTION_FILES
from mmsp.errors import UserError, writing
from mmsp.files import replacing

FORMAT_VERSION = 1
RowName = tuple[str, int]
_PREDICTION_FIELDS = {"prompt", "predict", "label"}


def check_own_predictions(folder: Path) -> None:
    """Refuses a folder whose predictions or scores another program wrote, since a prediction would replace them."""
    predictions, results = (folder / name for name in PREDICTION_FILES)
    found = [path.name for path in (predictions, results) if os.path.lexists(path)]
    if found and not (_has_journal(folder) and _look_like_ours(predictions, results)):
        raise UserError(
            f"{folder} holds {' and '.join(found)}, which mmsp did not write, or not in this form. mmsp never replaces "
            "another program's files. Move them away, or set predict_dir to another folder."
        )


def _has_journal(folder: Path) -> bool:
    """mmsp has always written the journal before the other two files."""
    try:
        with (folder / ANSWERS_FILE).open("rb") as file:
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
    """The file of finished answers. Its first line holds their settings, by the names that a message gives them."""

    def __init__(self, folder: Path, settings: dict[str, Any], may_replace: bool) -> None:
        check_own_predictions(folder)
        self._path = folder / ANSWERS_FILE
        self._settings = json.loads(json.dumps(settings))
        self._lines: list[dict[str, Any]] = []
        # A line that a kill or a full disk cut short ends the file.
        with suppress(FileNotFoundError, ValueError), self._path.open("rb") as file:
            for line in file:
                self._lines.append(json.loads(line))
        first = self._lines.pop(0) if self._lines else {}
        if first.get("version", FORMAT_VERSION) > FORMAT_VERSION:
            raise UserError(f"{self._path} has format version {first['version']}. Upgrade mmsp.")
        changed = [name for name, value in self._settings.items() if first.get("settings", {}).get(name) != value]
        if changed and self._lines and not may_replace:
            raise UserError(
                f"{folder} holds earlier answers, and {' and '.join(changed)} changed since. Set predict_dir to "
                "another folder, or set overwrite_output_dir to replace the answers."
            )
        if changed:
            self._lines = []

    @property
    def answers(self) -> dict[RowName, list[int]]:
        return {(line["dataset"], line["row"]): line["tokens"] for line in self._lines}

    def begin(self) -> None:
        """Call it once the model has loaded. It removes the results, which may be those of other answers."""
        lines = [{"version": FORMAT_VERSION, "settings": self._settings}, *self._lines]
        with replacing(self._path) as partial:
            partial.write_text("".join(json.dumps(line) + "\n" for line in lines))
        for name in PREDICTION_FILES:
            (self._path.parent / name).unlink(missing_ok=True)

    def add(self, answers: Mapping[RowName, list[int]]) -> None:
        lines = [{"dataset": dataset, "row": row, "tokens": tokens} for (dataset, row), tokens in answers.items()]
        with writing(self._path), self._path.open("a") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)
