"""Qwen3.5-9B's proportions at full depth: step times, memory and traffic. CPU ranks, fp32.

usage: python benchmarks/linear_attention.py [speed] [memory] [traffic]
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

from harness.common import (
    count_only_live_tensors,
    make_clip,
    make_dataset,
    make_model,
    preference,
    question,
    train,
)
from harness.figures import record
from harness.race import ours, race, ratio, stock, videos
from mmsp.attention.linear.recurrence import Recurrence
from mmsp.attention.modes.base import Group
from mmsp.distributed.world import Transfer
from mmsp.sharding.layout import count_tokens, deal
from mmsp_models.layers.operators import convolve
from mmsp_models.sizes import DeltaHeads, Shape
from mmsp_processors.samples.sample import Segment

SHAPE = Shape(
    256, 4, 1, 768, 32, 15520, tower_hidden=72, tower_heads=1, tower_mlp=272, tower_blocks=27, delta_heads=(4, 8)
)


def speed(folder: Path, model: dict) -> None:
    """On the CPU, `transformers` runs the recurrence in its plain torch fallback."""
    sft = videos(folder, "sft", lambda clip: [question(clip)]) | model
    times = race({"two": ours(sft), "one": ours(sft, 1), "stock": stock(sft)}, steps=3)
    record("Qwen3.5-9B, full SFT", ratio(times["stock"], times["two"]))
    record("Qwen3.5-9B, two ranks against one", ratio(times["one"], times["two"]))
    pairs = videos(folder, "pairs", lambda clip: [preference(clip)]) | model | {"stage": "dpo", "feature_cache_gb": 1}
    times = race({"two": ours(pairs), "stock": stock(pairs)}, steps=3, same_tokens=False)
    record("Qwen3.5-9B, DPO", ratio(times["stock"], times["two"]))


def memory(folder: Path, model: dict) -> None:
    """From 11k to 16k tokens, where even a quarter is longer than a tile, whose memory no longer grows."""
    count_only_live_tensors()
    clips = [make_clip(folder / f"{seconds}.mp4", seconds) for seconds in (98, 144)]
    cases = [
        make_dataset(folder, Path(clip).stem, [question(clip)])
        | model
        | {"max_steps": 1, "optim": "sgd", "full_recomputation": True}
        for clip in clips
    ]

    def growth(ranks: int) -> float:
        short, long = (train(keys, ranks)[0] for keys in cases)
        return (long["peak_memory_bytes"] - short["peak_memory_bytes"]) / (long["tokens"] - short["tokens"]) / 1024

    one, two, four = map(growth, (1, 2, 4))
    record(
        "Qwen3.5-9B: memory growth on each of 2 and 4 ranks, against one rank",
        f"{two / one:.2f} and {four / one:.2f} of {one:.0f} KiB a token",
    )


def sent_bytes(tokens: int, rank: int) -> int:
    """The real code, on tensors without values, with a kernel that only has the right shapes."""
    heads, segments, sent = DeltaHeads(16, 32, 128, 128, 4), [Segment(0, tokens)], []

    def exchange(sends, receives) -> Transfer:
        sent.extend(tensor.nbytes for _, tensor in sends)
        return Transfer((), sends, receives)

    def kernel(q, k, v, g, beta, states, lengths):
        return v * (g * beta)[..., None].to(v.dtype), states * 1

    world, layout = SimpleNamespace(rank=rank, device=torch.device("cpu"), exchange=exchange), deal(segments, 8)
    with torch._subclasses.FakeTensorMode(), torch.no_grad():
        recurrence, rows = (
            Recurrence(Group(segments, layout, range(8), world, None, kernel), heads),
            count_tokens(layout[rank]),
        )
        inputs = [
            torch.empty(shape, dtype=torch.bfloat16) for shape in ((rows, 8192), (rows, 32), (rows, 32), (8192, 1, 4))
        ]
        out, _, saved = recurrence.forward(partial(convolve, fused=False), *inputs, None)
        recurrence.backward(partial(convolve, fused=False), out, inputs, saved)
    return sum(sent)


def traffic(folder: Path, model: dict) -> None:
    DeltaHeads.tile_rows = lambda self, on_cpu: 8192  # A GPU's.
    figures = [f"{max(sent_bytes(n << 10, rank) for rank in (0, 3, 7)) / 1e6:.1f} MB at {n}k tokens" for n in (8, 1024)]
    record("Counted: what the busiest rank of 8 sends in one of the real 9B's linear layers", ", ".join(figures))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"model_name_or_path": make_model(Path(scratch), SHAPE, "qwen3_5")}
        for name in sys.argv[1:] or ("speed", "memory", "traffic"):
            {"speed": speed, "memory": memory, "traffic": traffic}[name](Path(scratch), settings)
