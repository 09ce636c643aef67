"""Holds the cost model to real CPU ranks."""

import tempfile
from pathlib import Path
from statistics import median

import numpy as np

from harness.common import make_clip, make_dataset, make_model, python, question, train
from harness.figures import record
from mmsp.commands.plan.estimate import forecast
from mmsp.config import load_config

SECONDS = (12, 24)  # Of video. The calibration runs 2,048 tokens a rank, which neither of them gives.
TURNS = 3


def compare(keys: dict, profile: Path) -> dict[str, float]:
    log = train(keys, 2)
    config = load_config(**{key: str(value) for key, value in keys.items()}, cost_profile=str(profile), world_size=2)
    facts = forecast(config).facts
    return {
        "tokens": log[0]["tokens"],
        "error": facts["step_seconds"]["2"] / median(line["step_seconds"] for line in log[1:]) - 1,
    }


def accuracy(folder: Path, model: dict) -> None:
    flags, keys = (
        [f"{key}={value}" for key, value in model.items()],
        model | {"sequence_parallel_size": 2, "max_steps": 3},
    )
    cases = [make_dataset(folder, f"clip{n}", [question(make_clip(folder / f"{n}.mp4", n))]) | keys for n in SECONDS]
    turns = []
    for _ in range(TURNS):
        python("-m", "mmsp.plan", *flags, "calibrate=true", f"plan_dir={folder}", NPROC_PER_NODE=2, OMP_NUM_THREADS=1)
        turns.append([compare(case, folder / "profile.json") for case in cases])
    figures = []
    for runs in zip(*turns, strict=True):
        low, middle, high = np.percentile([run["error"] for run in runs], (0, 50, 100))
        figures.append(f"{middle:+.0%} at {runs[0]['tokens']:,} tokens ({low:+.0%} to {high:+.0%})")
    record("Error of the predicted step time", ", ".join(figures))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        accuracy(Path(scratch), {"model_name_or_path": make_model(Path(scratch)), "finetuning_type": "full"})
