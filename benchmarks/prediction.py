"""Holds the cost and memory models to real CPU ranks, and times `auto` on long-tailed data over a slowed link."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from harness.common import count_only_live_tensors, make_clip, make_dataset, make_model, python, question, train
from harness.figures import record
from mmsp.config import load_config
from mmsp.forecast.estimate import forecast

# On these cores, this is to compute what a link between nodes is to a GPU's: about 20,000 FLOPs a byte.
SLOW_BYTES_PER_SECOND = 4e6
SECONDS = (28, 64)  # Of video. The calibration runs 2,048 tokens a rank, which neither of them gives.
TURNS = 3


def slowed_rank(arguments: list[str]) -> None:
    """`mmsp.train`, with each of attention's transfers lasting as long as it would on the slow link."""
    from mmsp import train as command
    from mmsp.distributed.world import World

    class Delay:
        def __init__(self, seconds: float) -> None:
            self._end = time.monotonic() + seconds

        def wait(self) -> None:
            time.sleep(max(0.0, self._end - time.monotonic()))

    def exchange(self, sends, receives, real=World.exchange):
        transfer = real(self, sends, receives)
        seconds = max(sum(tensor.nbytes for _, tensor in side) for side in (sends, receives)) / SLOW_BYTES_PER_SECOND
        return type(transfer)([*transfer.works, Delay(seconds)], sends, receives)

    World.exchange = exchange
    sys.exit(command.main(arguments))


def compare(keys: dict, profile: Path) -> dict[str, float]:
    log = train(keys, 2)
    config = load_config(**{key: str(value) for key, value in keys.items()}, cost_profile=str(profile), world_size=2)
    facts = forecast(config).facts
    parts = facts["memory_bytes"]
    return {
        "tokens": log[0]["tokens"],
        "error": facts["step_seconds"]["2"] / median(line["step_seconds"] for line in log[1:]) - 1,
        "measured": log[-1]["peak_memory_bytes"],
        "predicted": sum(parts.values()) - parts["media"] + facts["host_memory_bytes"],  # Here the host is the device.
    }


def accuracy(folder: Path, model: dict) -> None:
    count_only_live_tensors()
    flags, keys = (
        [f"{key}={value}" for key, value in model.items()],
        model | {"sequence_parallel_size": 2, "max_steps": 4},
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
    predicted, measured = (median(long[key] - short[key] for short, long in turns) for key in ("predicted", "measured"))
    record("Error of the predicted memory growth", f"{predicted / measured - 1:+.0%}")


def slow_link(folder: Path, model: dict) -> None:
    lengths = [1500, *np.random.default_rng(0).lognormal(4.6, 0.7, 47).astype(int)]
    rows = [
        {"messages": [{"role": "user", "content": "x" * n}, {"role": "assistant", "content": "Yes."}]} for n in lengths
    ]
    profile = json.loads((folder / "profile.json").read_text()) | {"bytes_in_node": SLOW_BYTES_PER_SECOND}
    (folder / "slow.json").write_text(json.dumps(profile))
    keys = make_dataset(folder, "tail", rows) | model | {"max_tokens_per_rank": 1000}
    keys |= {"engine": "replicated", "cost_profile": folder / "slow.json", "sequence_parallel_mode": "ulysses"}
    seconds = {}
    for sp_size in (2, "auto"):
        flags = [
            f"{key}={value}"
            for key, value in (
                keys | {"sequence_parallel_size": sp_size, "max_steps": 1, "output_dir": folder / str(sp_size)}
            ).items()
        ]
        python(
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
            __file__,
            *flags,
            OMP_NUM_THREADS=1,
        )
        seconds[sp_size] = json.loads((folder / f"{sp_size}/trainer_log.jsonl").read_text())["step_seconds"]
    record("`auto` against a fixed size of 2, Ulysses on a slowed link", f"{seconds[2] / seconds['auto']:.2f}x")


if __name__ == "__main__":
    if "RANK" in os.environ:
        slowed_rank(sys.argv[1:])
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"model_name_or_path": make_model(Path(scratch)), "finetuning_type": "full"}
        accuracy(Path(scratch), settings)
        slow_link(Path(scratch), settings)
