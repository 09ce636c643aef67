"""PREDICTED by the memory model: the longest video sample on nodes of 8 H100s and 1.8 TiB, and what it needs.

It also predicts a step of GRPO on a million tokens.

usage: python benchmarks/reach.py [longest | grpo]
"""

import sys
import tempfile
from pathlib import Path

from harness.figures import record
from mmsp.commands.plan.describing import duration, peak_bytes
from mmsp.commands.plan.estimate import forecast
from mmsp.commands.plan.job import Trial
from mmsp.commands.plan.reading import read_job
from mmsp.config import load_config
from mmsp_models.tiny import REAL_SHAPES, make_config, make_tokenizer

_FULL, _LORA = {"finetuning_type": "full"}, {"finetuning_type": "lora"}
_SPREAD = {"expert_parallel_size": 8}
# By a row's name: the family, the shape, the GPUs, and further keys.
CASES = {
    "Qwen3.5-9B on 8": ("qwen3_5", "9B", 8, _FULL),
    "Qwen3.5-27B on 8": ("qwen3_5", "27B", 8, _FULL),
    "Qwen3.5-35B-A3B on 8": ("qwen3_5_moe", "35B-A3B", 8, _FULL | _SPREAD),
    "Qwen3.5-35B-A3B on 8, LoRA": ("qwen3_5_moe", "35B-A3B", 8, _LORA | _SPREAD),
    "Qwen3-VL-30B-A3B on 8": ("qwen3_vl_moe", "30B-A3B", 8, _FULL | _SPREAD),
    "Qwen3-VL-30B-A3B on 8, LoRA": ("qwen3_vl_moe", "30B-A3B", 8, _LORA | _SPREAD),
    "Qwen2.5-VL-7B on 8": ("qwen2_5_vl", "7B", 8, _FULL),
    "Qwen2.5-VL-72B on 32": ("qwen2_5_vl", "72B", 32, _FULL),
}
HOST_GIB = 2048  # Of a node of 8. A plan may fill 1.8 TiB of that.
GRPO_EXAMPLE = Path(__file__).parents[1] / "examples/million_grpo_9b.yaml"
GRPO_CASES = {
    "A million tokens, 8 rows": {},
    "A million tokens, one row": {"global_batch_size": 1},
    "256k tokens, 8 rows": {"cutoff_len": 2**18, "save_memory": False},
    "256k tokens, one row": {"cutoff_len": 2**18, "save_memory": False, "global_batch_size": 1},
}


def _trial(keys: dict) -> Trial:
    return Trial.of(read_job(config := load_config(**keys)), config)


def longest_samples(folder: Path) -> None:
    for name, (family, size, ranks, own_keys) in CASES.items():
        make_config(family, REAL_SHAPES[size], make_tokenizer()).save_pretrained(folder)
        figures = []
        for switches in ([], ["save_memory"], ["save_memory", "fsdp_offload"]):
            keys = (
                dict.fromkeys(["bf16", *switches], True)
                | own_keys
                | {"model_name_or_path": str(folder), "engine": "fsdp"}
            )
            keys |= {"world_size": ranks, "sequence_parallel_size": ranks, "global_batch_size": 1}
            keys |= {"host_memory_gib": HOST_GIB}
            if not (tokens := ranks * _trial(keys).most_tokens):
                figures.append("The weights do not fit")
                continue
            longest = _trial(keys | {"cutoff_len": tokens})
            host, seconds = 8 * longest.host_bytes(tokens // ranks) / 2**30, longest.seconds
            time = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
            figures.append(f"{tokens / 1e6:.2f}M tokens, {time}, {host:,.0f} GiB")
        record(name, " | ".join(figures))


def grpo(folder: Path) -> None:
    make_config("qwen3_5", REAL_SHAPES["9B"], make_tokenizer()).save_pretrained(folder)
    for name, keys in GRPO_CASES.items():
        config = load_config(GRPO_EXAMPLE, model_name_or_path=str(folder), dataset=None, world_size=8, **keys)
        facts = forecast(config).facts
        if not facts["fits"]:
            raise SystemExit(f"{name}: this is predicted not to fit.")
        parts = [facts["seconds_by_part"][part] for part in ("prefill", "decoding", "update")]
        times = [duration(seconds) for seconds in (facts["seconds_per_step"], *parts)]
        device = peak_bytes(facts) / 2**30
        host = 8 * (facts["host_memory_bytes"] + facts["rollouts"]["kept_attention_bytes"]) / 2**30
        record(name, " | ".join([*times, f"{device:.0f} GiB", f"{host:,.0f} GiB"]))


if __name__ == "__main__":
    parts = {"longest": longest_samples, "grpo": grpo}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch))
