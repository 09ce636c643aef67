"""`mmsp_answers.jsonl`: each answer as soon as it is finished, so that a prediction can go on where it stopped."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmsp.checkpoints.output_dir import ANSWERS_FILE, PREDICTION_FILES
from mmsp.errors import UserError, writing

FORMAT_VERSION = 1
RowName = tuple[str, int]


class Journal:
    """Its first line holds all that the answers depend on, by the names that a message gives them."""

    def __init__(self, folder: Path, settings: dict[str, Any], may_replace: bool) -> None:
        self._path, self._settings = folder / ANSWERS_FILE, json.loads(json.dumps(settings))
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
        """Once the model has loaded. Results go, since they may be those of other answers."""
        lines = [{"version": FORMAT_VERSION, "settings": self._settings}, *self._lines]
        with writing(self._path):
            partial = self._path.with_suffix(".partial")
            partial.write_text("".join(json.dumps(line) + "\n" for line in lines))
            partial.replace(self._path)
            for name in PREDICTION_FILES:
                (self._path.parent / name).unlink(missing_ok=True)

    def add(self, answers: Mapping[RowName, list[int]]) -> None:
        lines = [{"dataset": dataset, "row": row, "tokens": tokens} for (dataset, row), tokens in answers.items()]
        with writing(self._path), self._path.open("a") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)
