"""How a CPU rank's peak memory grows with length, and one step on an hour of video."""

import tempfile
from pathlib import Path

from harness.common import (
    baseline,
    count_only_live_tensors,
    make_clip,
    make_dataset,
    make_model,
    preference,
    question,
    train,
)
from harness.figures import record
from mmsp_models.tiny import Shape

SECONDS = (32, 80)  # Of video, at 128 tokens each.
STEPS = 2  # The second has the optimiser's state beside its activations.


def main(folder: Path) -> None:
    count_only_live_tensors()
    clips = [make_clip(folder / f"{n}.mp4", n) for n in SECONDS]
    model = {"model_name_or_path": make_model(folder), "max_steps": STEPS}
    sft = [make_dataset(folder, f"sft{n}", [question(clip)]) | model for n, clip in enumerate(clips)]
    dpo = [
        make_dataset(folder, f"dpo{n}", [preference(clip)]) | model | {"stage": "dpo"} for n, clip in enumerate(clips)
    ]

    def growth(run, cases, *arguments) -> float:
        short, long = (run(keys, *arguments)[-1]["peak_memory_bytes"] for keys in cases)
        return (long - short) / (128 * (SECONDS[1] - SECONDS[0])) / 1024

    one = growth(train, sft, 1)
    record("Memory growth on one rank", f"{one:.0f} KiB a token; the baseline {growth(baseline, sft, STEPS):.0f}")
    record(
        "The same on each of 2 and 4 ranks",
        " and ".join(f"{growth(train, sft, n) / one:.2f}" for n in (2, 4)) + " of that",
    )
    record("The same for DPO", f"{growth(train, dpo, 1) / one:.2f} of SFT's")

    hour = make_dataset(folder, "hour", [question(make_clip(folder / "hour.mp4", 3600, 2, 168, 200))])
    tiny = make_model(folder / "hour", Shape(hidden=32, heads=1, kv_heads=1))
    (line,) = train(hour | {"model_name_or_path": tiny, "max_steps": 1}, 2)
    memory = f"{line['peak_memory_bytes'] / 2**30:.1f} GiB a rank"
    record(
        "A step on an hour of video, tiny model", f"{line['tokens']:,} tokens, {line['step_seconds']:.0f} s, {memory}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
