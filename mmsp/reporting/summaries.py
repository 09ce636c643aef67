"""Writes the files that sum a log up, as `transformers`' Trainer and LLaMA-Factory do."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmsp.checkpoints.output_dir import PLOT_FILE, STATE_FILE
from mmsp.errors import writing
from mmsp.files import write_json

Lines = Sequence[dict[str, Any]]
_PROGRESS = ("current_steps", "total_steps", "percentage", "elapsed_time", "remaining_time")
_RENAMED = {"lr": "learning_rate"}


def metrics_of(line: dict[str, Any]) -> dict[str, float]:
    """Returns a line of the log without its progress, and under the names that `transformers` uses."""
    return {_RENAMED.get(key, key): value for key, value in line.items() if key not in _PROGRESS}


def _tokens_seen(line: dict[str, Any]) -> dict[str, int]:
    return {key: value for key, value in line.items() if key == "num_input_tokens_seen"}


def write_trainer_state(folder: Path, lines: Lines, step: int, best: dict[str, Any]) -> None:
    last = lines[-1] if lines else {}
    state = {"global_step": step, "max_steps": last.get("total_steps"), "epoch": last.get("epoch")}
    state |= _tokens_seen(last)
    history = [metrics_of(line) | {"step": line["current_steps"]} for line in lines]
    write_json(folder / STATE_FILE, state | best | {"log_history": history})


def write_results(folder: Path, lines: Lines, steps: int, loss_sum: float, seconds: float, saved_step: float) -> None:
    """Writes the results of training, and those of the last evaluation up to the step whose model the run leaves."""
    results: dict[str, dict[str, float]] = {}
    for line in lines:
        if "loss" in line:
            results["train"] = {
                "epoch": line["epoch"],
                "total_tokens": line["total_tokens"],
                "train_runtime": seconds,
                "train_loss": loss_sum / steps,
                "train_steps_per_second": steps / seconds,
                **_tokens_seen(line),
            }
        elif line["current_steps"] <= saved_step:
            results["eval"] = {key: value for key, value in line.items() if key.startswith(("eval_", "epoch"))}
    results["all"] = results.get("train", {}) | results.get("eval", {})
    for name, values in results.items():
        write_json(folder / f"{name}_results.json", values)


def plot_losses(folder: Path, lines: Lines) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name in ("loss", "eval_loss"):
        steps = [line["current_steps"] for line in lines if name in line]
        losses = [line[name] for line in lines if name in line]
        if steps:
            axes.plot(steps, losses, marker=".", markersize=3, label=name)
    axes.set(xlabel="step", ylabel="loss")
    axes.grid(alpha=0.3)
    axes.legend()
    with writing(folder / PLOT_FILE):
        figure.savefig(folder / PLOT_FILE, dpi=120)
