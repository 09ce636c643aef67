"""Holds the memory model to the bytes of live tensors, in the bf16 settings of a long GPU run. One CPU rank of 8.

The model has 7B's heads and proportions at a sixteenth of its width. Attention's arithmetic is left out, and its
results and scratch are allocated as FlashAttention 2's are.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch

from harness.common import make_clip, make_dataset, make_model, question
from harness.figures import record
from harness.lone_rank import LoneRank
from mmsp.attention import offloading
from mmsp.attention.kernels.base import Kernel
from mmsp.distributed.world import World, join_world
from mmsp.selfcheck.choice import Kernels
from mmsp_models import sizes
from mmsp_models.tiny import Shape

SHAPE, SP_SIZE, TOKENS = Shape(224, 28, 4, 1184, 6), 8, (4096, 8192)  # The tokens of one rank.
SETTINGS = {
    "default": {},
    "`save_memory`": {"save_memory": True},
    "with Ulysses": {"save_memory": True, "sequence_parallel_mode": "ulysses"},
    "`llama3`": {"sequence_parallel_mode": "llama3"},
    "`llama3` with `save_memory`": {"save_memory": True, "sequence_parallel_mode": "llama3"},
}


class Hollow(Kernel):
    def forward(self, q, k, v, shapes, scale):
        return q.new_zeros(q.shape), torch.zeros(q.shape[:2])

    def backward(self, grad, q, k, v, out, lse, shapes, scale):
        _scratch = torch.empty(q.shape), q.new_empty(2, len(k), *q.shape[1:])
        return q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)


def outside_torch(like: torch.Tensor) -> torch.Tensor:
    """NumPy's memory stands for the host's, since the profiler does not count it."""
    return torch.from_numpy(np.empty(like.nbytes, np.uint8)).view(like.dtype)


def peaks(keys: dict, tokens: int, world: World) -> tuple[float, float]:
    """Predicted and live. The pixels are there before the micro-batch starts, so neither counts them."""
    rank = LoneRank(keys, SP_SIZE)
    work, parts = rank.micro_batch(Kernels(Hollow(), Hollow()), world), rank.planner.memory.parts(tokens)
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    changes = [(e.start_ns(), e.nbytes()) for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return sum(parts.values()) - parts["media"], np.cumsum([size for _, size in sorted(changes)]).max()


def main(folder: Path, world: World) -> None:
    # Tiles and logits stay small beside the tokens, as they are at a GPU's lengths.
    offloading._on_host, sizes._TILE_VALUES = outside_torch, dict.fromkeys(["cpu", "gpu"], 128 * SHAPE.mlp)
    model = {"model_name_or_path": make_model(folder, SHAPE), "bf16": True, "finetuning_type": "full"}
    clips = [make_clip(folder / f"{n}.mp4", n * SP_SIZE // 128, rate=2) for n in TOKENS]
    cases = [
        make_dataset(folder, Path(clip).stem, [question(clip)]) | model | {"engine": "replicated"} for clip in clips
    ]
    figures = []
    for name, keys in SETTINGS.items():
        short, long = (peaks(case | keys, tokens, world) for case, tokens in zip(cases, TOKENS, strict=True))
        predicted, live = np.subtract(long, short)
        figures.append(f"{name} {predicted / live - 1:+.0%}")
    record("The same in bf16 on 8 ranks, against live tensors", ", ".join(figures))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, join_world(60) as alone:
        main(Path(scratch), alone)
