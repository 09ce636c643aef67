"""How a CPU rank's peak memory grows with length at full depth."""

import tempfile
from pathlib import Path

from harness.common import baseline, count_only_live_tensors, make_clip, make_dataset, make_model, question, train
from harness.figures import record

SECONDS = (32, 56)  # Of video, at 128 tokens each. Both are longer than a tile, whose memory does not grow.
TRAINED = {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}


def main(folder: Path) -> None:
    count_only_live_tensors()
    model = {"model_name_or_path": make_model(folder), "max_steps": 1, "full_recomputation": True}
    cases = [make_dataset(folder, f"sft{n}", [question(make_clip(folder / f"{n}.mp4", n))]) | model for n in SECONDS]

    def growth(run, own: dict, *arguments) -> str:
        short, long = (run(keys | own, *arguments)[-1]["peak_memory_bytes"] for keys in cases)
        return f"{(long - short) / (128 * (SECONDS[1] - SECONDS[0])) / 1024:.0f}"

    record("`transformers` with checkpointing", " | ".join(growth(baseline, own) for own in ({}, TRAINED)))
    record(
        "Each of two ranks of mmsp, with `full_recomputation`",
        " | ".join(growth(train, own, 2) for own in ({}, TRAINED)),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
