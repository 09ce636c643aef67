"""Step times with Qwen3.5-9B's proportions at full depth, on CPU ranks in fp32.

On the CPU, `transformers` runs the recurrence in its plain torch fallback.
"""

import tempfile
from pathlib import Path

from harness.common import make_model, question
from harness.figures import record
from harness.race import ours, race, ratio, stock, videos
from mmsp_models.sizes import Shape

SHAPE = Shape(
    256, 4, 1, 768, 32, 15520, tower_hidden=72, tower_heads=1, tower_mlp=272, tower_blocks=27, delta_heads=(4, 8)
)


def main(folder: Path) -> None:
    keys = videos(folder, "sft", lambda clip: [question(clip)])
    keys |= {"model_name_or_path": make_model(folder, SHAPE, "qwen3_5")}
    times = race({"two": ours(keys), "one": ours(keys, 1), "stock": stock(keys)})
    record("Qwen3.5-9B's shape, full SFT", ratio(times["stock"], times["two"]))
    record("Qwen3.5-9B's shape: two ranks against one", ratio(times["one"], times["two"]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
