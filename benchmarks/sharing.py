"""What computing an 8k-token video once saves: for a DPO pair, and for six questions. Two CPU ranks, fp32."""

import tempfile
from functools import partial
from pathlib import Path

from harness.common import make_clip, make_dataset, make_model, preference, race, six_questions, step_seconds
from harness.figures import record


def main(folder: Path) -> None:
    clip, model = make_clip(folder / "clip.mp4", 64), {"model_name_or_path": make_model(folder)}
    pair = make_dataset(folder, "pair", [preference(clip)]) | model | {"stage": "dpo"}
    six = make_dataset(folder, "six", six_questions(clip)) | model | {"max_steps": 2, "max_tokens_per_rank": 9000}
    cases = (pair, "share_prefix", "DPO on an 8k-token video"), (six, "group_by_media", "six questions on that video")
    for keys, switch, name in cases:
        contenders = {f"{switch}={on}": partial(step_seconds, keys | {switch: on}, 2) for on in (True, False)}
        shared, apart = race(contenders, repeats=1).values()
        record(f"`{switch}`, {name}", f"{apart / shared:.2f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
