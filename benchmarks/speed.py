"""Step times of two CPU ranks, in fp32, against one rank and against unmodified `transformers` with two threads.

usage: python benchmarks/speed.py [REPEATS]
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from harness.common import (
    SHAPE,
    STEPS,
    TOKENS,
    baseline_seconds,
    make_clip,
    make_dataset,
    make_model,
    preference,
    python,
    question,
    race,
    six_questions,
    step_seconds,
)
from harness.figures import record

_MATMULS = """
import time, torch
a, b, out = torch.randn(4096, 2048), torch.randn(2048, 2048), torch.empty(4096, 2048)
for _ in range(30):
    started = time.perf_counter(); torch.mm(a, b, out=out); print(2 * 4096 * 2048**2 / (time.perf_counter() - started))
"""


def flops(layers: int, trimmed: bool = True) -> float:
    """That mmsp executes on the 8k-token video. `trimmed` leaves out the last layer from its attention on."""
    hidden, width = SHAPE.hidden, SHAPE.tower_hidden
    before = 5 * hidden * (hidden + 2 * hidden // SHAPE.heads * SHAPE.kv_heads)
    after = 4 * hidden**2 + 11 * hidden * SHAPE.mlp + 7 * hidden * TOKENS / 2
    tower = SHAPE.tower_blocks * (4 * width**2 + 3 * width * SHAPE.tower_mlp) + width * (1176 + 4 * width + hidden)
    return 2 * TOKENS * (layers * before + (layers - trimmed) * after) + 2 * 4 * 8192 * tower


def describe(gain: float) -> str:
    deep = flops(4) / flops(4, False) / (flops(28) / flops(28, False))
    return f"{gain:.2f}x; about {gain * deep:.1f}x at 28 layers"


def against_baseline(name: str, keys: dict, steps: int = 2) -> None:
    times = race({"two": partial(step_seconds, keys, 2), "baseline": partial(baseline_seconds, keys, steps)}, 1)
    record(f"{name}, against the baseline", describe(times["baseline"] / times["two"]))


def main(folder: Path, repeats: int = 2) -> None:
    clip, model = make_clip(folder / "clip.mp4", 64), {"model_name_or_path": make_model(folder)}
    sft = make_dataset(folder, "sft", [question(clip)]) | model
    rates: list[float] = []

    def two_ranks() -> list[float]:
        """With the matmul's rate taken just before and after."""
        rates.extend(map(float, python("-c", _MATMULS, OMP_NUM_THREADS=2).split()))
        seconds = step_seconds(sft, 2)
        rates.extend(map(float, python("-c", _MATMULS, OMP_NUM_THREADS=2).split()))
        return seconds

    times = race(
        {"one": partial(step_seconds, sft, 1), "two": two_ranks, "baseline": partial(baseline_seconds, sft)}, repeats
    )
    record("SFT on an 8k-token video, against one rank", f"{times['one'] / times['two']:.2f}x")
    record("SFT on that video, against the baseline", describe(times["baseline"] / times["two"]))
    rate = flops(4) / times["two"]
    record("Share of the matmul peak", f"{rate / max(rates):.0%}; of the median matmul {rate / median(rates):.0%}")

    # The reference's pass leaves the tower's features in the cache, also in a run of one epoch.
    pair = make_dataset(folder, "pair", [preference(clip)]) | {"stage": "dpo", "feature_cache_gb": 1}
    six = make_dataset(folder, "six", six_questions(make_clip(folder / "half.mp4", 32))) | {"group_by_media": True}
    lengths = np.random.default_rng(0).lognormal(5.2, 1.0, 8).astype(int).clip(max=990)
    texts = [
        {"messages": [{"role": "user", "content": "x" * n}, {"role": "assistant", "content": "Yes."}]} for n in lengths
    ]
    tail = make_dataset(folder, "tail", texts) | {"cutoff_len": 1024}
    against_baseline("DPO on that video", pair | model, STEPS)
    against_baseline("Six questions on a 4k-token video", six | model)
    against_baseline("Long-tailed text", tail | model)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *map(int, sys.argv[1:]))
