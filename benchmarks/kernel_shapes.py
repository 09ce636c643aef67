"""COUNTED on the tests' simulated GPU: the shapes that cuDNN gets, and its share of attention, on 8 ranks.

The ring's real code runs forward and backward on another rank in each step, with no traffic and no arithmetic.
"""

import math
import sys
from pathlib import Path

import numpy as np
import torch

from harness.figures import record
from harness.lone_rank import silent
from mmsp.attention.kernels.cudnn import CudnnKernel, FixedShapes
from mmsp.attention.kernels.flash import TorchFlashKernel
from mmsp.attention.kernels.tiling import TILES
from mmsp.attention.modes.base import Group
from mmsp.attention.modes.ring import ZigzagRing
from mmsp.distributed.device import local_device
from mmsp.distributed.world import World
from mmsp.sharding.layout import token_places
from mmsp_processors.samples.sample import Segment

RANKS, LONGEST = 8, 2**19


def cudnn_share(length: int, rank: int, world: World, state) -> float:
    """Of the rank's own query-key pairs, so padding counts for nothing."""
    segments, backend = [Segment(0, length)], FixedShapes(CudnnKernel(), TorchFlashKernel(), TILES)
    layout = ZigzagRing().deal(segments, RANKS)
    mode = ZigzagRing().attention(Group(segments, layout, range(RANKS), silent(world, rank, RANKS), backend))
    places = token_places(layout[rank])
    q, k = (torch.zeros(len(places), heads, 8, dtype=torch.bfloat16, device=world.device) for heads in (2, 1))
    state.pairs.clear()
    mode.backward(q, q, k, k, *mode.forward(q, k, k, 1.0), 1.0)
    return 1 - state.pairs["flash"] / (places + 0.5).sum()


def main() -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import simulated

    state = simulated.install()
    state.computes, random = False, np.random.default_rng(0)
    world = World(0, 1, 0, 1, local_device(0), None, None)
    for step, length in enumerate(random.integers(RANKS, LONGEST, 100).tolist()):
        cudnn_share(length, step % RANKS, world, state)
    record("Counted: cuDNN shapes over 100 steps of random lengths up to 512k", str(len(state.cudnn_shapes)))
    figures, least = [], 1.0
    for shortest in (2**15, 2**16, 2**17, 2**18):
        lengths = random.integers(shortest, 2 * shortest, 40).tolist()
        shares = [cudnn_share(length, step % RANKS, world, state) for step, length in enumerate(lengths)]
        mean, least = np.average(shares, weights=np.square(lengths)), min(least, *shares)
        figures.append(f"{math.floor(100 * mean)}% at {shortest >> 10}k to {shortest >> 9}k")
    record("Counted: cuDNN's share of attention FLOPs", f"{', '.join(figures)}; the worst sample {least:.0%}")


if __name__ == "__main__":
    main()
