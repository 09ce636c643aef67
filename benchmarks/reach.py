"""PREDICTED by the memory model: the longest video sample for full fine-tuning on H100s, and the host memory for it."""

import tempfile
from pathlib import Path

from figures import record
from mmsp.config import load_config
from mmsp.prediction.forecast import forecast
from mmsp_models.tiny import REAL_SHAPES, make_config, make_tokenizer


def main(folder: Path) -> None:
    for name, shape, ranks in (("7B on 8", REAL_SHAPES["7B"], 8), ("72B on 32", REAL_SHAPES["72B"], 32)):
        make_config("qwen2_5_vl", shape, make_tokenizer()).save_pretrained(folder)
        figures = []
        for saving in (False, True):
            keys = {
                "model_name_or_path": str(folder),
                "finetuning_type": "full",
                "bf16": True,
                "save_memory": saving,
                "fsdp_offload": saving,
            }
            result = forecast(load_config(**keys, world_size=ranks, sequence_parallel_size=ranks))
            tokens, memory = result.facts["longest_that_fits"], result.planner.memory
            host = 8 * memory.on_host(tokens // ranks) / 2**30
            figures.append(f"{tokens / 1e6:.2f}M tokens and {host:,.0f} GiB a node")
        record(f"Predicted longest sample, {name} H100s", "; with `save_memory` and `fsdp_offload` ".join(figures))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
