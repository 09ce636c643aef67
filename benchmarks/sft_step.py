"""Times an SFT step on one 8k-token video: two ranks, one rank, and unmodified `transformers`. CPU, fp32."""

import sys
import tempfile
from pathlib import Path

from common import baseline_seconds, hardware, make_clip, make_dataset, make_model, question, race, step_seconds


def main(folder: Path, repeats: int = 2) -> None:
    keys = make_dataset(folder, "sft", [question(make_clip(folder / "clip.mp4", 64))])
    keys["model_name_or_path"] = make_model(folder)
    print(hardware())
    times = race(
        {
            "two ranks": lambda: step_seconds(keys, 2),
            "one rank": lambda: step_seconds(keys, 1),
            "transformers": lambda: baseline_seconds(keys),
        },
        repeats,
    )
    for other in ("one rank", "transformers"):
        print(f"two ranks against {other}: {times[other] / times['two ranks']:.2f} times as fast")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *map(int, sys.argv[1:]))
