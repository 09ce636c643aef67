"""Checks that a change leaves the losses as they are, and gives its step times as a ratio to an earlier commit's.

usage: python benchmarks/against_commit.py COMMIT
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.common import make_model, preference, question
from harness.race import Contender, ours, race, ratio, videos

ROOT = Path(__file__).parents[1]


def from_source(source: Path, keys: dict) -> Contender:
    contender = ours(keys)
    path = os.pathsep.join(str(source / part) for part in ("", "models", "processors"))
    # Without the second variable, the current folder's code would come first.
    return contender._replace(environment={**contender.environment, "PYTHONPATH": path, "PYTHONSAFEPATH": 1})


def main(folder: Path, commit: str) -> None:
    earlier = folder / "earlier"
    earlier.mkdir()
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, capture_output=True)
    subprocess.run(["tar", "-x"], cwd=earlier, input=archive.stdout, check=True)
    model = {"model_name_or_path": make_model(folder)}
    questions = videos(folder, "questions", lambda clip: [question(clip)]) | model
    pairs = videos(folder, "pairs", lambda clip: [preference(clip)]) | model
    cases = {
        "Full SFT": questions,
        "LoRA DPO": pairs | {"stage": "dpo", "finetuning_type": "lora"},
    }
    for name, keys in cases.items():
        times = race({"now": from_source(ROOT, keys), commit: from_source(earlier, keys)}, same_losses=True)
        print(f"{name}: the same losses, in {ratio(times['now'], times[commit])} of the time.", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1])
