"""Small models with sliding windows and with Qwen4's attention, on text of up to a million tokens. Two CPU ranks, fp32.

usage: python benchmarks/sparse_attention.py [stock] [million] [growth] [predicted]
"""

import random
import resource
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from string import ascii_lowercase

from harness.common import baseline, count_only_live_tensors, make_dataset, make_model, train
from harness.figures import record
from mmsp.commands.plan.job import Trial, read_job
from mmsp.config import load_config
from mmsp_models.sizes import Shape
from mmsp_models.tiny import REAL_SHAPES, make_config, make_tokenizer

# Its first and last layers have an indexer. The last one works only for the answer.
QWEN4 = Shape(32, 2, 1, 16, 5, experts=4, stated_head_size=32, index_heads=2, budget=64)
WINDOWED = Shape(64, 2, 1, 128, 5)
STOCK_MEMORY = 16 * 2**30


def _keys(folder: Path, name: str, model: str, tokens: int) -> dict:
    """The tokenizer has a token for each letter."""
    prompt = "".join(random.Random(0).choices(ascii_lowercase + " ", k=tokens - 40))
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": "These are letters."}]
    keys = make_dataset(folder, f"{name}{tokens}", [{"messages": messages}])
    return keys | {"model_name_or_path": model, "cutoff_len": tokens + 100, "max_steps": 2}


def stock(folder: Path, qwen4: str) -> None:
    limits, tokens, ratios = resource.getrlimit(resource.RLIMIT_DATA), 8000, []
    resource.setrlimit(resource.RLIMIT_DATA, (STOCK_MEMORY, limits[1]))
    while True:
        keys = _keys(folder, "stock", qwen4, tokens)
        try:
            theirs = baseline(keys)[1]["step_seconds"]
        except SystemExit as failure:
            if "can't allocate memory" not in str(failure):
                raise
            break
        ratios.append(f"{theirs / train(keys, 2)[1]['step_seconds']:.1f}x at {tokens // 1000}k")
        tokens *= 2
    resource.setrlimit(resource.RLIMIT_DATA, limits)
    record("Qwen4, against the baseline", f"{', '.join(ratios)}; at {tokens // 1000}k the baseline runs out of 16 GiB")


def million(folder: Path, qwen4: str) -> None:
    (line,) = train(_keys(folder, "million", qwen4, 2**20) | {"max_steps": 1, "full_recomputation": True}, 2)
    memory = f"{line['peak_memory_bytes'] / 2**30:.1f} GiB a rank"
    record("Qwen4, one step on a million tokens", f"{line['tokens']:,} tokens, {line['step_seconds']:.0f} s, {memory}")


def growth(folder: Path, qwen4: str) -> None:
    count_only_live_tensors()
    windowed = make_model(folder / "windowed", WINDOWED, "qwen3")
    for name, model, own in (("Windows", windowed, {"sliding_window": 512}), ("Qwen4", qwen4, {})):
        own = own | {"full_recomputation": True}
        lines = [train(_keys(folder, name, model, tokens) | own, 2)[-1] for tokens in (16000, 64000, 160000)]
        slopes = [
            (b["peak_memory_bytes"] - a["peak_memory_bytes"]) / (b["tokens"] - a["tokens"]) for a, b in pairwise(lines)
        ]
        memory = " and ".join(f"{slope / 1024:.1f}" for slope in slopes)
        record(f"{name}: memory growth from 16k to 64k tokens, and from there to 160k", f"{memory} KiB a token")
        times = ", ".join(f"{1e3 * line['step_seconds'] / line['tokens']:.2f}" for line in lines)
        record(f"{name}: time for each token at 16k, 64k and 160k", f"{times} ms")


def predicted(folder: Path, _: str) -> None:
    make_config("qwen4_moe", REAL_SHAPES["Qwen4"], make_tokenizer()).save_pretrained(folder / "real")
    keys = {"model_name_or_path": str(folder / "real"), "bf16": True, "save_memory": True, "global_batch_size": 1}
    keys |= {"cutoff_len": 2**20, "sequence_parallel_size": 8, "expert_parallel_size": 8}
    for name, own in (("LoRA", {}), ("full, with `fsdp_offload`", {"finetuning_type": "full", "fsdp_offload": True})):
        trial = Trial.of(read_job(config := load_config(**keys, **own)), config)
        device, host = trial.planner.memory.total(trial.held_tokens), 8 * trial.host_bytes(trial.held_tokens)
        figures = f"{trial.seconds:.0f} s, {device / 2**30:.0f} GiB a GPU, {host / 2**30:,.0f} GiB of host memory"
        record(f"Predicted: Qwen4-35B-A3B on a million tokens of video and 8 H100s, {name}", figures)


if __name__ == "__main__":
    parts = {"stock": stock, "million": million, "growth": growth, "predicted": predicted}
    with tempfile.TemporaryDirectory() as scratch:
        model = make_model(Path(scratch), QWEN4, "qwen4_moe")
        for part in sys.argv[1:] or parts:
            parts[part](Path(scratch), model)
