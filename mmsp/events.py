"""What `mmsp.api` hands to a Python program: the events of a run, and the outcome of a run or a prediction."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Event:
    kind: str  # It is "log", "evaluation" or "checkpoint".
    step: int
    metrics: dict[str, float] = field(default_factory=dict)  # A line of the log, under the names of `transformers`.
    folder: Path | None = None  # A checkpoint's folder.


@dataclass(frozen=True)
class TrainResult:
    folder: Path  # It holds the trained model.
    metrics: dict[str, float]  # Those of training, of the saved model's evaluation, and of any prediction.
    best_checkpoint: Path | None
    log: list[dict[str, float]] = field(default_factory=list, repr=False)  # Each line has its `step`.


@dataclass(frozen=True)
class PredictResult:
    folder: Path
    metrics: dict[str, float]
    answers: list[dict[str, Any]] = field(default_factory=list, repr=False)  # The lines of the file of answers.
