"""Runs the examples that learn on a CPU, and reads their scores."""

import json
from pathlib import Path
from typing import Any

from harness.common import python

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def train(*arguments: Any, folder: str) -> list[dict[str, Any]]:
    python("-m", "mmsp.train", *arguments, f"output_dir={folder}", "plot_loss=false", "save_strategy=no")
    return [json.loads(line) for line in Path(folder, "trainer_log.jsonl").read_text().splitlines()]


def curve(log: list[dict[str, Any]], name: str) -> tuple[list[int], list[float]]:
    lines = [line for line in log if name in line]
    return [line["current_steps"] for line in lines], [line[name] for line in lines]


def before_and_after(log: list[dict[str, Any]], name: str) -> str:
    steps, scores = curve(log, name)
    return f"{scores[0]:.2f} | {scores[-1]:.2f} after {steps[-1]} steps and {log[-1]['elapsed_time']}"
