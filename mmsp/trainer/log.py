"""What the first rank shows and writes while training: the progress bar, `trainer_log.jsonl` and the loss plot."""

import json
import math
import time
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

LOG_FILE = "trainer_log.jsonl"


def interval(steps: float, total_steps: int) -> int:
    """A value below 1 is a share of the run."""
    return int(steps) if steps >= 1 else math.ceil(steps * total_steps)


class Log:
    def __init__(self, folder: Path, total_steps: int, steps_per_epoch: int, logging_steps: float) -> None:
        self._path = folder / LOG_FILE
        self._total_steps, self._steps_per_epoch = total_steps, steps_per_epoch
        self._every = interval(logging_steps, total_steps)
        self._pending: list[dict[str, float]] = []
        self._tokens, self._started = 0, time.perf_counter()
        self.history: list[dict[str, Any]] = []
        self._console = Console(stderr=True, highlight=False)
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=self._console, disable=not self._console.is_terminal)
        self._task = self._bar.add_task("", total=total_steps)

    def __enter__(self) -> "Log":
        self._path.write_text("")
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def step(self, step: int, averaged: dict[str, float], latest: dict[str, float]) -> None:
        """A line holds the mean of each of `averaged` since the line before, and `latest` as it is."""
        self._pending.append(averaged)
        self._tokens += int(averaged["tokens"])
        elapsed = time.perf_counter() - self._started
        left = timedelta(seconds=round(elapsed / step * (self._total_steps - step)))
        speed = averaged["tokens"] / averaged["step_seconds"]
        status = f"loss {averaged['loss']:.4f}  {speed:,.0f} tokens/s  {left} left"
        self._bar.update(self._task, completed=step, description=status)
        if step % self._every and step < self._total_steps:
            return
        means = {key: fmean(values[key] for values in self._pending) for key in averaged}
        self._pending.clear()
        self._write(
            {"current_steps": step, "total_steps": self._total_steps}
            | means
            | latest
            | {
                "tokens": round(means["tokens"]),
                "epoch": step / self._steps_per_epoch,
                "percentage": 100 * step / self._total_steps,
                "elapsed_time": str(timedelta(seconds=round(elapsed))),
                "remaining_time": str(left),
                "throughput": self._tokens / elapsed,
                "total_tokens": self._tokens,
            }
        )
        if self._bar.disable:
            self._console.print(f"step {step}/{self._total_steps}  {status}", soft_wrap=True)

    def _write(self, line: dict[str, Any]) -> None:
        self.history.append(line)
        with self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def plot(self) -> None:
        from matplotlib.figure import Figure

        lines = [line for line in self.history if "loss" in line]
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot([line["current_steps"] for line in lines], [line["loss"] for line in lines], marker=".", markersize=3)
        axes.set(xlabel="step", ylabel="loss")
        axes.grid(alpha=0.3)
        figure.savefig(self._path.with_name("training_loss.png"), dpi=120)
