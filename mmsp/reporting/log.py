"""Keeps a run's log: the line that the first rank shows for a step, and `trainer_log.jsonl`."""

import json
import math
import os
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from mmsp.checkpoints.output_dir import LOG_FILE, LOG_STATE_FILE
from mmsp.config.keys import LogKeys
from mmsp.errors import writing
from mmsp.files import write_json
from mmsp.progress import report
from mmsp.reporting.summaries import metrics_of, plot_losses, write_results, write_trainer_state
from mmsp.reporting.trackers import TrackedRun, Tracker, open_trackers

# A step's line shows those of these that its stage has, in these formats.
_SHOWN_IN_STEPS = {
    "loss": "loss {:.4f}",
    "reward": "reward {:.3f}",
    "completions/mean_length": "length {:.0f}",
    "accuracy": "accuracy {:.2f}",
    "rewards/margins": "margin {:.3f}",
    "kl": "kl {:.3f}",
    "teacher_kl": "teacher kl {:.3f}",
    "grad_norm": "grad norm {:.3g}",
    "lr": "lr {:.2e}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "expert_load": "busiest expert {:.1f}x",
    "mfu": "{:.0%} of peak",
}


def is_due(strategy: str, steps: float, step: int, total_steps: int, epoch: float) -> bool:
    """Whether it is time to log, evaluate or save after this step. `steps` below 1 is a fraction of all steps."""
    if strategy == "steps":
        interval = int(steps) if steps >= 1 else math.ceil(steps * total_steps)
        return step % interval == 0
    return strategy == "epoch" and epoch == int(epoch)


class Log:
    """Collects a run's metrics, as a context manager. Only the rank that `writes` shows or writes anything."""

    def __init__(
        self, keys: LogKeys, folder: Path, total_steps: int, writes: bool, resumed: Path | None, stated: dict[str, Any]
    ) -> None:
        """`resumed` is the checkpoint that the run goes on from, and `stated` holds the keys that its config sets."""
        self.keys = keys
        self.best: dict[str, Any] = {}  # The `best_*` fields of `trainer_state.json`.
        self.saved_step = math.inf  # The step whose model the run leaves.
        self.time_left = ""
        self._folder = folder
        self._path = folder / LOG_FILE
        self._total_steps = total_steps
        self._writes = writes
        self._stated = stated
        self._stack = ExitStack()
        self._trackers: list[Tracker] = []

        state = json.loads((resumed / LOG_STATE_FILE).read_bytes()) if resumed else {}
        self.history: list[dict[str, Any]] = state.get("lines", [])
        self._pending: list[dict[str, float]] = state.get("pending", [])  # The steps since the last line.
        self._step = state.get("step", 0)
        self._tokens = state.get("tokens", 0)
        self._loss_sum = state.get("loss_sum", 0)
        self._started = time.perf_counter() - state.get("seconds", 0)
        # A checkpoint that is taken to another folder starts a run of its own there.
        is_same_run = resumed is not None and resumed.resolve().parent == folder.resolve()
        self._run_id = state["id"] if is_same_run else os.urandom(8).hex()

    def __enter__(self) -> "Log":
        if self._writes:
            # Lines from after the checkpoint are dropped, since those steps run again.
            with writing(self._path):
                self._path.write_text("".join(json.dumps(line) + "\n" for line in self.history))
            run = TrackedRun(self._run_id, self._folder, self._step, self._stated)
            self._trackers = open_trackers(self.keys, run, self._stack)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def write_summaries(self) -> None:
        seconds = time.perf_counter() - self._started
        write_trainer_state(self._folder, self.history, self._step, self.best)
        write_results(self._folder, self.history, self._step, self._loss_sum, seconds, self.saved_step)

    def plot(self) -> None:
        if self.keys.plot_loss and self.history:
            plot_losses(self._folder, self.history)

    def has_evaluation(self, step: int) -> bool:
        return any(line["current_steps"] == step and "eval_loss" in line for line in self.history)

    def save(self, checkpoint: Path) -> None:
        state = {
            "lines": self.history,
            "pending": self._pending,
            "step": self._step,
            "tokens": self._tokens,
            "loss_sum": self._loss_sum,
            "seconds": time.perf_counter() - self._started,
            "id": self._run_id,
        }
        write_json(checkpoint / LOG_STATE_FILE, state)
        write_trainer_state(checkpoint, self.history, self._step, self.best)

    def step(self, step: int, epoch: float, averaged: dict[str, float], latest: dict[str, float]) -> None:
        """Notes a step. A line holds the mean of each of `averaged` since the line before, and `latest` as it is."""
        self._pending.append(averaged)
        self._step = step
        self._loss_sum += averaged["loss"]
        self._tokens += int(averaged["tokens"])
        progress = self._progress(step, epoch)
        self.time_left = f"{progress['remaining_time']} left"
        if not self._is_line_due(step, epoch):
            return

        means = _means(self._pending)
        self._pending.clear()
        line = progress | with_derived(means) | latest | {"tokens": round(means["tokens"])}
        self._write(line)
        values = line | {"tokens_per_second": means["tokens"] / means["step_seconds"]}
        shown = [form.format(values[name]) for name, form in _SHOWN_IN_STEPS.items() if name in values]
        self._show(step, [*shown, self.time_left])

    def evaluation(self, step: int, epoch: float, metrics: dict[str, float], shown: list[str]) -> None:
        self._write(self._progress(step, epoch) | metrics)
        self._show(step, [f"{name} {metrics[name]:.4f}" for name in shown])

    def _is_line_due(self, step: int, epoch: float) -> bool:
        keys = self.keys
        if step == self._total_steps or (step == 1 and keys.logging_first_step):
            return True
        return is_due(keys.logging_strategy, keys.logging_steps, step, self._total_steps, epoch)

    def _show(self, step: int, parts: list[str]) -> None:
        if self._writes:
            report("  ".join([f"step {step}/{self._total_steps}", *parts]))

    def _progress(self, step: int, epoch: float) -> dict[str, Any]:
        """Returns the fields that every line has, under LLaMA-Factory's names."""
        elapsed = time.perf_counter() - self._started
        remaining = elapsed / max(1, step) * (self._total_steps - step)
        progress = {
            "current_steps": step,
            "total_steps": self._total_steps,
            "epoch": epoch,
            "percentage": 100 * step / max(1, self._total_steps),
            "elapsed_time": str(timedelta(seconds=round(elapsed))),
            "remaining_time": str(timedelta(seconds=round(remaining))),
            "throughput": self._tokens / elapsed,
            "total_tokens": self._tokens,
        }
        if self.keys.include_num_input_tokens_seen:
            progress["num_input_tokens_seen"] = self._tokens
        return progress

    def _write(self, line: dict[str, Any]) -> None:
        self.history.append(line)
        if self._writes:
            with writing(self._path), self._path.open("a") as file:
                file.write(json.dumps(line) + "\n")
        for track in self._trackers:
            track(line["current_steps"], metrics_of(line))


def _means(steps: list[dict[str, float]]) -> dict[str, float]:
    """Returns each metric's mean over the steps that have it."""
    names = dict.fromkeys(name for metrics in steps for name in metrics)
    return {name: fmean(metrics[name] for metrics in steps if name in metrics) for name in names}


def with_derived(metrics: dict[str, float]) -> dict[str, float]:
    """Returns the metrics together with those that follow from them."""
    derived = {}
    if "rewards/accuracies" in metrics:
        derived["accuracy"] = metrics["rewards/accuracies"]
    if "rewards/chosen" in metrics and "rewards/rejected" in metrics:
        derived["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
    return metrics | derived
