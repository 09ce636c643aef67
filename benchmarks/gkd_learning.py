"""Distils the demo's trained model into an untrained one, and into itself on a quarter of the pixels."""

import tempfile
from contextlib import chdir

from harness.common import python
from harness.figures import record
from harness.learning import EXAMPLES, before_and_after, train
from mmsp.demo.task import SIDE

SCORE = "eval_exact_match"


def main() -> None:
    python("-m", "mmsp.demo")
    train(EXAMPLES / "demo.yaml", "eval_on_start=false", folder="demo/trained")
    fresh = train(EXAMPLES / "demo_gkd.yaml", "max_steps=200", folder="demo/distilled")
    record("Distillation into the demo's untrained model", before_and_after(fresh, SCORE))

    fewer_pixels = "model_name_or_path=demo/trained", f"video_max_pixels={SIDE**2 // 4}", "max_steps=100"
    log = train(EXAMPLES / "demo_gkd.yaml", *fewer_pixels, folder="demo/fewer_pixels")
    record(
        "Distillation into the demo's trained model, with a quarter of `video_max_pixels`", before_and_after(log, SCORE)
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        main()
