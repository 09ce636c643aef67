"""What the first rank shows and writes while training: a line for each step, and `trainer_log.jsonl`."""

import json
import math
import os
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from mmsp.checkpoints.output_dir import LOG_FILE, LOG_STATE_FILE, write_json
from mmsp.config.keys import LogKeys
from mmsp.errors import writing
from mmsp.progress import report
from mmsp.reporting.summaries import metrics_of, plot_losses, write_results, write_trainer_state
from mmsp.reporting.trackers import TrackedRun, Tracker, open_trackers

_SHOWN = ("eval_loss", "eval_accuracy", "eval_exact_match", "eval_choice_accuracy")
# A step's line shows those of these that its stage has, in these formats.
_SHOWN_IN_STEPS = {
    "loss": "loss {:.4f}",
    "accuracy": "accuracy {:.2f}",
    "rewards/margins": "margin {:.3f}",
    "kl": "kl {:.3f}",
    "grad_norm": "grad norm {:.3g}",
    "lr": "lr {:.2e}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "expert_load": "busiest expert {:.1f}x",
    "mfu": "{:.0%} of peak",
}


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
        self.time_left = ""

    def __enter__(self) -> "Log":
        if self._writes:
            # Lines from after the checkpoint go, since those steps run again.
            with writing(self._path):
                self._path.write_text("".join(json.dumps(line) + "\n" for line in self.history))
            run = TrackedRun(self._run_id, self._path.parent, self._step, self._stated)
            self._trackers = open_trackers(self.keys, run, self._stack)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def write_summaries(self) -> None:
        seconds = time.perf_counter() - self._started
        write_trainer_state(self._path.parent, self.history, self._step, self.best)
        write_results(self._path.parent, self.history, self._step, self._loss_sum, seconds, self.saved_step)

    def plot(self) -> None:
        if self.keys.plot_loss and self.history:
            plot_losses(self._path.parent, self.history)

    def has_evaluation(self, step: int) -> bool:
        return any(line["current_steps"] == step and "eval_loss" in line for line in self.history)

    def save(self, checkpoint: Path) -> None:
        state = {"lines": self.history, "pending": self._pending, "step": self._step, "tokens": self._tokens}
        state |= {"loss_sum": self._loss_sum, "seconds": time.perf_counter() - self._started, "id": self._run_id}
        write_json(checkpoint / LOG_STATE_FILE, state)
        write_trainer_state(checkpoint, self.history, self._step, self.best)

    def step(self, step: int, epoch: float, averaged: dict[str, float], latest: dict[str, float]) -> None:
        """A line holds the mean of each of `averaged` since the line before, and `latest` as it is."""
        self._pending.append(averaged)
        self._step, self._loss_sum = step, self._loss_sum + averaged["loss"]
        self._tokens += int(averaged["tokens"])
        progress = self._progress(step, epoch)
        self.time_left = f"{progress['remaining_time']} left"
        keys, is_last = self.keys, step == self._total_steps
        is_first = step == 1 and keys.logging_first_step
        if is_first or is_last or is_due(keys.logging_strategy, keys.logging_steps, step, self._total_steps, epoch):
            names = dict.fromkeys(name for values in self._pending for name in values)
            means = {name: fmean(values[name] for values in self._pending if name in values) for name in names}
            self._pending.clear()
            line = progress | with_derived(means) | latest | {"tokens": round(means["tokens"])}
            self._write(line)
            values = line | {"tokens_per_second": means["tokens"] / means["step_seconds"]}
            shown = [form.format(values[name]) for name, form in _SHOWN_IN_STEPS.items() if name in values]
            self._show(step, [*shown, self.time_left])

    def evaluation(self, step: int, epoch: float, metrics: dict[str, float], decisive: str) -> None:
        self._write(self._progress(step, epoch) | metrics)
        names = [name for name in dict.fromkeys([*_SHOWN, decisive]) if name in metrics]
        self._show(step, [f"{name} {metrics[name]:.4f}" for name in names])

    def _show(self, step: int, parts: list[str]) -> None:
        if self._writes:
            report("  ".join([f"step {step}/{self._total_steps}", *parts]))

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
            track(line["current_steps"], metrics_of(line))


def with_derived(metrics: dict[str, float]) -> dict[str, float]:
    """With the metrics that follow from the others."""
    derived = {}
    if "rewards/accuracies" in metrics:
        derived["accuracy"] = metrics["rewards/accuracies"]
    if "rewards/chosen" in metrics and "rewards/rejected" in metrics:
        derived["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
    return metrics | derived
