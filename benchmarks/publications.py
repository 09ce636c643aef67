"""PREDICTED: the tokens a second for each GPU that `mmsp plan` gives for runs that other trainers have published.

The publications do not all state their batch, so each GPU is taken to have 32k tokens in a step, or one whole sample.
"""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from harness.figures import record
from mmsp.commands.plan.reading import read_job
from mmsp.commands.plan.search import Search
from mmsp.config import load_config
from mmsp_models.tiny import REAL_SHAPES, make_config, make_tokenizer

TOKENS_PER_GPU = 2**15
SHAPES = REAL_SHAPES | {"14B": replace(REAL_SHAPES["7B"], hidden=5120, heads=40, kv_heads=8, mlp=13824, layers=48)}


class Run(NamedTuple):
    family: str
    shape: str
    tokens: int
    gpus: int
    published: int
    finetuning_type: str = "full"
    profile: str = "h100"


RUNS = {
    "Qwen3-8B, 1M tokens, 8 H100s (TRL)": Run("qwen3", "8B", 2**20, 8, 345),
    "Qwen3-8B, 4k, 16 H100s (Megatron-Bridge)": Run("qwen3", "8B", 4096, 16, 10_456),
    "Qwen2.5-14B, 8k, 8 A800s (ms-swift)": Run("qwen2", "14B", 8192, 8, 1552, profile="a100"),
    "Qwen2.5-7B with LoRA, 4k, one H100 (NeMo Automodel)": Run("qwen2", "7B", 4096, 1, 14_110, "lora"),
    "Qwen3-8B with LoRA, 2k, one H100 (Megatron-Bridge)": Run("qwen3", "8B", 2048, 1, 8429, "lora"),
    "Qwen3-30B-A3B, 4k, 8 H100s, with forced balance (NeMo Automodel)": Run("qwen3_moe", "30B-A3B", 4096, 8, 12_040),
    "Qwen3-30B-A3B, 4k, 16 H100s (Megatron-Bridge)": Run("qwen3_moe", "30B-A3B", 4096, 16, 8655),
    "Qwen3.6-35B-A3B, 4k, 16 H100s (Megatron-Bridge)": Run("qwen3_5_moe_text", "35B-A3B", 4096, 16, 5885),
}


def predicted(folder: Path, run: Run) -> float:
    """Returns the tokens a second for each GPU, with the recommended keys."""
    make_config(run.family, SHAPES[run.shape], make_tokenizer()).save_pretrained(folder)
    samples = max(1, run.gpus * TOKENS_PER_GPU // run.tokens)
    config = load_config(
        model_name_or_path=str(folder),
        finetuning_type=run.finetuning_type,
        stage="pt",  # Every token has a target.
        bf16=True,
        pure_bf16=run.gpus == 8 and run.family == "qwen3_moe",  # In fp32, its weights and optimiser would not fit.
        cutoff_len=run.tokens,
        global_batch_size=samples,
        world_size=run.gpus,
        cost_profile=run.profile,
        host_memory_gib=2048,
    )
    best = Search.of(read_job(config), config).recommend()
    print(f"  {Search.of(best.job, config).changes(best)}")
    return samples * run.tokens / best.seconds / run.gpus


def main(folder: Path) -> None:
    for name, run in RUNS.items():
        rate = predicted(folder, run)
        record(name, f"{run.published:,} | {rate:,.0f} | {rate / run.published - 1:+.0%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
