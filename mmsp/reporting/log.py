"""What the first rank shows and writes while training: the progress bar and `trainer_log.jsonl`."""

import json
import math
import os
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from mmsp.checkpoints.output_dir import LOG_FILE, LOG_STATE_FILE
from mmsp.config.keys import LogKeys
from mmsp.console import printable
from mmsp.errors import writing
from mmsp.reporting.summaries import metrics_of, plot_losses, write_results, write_trainer_state
from mmsp.reporting.trackers import TrackedRun, Tracker, open_trackers

_SHOWN = ("eval_loss", "eval_accuracy", "eval_exact_match", "eval_choice_accuracy")


def is_due(strategy: str, steps: float, step: int, total_steps: int, epoch: float) -> bool:
    """`steps` below 1 is a fraction of all steps."""
    if strategy == "steps":
        return step % (int(steps) if steps >= 1 else math.ceil(steps * total_steps)) == 0
    return strategy == "epoch" and epoch == int(epoch)


class Log:
    """A context manager. On ranks that do not write, it does nothing."""

    def __init__(
        self, keys: LogKeys, folder: Path, total_steps: int, writes: bool, resumed: Path | None, stated: dict[str, Any]
    ) -> None:
        self.keys, self._total_steps, self._writes, self._stated = keys, total_steps, writes, stated
        self._path, self._stack = folder / LOG_FILE, ExitStack()
        state = json.loads((resumed / LOG_STATE_FILE).read_bytes()) if resumed else {}
        self.history: list[dict[str, Any]] = state.get("lines", [])
        self._pending: list[dict[str, float]] = state.get("pending", [])
        self._step, self._tokens, self._loss_sum = (state.get(key, 0) for key in ("step", "tokens", "loss_sum"))
        self._started = time.perf_counter() - state.get("seconds", 0)
        # A checkpoint that is taken to another folder starts a run of its own there.
        is_same_run = resumed is not None and resumed.resolve().parent == folder.resolve()
        self._run_id = state["id"] if is_same_run else os.urandom(8).hex()
        self.best: dict[str, Any] = {}  # The `best_*` fields of `trainer_state.json`.
        self.saved_step = math.inf  # The step whose model the run leaves.
        self._trackers: list[Tracker] = []
        self._console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True, quiet=not writes)
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=self._console, disable=not (writes and self._console.is_terminal))
        self._task = self._bar.add_task("", total=total_steps)

    def __enter__(self) -> "Log":
        if self._writes:
            # Lines from after the checkpoint go, since those steps run again.
            with writing(self._path):
                self._path.write_text("".join(json.dumps(line) + "\n" for line in self.history))
            run = TrackedRun(self._run_id, self._path.parent, self._step, self._stated)
            self._trackers = open_trackers(self.keys, run, self._stack)
        if not self._bar.disable:
            self._stack.enter_context(self._bar)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._stack.close()
        if self._writes and kind is None:
            seconds = time.perf_counter() - self._started
            write_trainer_state(self._path.parent, self.history, self._step, self.best)
            write_results(self._path.parent, self.history, self._step, self._loss_sum, seconds, self.saved_step)
            if self.keys.plot_loss and self.history:
                plot_losses(self._path.parent, self.history)

    def save(self, checkpoint: Path) -> None:
        state = {"lines": self.history, "pending": self._pending, "step": self._step, "tokens": self._tokens}
        state |= {"loss_sum": self._loss_sum, "seconds": time.perf_counter() - self._started, "id": self._run_id}
        (checkpoint / LOG_STATE_FILE).write_text(json.dumps(state))
        write_trainer_state(checkpoint, self.history, self._step, self.best)

    def step(self, step: int, epoch: float, averaged: dict[str, float], latest: dict[str, float]) -> None:
        """A line holds the mean of each of `averaged` since the line before, and `latest` as it is."""
        self._pending.append(averaged)
        self._step, self._loss_sum = step, self._loss_sum + averaged["loss"]
        self._tokens += int(averaged["tokens"])
        progress = self._progress(step, epoch)
        speed = averaged["tokens"] / averaged["step_seconds"]
        status = f"loss {averaged['loss']:.4f}  {speed:,.0f} tokens/s  "
        status += f"busiest expert {averaged['expert_load']:.1f}x  " if "expert_load" in averaged else ""
        status += f"{averaged['mfu']:.0%} of peak  " if "mfu" in averaged else ""
        status += f"{progress['remaining_time']} left"
        self._bar.update(self._task, completed=step, description=status)
        keys, is_last = self.keys, step == self._total_steps
        is_first = step == 1 and keys.logging_first_step
        if is_first or is_last or is_due(keys.logging_strategy, keys.logging_steps, step, self._total_steps, epoch):
            names = dict.fromkeys(name for values in self._pending for name in values)
            means = {name: fmean(values[name] for values in self._pending if name in values) for name in names}
            self._pending.clear()
            self._write(progress | with_derived(means) | latest | {"tokens": round(means["tokens"])})
            if self._bar.disable:
                self._console.print(f"step {step}/{self._total_steps}  {status}")

    def evaluation(self, step: int, epoch: float, metrics: dict[str, float], decisive: str) -> None:
        self._write(self._progress(step, epoch) | metrics)
        shown = (f"{name} {metrics[name]:.4f}" for name in dict.fromkeys([*_SHOWN, decisive]) if name in metrics)
        self._console.print(printable(f"step {step}/{self._total_steps}  {'  '.join(shown)}"))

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
        } | ({"num_input_tokens_seen": self._tokens} if self.keys.include_num_input_tokens_seen else {})

    def _write(self, line: dict[str, Any]) -> None:
        self.history.append(line)
        if self._writes:
            with writing(self._path), self._path.open("a") as file:
                file.write(json.dumps(line) + "\n")
        for track in self._trackers:
            with writing(f"the log of report_to {','.join(self.keys.trackers)}"):
                track(line["current_steps"], metrics_of(line))


def with_derived(metrics: dict[str, float]) -> dict[str, float]:
    """With the metrics that follow from the others."""
    derived = {}
    if "rewards/accuracies" in metrics:
        derived["accuracy"] = metrics["rewards/accuracies"]
    if "rewards/chosen" in metrics and "rewards/rejected" in metrics:
        derived["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
    return metrics | derived
