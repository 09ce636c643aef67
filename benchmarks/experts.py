"""Qwen3-VL-30B-A3B's proportions at full depth, on 2k-token videos: step times and traffic. CPU ranks, fp32.

usage: python benchmarks/experts.py [speed] [traffic]
"""

import sys
import tempfile
from pathlib import Path

from harness.common import make_model, question
from harness.figures import record
from harness.race import ours, race, ratio, stock, videos
from mmsp.commands.plan.estimate import forecast
from mmsp.config import load_config
from mmsp_models.sizes import Shape
from mmsp_models.tiny import REAL_SHAPES, make_config, make_tokenizer

_TOWER = {"tower_hidden": 72, "tower_heads": 1, "tower_mlp": 272, "tower_blocks": 27, "deepstack": 3}
SHAPE = Shape(128, 8, 1, 48, 48, 9496, experts=128, top_k=8, stated_head_size=32, **_TOWER)


def speed(folder: Path) -> None:
    """Of transformers' other implementations, `batched_mm` copies an expert for every token, and the rest need GPUs."""
    keys = videos(folder, "sft", lambda clip: [question(clip)])
    keys |= {"model_name_or_path": make_model(folder, SHAPE, "qwen3_vl_moe")}
    sizes = {f"size {size}": ours(keys | {"expert_parallel_size": size}) for size in (1, 2)}
    rivals = {name: stock(keys, f"--experts={name}") for name in ("grouped_mm", "eager")}
    times = race(sizes | rivals, steps=3)
    best = min((times[name] for name in rivals), key=sum)
    record("Qwen3-VL-30B-A3B, full SFT", ratio(best, times["size 1"]))
    record("The same with `expert_parallel_size: 2`", ratio(best, times["size 2"]))


def traffic(folder: Path) -> None:
    make_config("qwen3_vl_moe", REAL_SHAPES["30B-A3B"], make_tokenizer()).save_pretrained(folder / "real")
    keys = {"model_name_or_path": str(folder / "real"), "bf16": True, "engine": "fsdp", "global_batch_size": 1}
    for tokens in (32, 256):
        by_size = forecast(load_config(**keys, cutoff_len=tokens << 10)).facts["expert_parallel"]
        sent = (f"{by_size[size]['sent_bytes'] / 1e9:.0f} GB" for size in ("1", "8"))
        name = f"Predicted: what a rank of 8 sends in Qwen3-VL-30B-A3B's LoRA step on {tokens}k tokens"
        record(name, "{} with FSDP alone, {} with `expert_parallel_size: 8`".format(*sent))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or ("speed", "traffic"):
            {"speed": speed, "traffic": traffic}[name](Path(scratch))
