"""PREDICTED by the memory model: the longest video sample for full fine-tuning on H100s, and the host memory for it."""

import tempfile
from pathlib import Path

from harness.figures import record
from mmsp.config import load_config
from mmsp.forecast.estimate import forecast
from mmsp_models.tiny import REAL_SHAPES, make_config, make_tokenizer


def main(folder: Path) -> None:
    for name, shape, ranks in (("7B on 8", REAL_SHAPES["7B"], 8), ("72B on 32", REAL_SHAPES["72B"], 32)):
        make_config("qwen2_5_vl", shape, make_tokenizer()).save_pretrained(folder)
        figures = []
        for switches in ([], ["save_memory"], ["save_memory", "fsdp_offload"]):
            keys = dict.fromkeys(["bf16", *switches], True) | {
                "model_name_or_path": str(folder),
                "finetuning_type": "full",
            }
            result = forecast(load_config(**keys, world_size=ranks, sequence_parallel_size=ranks))
            tokens = result.facts["longest_that_fits"]
            host = 8 * result.planner.memory.on_host(tokens // ranks) / 2**30
            figures.append(f"{tokens / 1e6:.2f}M ({host:,.0f} GiB)")
        record(
            f"Predicted longest sample, {name} H100s",
            "{}; with `save_memory` {}; and `fsdp_offload` {}".format(*figures),
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
