"""Step times with Qwen3-VL-30B-A3B's proportions at full depth, on CPU ranks in fp32."""

import tempfile
from pathlib import Path

from harness.common import make_model, question
from harness.figures import record
from harness.race import ours, race, ratio, stock, videos
from mmsp_models.sizes import Shape

_TOWER = {"tower_hidden": 72, "tower_heads": 1, "tower_mlp": 272, "tower_blocks": 27, "deepstack": 3}
SHAPE = Shape(128, 8, 1, 48, 48, 9496, experts=128, top_k=8, stated_head_size=32, **_TOWER)


def main(folder: Path) -> None:
    """`grouped_mm` is the fastest of transformers' implementations on a CPU."""
    keys = videos(folder, "sft", lambda clip: [question(clip)])
    keys |= {"model_name_or_path": make_model(folder, SHAPE, "qwen3_vl_moe")}
    times = race({"mmsp": ours(keys | {"expert_parallel_size": 2}), "stock": stock(keys, "--experts=grouped_mm")})
    record("Qwen3-VL-30B-A3B's shape, full SFT with `expert_parallel_size: 2`", ratio(times["stock"], times["mmsp"]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
