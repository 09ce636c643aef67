"""A whole step of GRPO on a 4k-token video, at full depth: mmsp against ms-swift, which samples with `transformers`.

usage: python benchmarks/grpo_against_swift.py MS_SWIFT_VENV
"""

import json
import sys
import tempfile
from pathlib import Path

from grpo import grpo_keys
from harness.figures import record
from harness.peers import ms_swift_grpo
from harness.race import ours, race, ratio


def _never_sample_media_tokens(model: Path) -> None:
    """ms-swift would take such a token in a completion for a part of the video, and fail."""
    config = json.loads((model / "config.json").read_text())
    path = model / "generation_config.json"
    suppressed = {"suppress_tokens": [config["image_token_id"], config["video_token_id"]]}
    path.write_text(json.dumps(json.loads(path.read_text()) | suppressed))


def main(folder: Path, environment: Path) -> None:
    keys = grpo_keys(folder)
    _never_sample_media_tokens(Path(keys["model_name_or_path"]))
    times = race({"mmsp": ours(keys), "ms-swift": ms_swift_grpo(environment, keys)}, steps=1, same_tokens=False)
    record("Speed-up of that step against ms-swift", ratio(times["ms-swift"], times["mmsp"]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), Path(sys.argv[1]).resolve())
