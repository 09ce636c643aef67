"""COUNTED: the FLOPs, bytes and launches of a step on one sample of video, as one rank of 8, and its time on an H100.

The real code runs at the real models' shapes, on tensors that have no values. So does unmodified `transformers`, on the
whole sample, and its work is divided by 8. It needs fla-core on the path, and prints the source lines that cost most.

usage: PYTHONPATH=build/fla-core-0.6 python benchmarks/counted_step.py [MODEL_TYPE ...]
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from harness.counted_rank import FRAME_PAIRS, FRAME_SIDE, RANKS, count_rank
from harness.counted_stock import count_stock
from harness.counting import math_seconds, seconds_of
from harness.figures import record
from harness.hollow import MODELS, blank_video, real_model, stand_for_a_gpu
from harness.lone_rank import LoneRank
from mmsp.distributed.world import World, join_world

LISTED_LINES = 30
_LORA_ON_EXPERTS = {"finetuning_type": "lora", "expert_parallel_size": RANKS}
# These are the keys of each model's example that change its step.
CASES = {"qwen3_5": {}, "qwen3_5_moe": _LORA_ON_EXPERTS, "qwen2_5_vl": {}, "qwen4_moe": _LORA_ON_EXPERTS}
# Stock Qwen4 builds a mask of all queries and keys, which FlashAttention does not take.
_WITHOUT_FLASH_ATTENTION = ("qwen4_moe",)


def _cells(work: Counter[str], ranks: int = 1) -> str:
    """Each of the `ranks` would launch every kernel, on its share of the work."""
    seconds = seconds_of(work)
    gigabytes = work["bytes"] / ranks / 1e9
    return f"{gigabytes:,.0f} | {work['launches']:,} | {math_seconds(work) / seconds:.0%} | {seconds / ranks:.2f}"


def main(folder: Path, world: World) -> None:
    stand_for_a_gpu()
    video = blank_video(folder, FRAME_PAIRS, height=FRAME_SIDE, width=FRAME_SIDE)
    for model_type in sys.argv[1:] or CASES:
        name, _ = MODELS[model_type]
        rank = LoneRank(video | real_model(folder, model_type) | {"engine": "fsdp"} | CASES[model_type], RANKS)
        has_lora = rank.config.finetuning_type == "lora"
        row = f"{name}, {'LoRA' if has_lora else 'full'}"
        count = count_rank(rank, world)
        print(f"{name} on {rank.tokens:,} tokens:\n{count.report(LISTED_LINES)}")
        record(row, _cells(count.total))
        if model_type not in _WITHOUT_FLASH_ATTENTION:
            (sample,) = rank.batch.samples
            stock = count_stock(rank.config.model_name_or_path, sample, rank.policy.rules.patch_values, has_lora)
            print(f"transformers on the whole sample:\n{stock.report(LISTED_LINES // 3)}")
            record(f"{row}, in `transformers`", _cells(stock.total, RANKS))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, join_world(60) as alone:
        main(Path(scratch), alone)
