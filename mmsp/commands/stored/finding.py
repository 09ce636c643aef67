"""Finds the answers in a folder that a user names: those of a prediction, and those of a run's evaluations."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mmsp.checkpoints.output_dir import ANSWERS_FILE
from mmsp.scoring.answers import Line
from mmsp.scoring.folder import ANSWERS, EVALUATIONS, evaluation_folder, evaluations_in, read_lines, read_results


@dataclass(frozen=True)
class StoredAnswers:
    file: Path

    @property
    def folder(self) -> Path:
        return self.file.parent

    @cached_property
    def lines(self) -> list[Line]:
        return read_lines(self.file)

    @cached_property
    def results(self) -> dict[str, Any]:
        """The content of `mmsp_scores.json`, which is empty unless that describes this file."""
        has_rows = self.file.name == ANSWERS and "row" in self.lines[0]
        return read_results(self.folder) if has_rows else {}

    @property
    def is_own(self) -> bool:
        """Whether mmsp has written the file, and so may add scores to it."""
        has_journal = self.file.name == ANSWERS and (self.folder / ANSWERS_FILE).exists()
        return bool(self.results) or (has_journal and "row" in self.lines[0])

    @property
    def step(self) -> int | None:
        """The step of the run at which these answers were given, or None for a prediction."""
        return self.results.get("model", {}).get("step")

    @property
    def each_dataset(self) -> bool:
        return self.results.get("settings", {}).get("eval_on_each_dataset", False)


def find_prediction(path: Path) -> StoredAnswers | None:
    """`path` is a file of answers, or its folder. A checkpoint without one stands for the evaluation at its step."""
    file = path if path.is_file() else path / ANSWERS
    checkpoint = re.fullmatch(r"checkpoint-(\d+)", path.name)
    if checkpoint and not file.is_file():
        file = evaluation_folder(path.parent / EVALUATIONS, int(checkpoint[1])) / ANSWERS
    return StoredAnswers(file) if file.is_file() else None


def find_evaluations(path: Path) -> dict[int, StoredAnswers]:
    """`path` is a run's folder, or the folder of its evaluations."""
    folders = evaluations_in(path if path.name == EVALUATIONS else path / EVALUATIONS)
    return {step: StoredAnswers(folder / ANSWERS) for step, folder in folders.items() if (folder / ANSWERS).is_file()}
