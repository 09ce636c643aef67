"""PREDICTED by the memory model: the longest video sample for full fine-tuning on H100s, and what that needs."""

import tempfile
from pathlib import Path

from harness.figures import record
from mmsp.config import load_config
from mmsp.forecast.estimate import forecast
from mmsp_models.tiny import REAL_SHAPES, make_config, make_tokenizer


def main(folder: Path) -> None:
    for size, ranks in (("7B", 8), ("72B", 32), ("9B", 8), ("27B", 8)):
        make_config(
            "qwen3_5" if size in ("9B", "27B") else "qwen2_5_vl", REAL_SHAPES[size], make_tokenizer()
        ).save_pretrained(folder)
        figures = []
        for switches in ([], ["save_memory"], ["save_memory", "fsdp_offload"]):
            keys = dict.fromkeys(["bf16", *switches], True) | {
                "model_name_or_path": str(folder),
                "finetuning_type": "full",
            }
            keys |= {"world_size": ranks, "sequence_parallel_size": ranks, "global_batch_size": 1}
            result = forecast(load_config(**keys))
            if not (tokens := result.facts["longest_that_fits"]):
                figures.append("The weights do not fit")
                continue
            host = 8 * result.planner.memory.on_host(tokens // ranks) / 2**30
            seconds = forecast(load_config(**keys, cutoff_len=tokens)).facts["step_seconds"][str(ranks)]
            time = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
            figures.append(f"{tokens / 1e6:.2f}M tokens, {time}, {host:,.0f} GiB")
        record(f"{'Qwen3.5' if size in ('9B', '27B') else 'Qwen2.5-VL'}-{size} on {ranks}", " | ".join(figures))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
