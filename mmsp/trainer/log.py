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

from mmsp.config.keys import OutputKeys

LOG_FILE = "trainer_log.jsonl"


def is_due(strategy: str, steps: float, step: int, total_steps: int, epoch: float) -> bool:
    """`steps` below 1 is a share of the run."""
    if strategy == "steps":
        return step % (int(steps) if steps >= 1 else math.ceil(steps * total_steps)) == 0
    return strategy == "epoch" and epoch == int(epoch)


class Log:
    """A context manager. On ranks that do not write, it does nothing."""

    def __init__(self, keys: OutputKeys, total_steps: int, writes: bool) -> None:
        self._keys, self._total_steps, self._writes = keys, total_steps, writes
        self._path = Path(keys.output_dir) / LOG_FILE
        self._pending: list[dict[str, float]] = []
        self._tokens, self._started = 0, time.perf_counter()
        self.history: list[dict[str, Any]] = []
        self._console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True, quiet=not writes)
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=self._console, disable=not (writes and self._console.is_terminal))
        self._task = self._bar.add_task("", total=total_steps)

    def __enter__(self) -> "Log":
        if self._writes:
            self._path.write_text("")
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        if self._writes and self._keys.plot_loss and self.history:
            self._plot()

    def step(self, step: int, epoch: float, averaged: dict[str, float], latest: dict[str, float]) -> None:
        """A line holds the mean of each of `averaged` since the line before, and `latest` as it is."""
        self._pending.append(averaged)
        self._tokens += int(averaged["tokens"])
        progress = self._progress(step, epoch)
        speed = averaged["tokens"] / averaged["step_seconds"]
        status = f"loss {averaged['loss']:.4f}  {speed:,.0f} tokens/s  {progress['remaining_time']} left"
        self._bar.update(self._task, completed=step, description=status)
        if step == self._total_steps or is_due("steps", self._keys.logging_steps, step, self._total_steps, epoch):
            names = dict.fromkeys(name for values in self._pending for name in values)
            means = {name: fmean(values[name] for values in self._pending if name in values) for name in names}
            self._pending.clear()
            self._write(progress | _completed(means) | latest | {"tokens": round(means["tokens"])})
            if self._bar.disable:
                self._console.print(f"step {step}/{self._total_steps}  {status}")

    def evaluation(self, step: int, epoch: float, metrics: dict[str, float]) -> None:
        self._write(
            self._progress(step, epoch) | {f"eval_{name}": value for name, value in _completed(metrics).items()}
        )
        self._console.print(f"step {step}/{self._total_steps}  eval_loss {metrics['loss']:.4f}")

    def _progress(self, step: int, epoch: float) -> dict[str, Any]:
        elapsed = time.perf_counter() - self._started
        return {
            "current_steps": step,
            "total_steps": self._total_steps,
            "epoch": epoch,
            "percentage": 100 * step / max(1, self._total_steps),
            "elapsed_time": str(timedelta(seconds=round(elapsed))),
            "remaining_time": str(timedelta(seconds=round(elapsed / max(1, step) * (self._total_steps - step)))),
            "throughput": self._tokens / elapsed,
            "total_tokens": self._tokens,
        }

    def _write(self, line: dict[str, Any]) -> None:
        self.history.append(line)
        if self._writes:
            with self._path.open("a") as file:
                file.write(json.dumps(line) + "\n")

    def _plot(self) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        for name in ("loss", "eval_loss"):
            if points := [(line["current_steps"], line[name]) for line in self.history if name in line]:
                axes.plot(*zip(*points, strict=True), marker=".", markersize=3, label=name)
        axes.set(xlabel="step", ylabel="loss")
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(self._path.with_name("training_loss.png"), dpi=120)


def _completed(metrics: dict[str, float]) -> dict[str, float]:
    """With the metrics that follow from the others."""
    derived = {}
    if "rewards/accuracies" in metrics:
        derived["accuracy"] = metrics["rewards/accuracies"]
    if "rewards/chosen" in metrics and "rewards/rejected" in metrics:
        derived["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
    return metrics | derived
