"""SIMULATED step times of the planners: nothing trains here.

The text cases use the constants and the Wikipedia lengths of FlexSP's paper (arXiv 2412.01523) for GPT-7B on 64 A100s.
"""

import math
import time
from statistics import fmean

import numpy as np

from harness.figures import record
from mmsp.attention.modes import MODES
from mmsp.planning.adaptive_groups import plan_auto
from mmsp.planning.cost import CostModel, cost_model
from mmsp.planning.fixed_groups import plan_fixed
from mmsp.planning.hardware import PROFILES
from mmsp.planning.inputs import Sizes
from mmsp.planning.prices import Prices
from mmsp.planning.types import Cluster, Workload

BANDWIDTHS = {2: 120e9, 4: 104e9, 8: 97e9, 16: 10.3e9, 32: 5.9e9, 64: 4.9e9}
PERCENTILES = {0: 16, 10: 87, 25: 146, 50: 347, 75: 862, 90: 2112, 99: 10921, 99.9: 37367, 99.99: 102060}
MAX_TOKENS, CLUSTER = 6144, Cluster(64, 8)  # 4.48 MB a token, so that 384k just fills 64 GPUs of 40 GB.
BATCHES = 40


def traffic(sp_size: int, spans_nodes: bool) -> float:
    """A group size between two measured ones gets the slower one's bandwidth."""
    return 16 * 32 * 4096 / BANDWIDTHS[min(64, max(16 * spans_nodes, 2 ** math.ceil(math.log2(sp_size))))]


FLEXSP = CostModel(pair=5.128e-9, token=0.184e-3, traffic=traffic, micro_batch=0.629)


def wikipedia(random: np.random.Generator, count: int, longest: int) -> list[int]:
    """Log-linear in the share of longer rows, between the published percentiles."""
    tails = -np.log(1 - np.array([*PERCENTILES, 99.999]) / 100)
    lengths = np.exp(np.interp(random.exponential(size=count), tails, np.log([*PERCENTILES.values(), longest])))
    return lengths.astype(int).tolist()


def text(random: np.random.Generator, count: int, longest: int) -> list[Workload]:
    return [Workload(n, n * n) for n in wikipedia(random, count, longest)]


def video_mix(random: np.random.Generator) -> list[Workload]:
    """96 text rows, and 32 clips of a median minute, at 128 tokens a second, up to an hour."""
    clips = (128 * random.lognormal(math.log(60), 1.3, 32).clip(2, 3600)).astype(int).tolist()
    rows = [Workload(n, n * n // 2, n // 2) for n in wikipedia(random, 96, 131072)]
    return rows + [Workload(n + 200, (n + 200) ** 2 // 2, 100, n, n * 128) for n in clips]


def compare(name: str, batches: list[Prices], max_tokens: int, needed: int) -> None:
    def fixed(prices: Prices, sp_size: int) -> float:
        return prices.of_plan(plan_fixed(prices, sp_size, max_tokens))

    started = time.perf_counter()
    plans = [plan_auto(prices, max_tokens) for prices in batches]
    planning = (time.perf_counter() - started) / len(batches)
    auto = [prices.of_plan(plan) for prices, plan in zip(batches, plans, strict=True)]
    best = [min(fixed(p, d) for d in (1, 2, 4, 8, 16, 32, 64) if d * max_tokens >= max(p.tokens)) for p in batches]
    others = {
        "fixed": fmean(fixed(prices, needed) for prices in batches) / fmean(auto),
        "best size": fmean(best) / fmean(auto),
        "bound": fmean(prices.lower_bound(max_tokens) for prices in batches) / fmean(auto),
    }
    ratios = " | ".join(f"{ratio:.2f}" for ratio in others.values())
    record(name, f"{ratios} | {1000 * planning:.0f} ms")


def main() -> None:
    random = np.random.default_rng(0)
    for longest in (192 * 1024, 384 * 1024):
        batches = [Prices(FLEXSP, text(random, 512, longest), CLUSTER) for _ in range(BATCHES)]
        compare(f"Wikipedia up to {longest // 1024}k", batches, MAX_TOKENS, longest // MAX_TOKENS)
    shape = {"layers": 28, "hidden": 3584, "heads": 28, "kv_heads": 4, "head_size": 128, "mlp": 18944}
    weights = {"layer_weights": 233_057_792, "projection_weights": 16_515_072, "outer_weights": 1_089_994_752}
    tower = {"tower_weights": 676_550_144, "tower_width": 1280, "tower_blocks": 32, "tower_full_blocks": 4}
    qwen = Sizes(**shape, **weights, **tower, tile_width=18944, vocabulary=152064, trained_weights=7_615_616_512)
    for mode in ("zigzag-ring", "ulysses"):
        model, random = (
            cost_model(qwen, PROFILES["h100"], CLUSTER, MODES[mode](), 32768),
            np.random.default_rng(1),
        )
        compare(
            f"Videos and text, `{mode}`",
            [Prices(model, video_mix(random), CLUSTER) for _ in range(BATCHES)],
            32768,
            16,
        )


if __name__ == "__main__":
    main()
