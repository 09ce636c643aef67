"""Compares the modes on videos: step time on two CPU ranks, and traffic and attention work on 8 ranks.

Traffic and work are counted from each mode's messages and kernel calls for one layer, forward and backward.
"""

import tempfile
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import torch

from harness.common import make_model, question
from harness.figures import record
from harness.race import ours, race, ratio, videos
from mmsp.attention import modes
from mmsp.attention.kernels.base import Kernel
from mmsp.attention.modes.base import Group
from mmsp.distributed.world import Transfer
from mmsp.sharding.layout import count_tokens
from mmsp_processors.samples.sample import Segment

MODES = ("zigzag-ring", "ring", "ulysses", "usp", "llama3")
TOKENS, SP_SIZE = 4160, 8
HEADS, KV_HEADS, HEAD_SIZE = 28, 4, 128  # Qwen2.5-VL-7B's.


class Meter(Kernel):
    """A kernel and a world that only count."""

    def __init__(self) -> None:
        self.pairs = self.bytes = 0

    def exchange(self, sends, receives):
        self.bytes += sum(tensor.nbytes for _, tensor in sends)
        return Transfer((), sends, receives)

    def forward(self, q, k, v, shapes, scale):
        pairs = sum(n * (a * (a + 1) // 2 if shapes.causal else a * b) for n, a, b in shapes.repeats)
        self.pairs += pairs * q.size(1)
        return torch.zeros_like(q), torch.zeros(q.shape[:2])

    def backward(self, grad, q, k, v, out, lse, shapes, scale):
        return q.clone(), k.clone(), v.clone()


def count(name: str) -> list[Meter]:
    mode, segments, meters = modes.MODES[name](ulysses_limit=4), [Segment(0, TOKENS)], []
    layout = mode.deal(segments, SP_SIZE)
    for rank, spans in enumerate(layout):
        meters.append(meter := Meter())
        world = SimpleNamespace(rank=rank, device=torch.device("cpu"), exchange=meter.exchange)
        attention = mode.attention(Group(segments, layout, range(SP_SIZE), world, meter))
        q, k = (torch.zeros(count_tokens(spans), heads, HEAD_SIZE, dtype=torch.bfloat16) for heads in (HEADS, KV_HEADS))
        attention.backward(q, q, k, k, *attention.forward(q, k, k, 1.0), 1.0)
    return meters


def main(folder: Path) -> None:
    keys = videos(folder, "sft", lambda clip: [question(clip)]) | {"model_name_or_path": make_model(folder)}
    # On two ranks usp is either of its halves, so it is not timed.
    times = race({mode: ours(keys | {"sequence_parallel_mode": mode}) for mode in MODES if mode != "usp"}, steps=3)
    for mode in MODES:
        meters = count(mode)
        time = {MODES[0]: "1", "usp": "Needs four ranks"}.get(mode) or ratio(times[mode], times[MODES[0]])
        work = max(m.pairs for m in meters) / fmean(m.pairs for m in meters)
        record(f"`{mode}`", f"{time} | {max(m.bytes for m in meters) / 1e6:.1f} MB | {work:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
