"""What a video that is computed once gains, and what a second rank does. CPU ranks at full depth, in fp32."""

import tempfile
from pathlib import Path

from harness.common import make_model, preference, question, six_questions
from harness.figures import record
from harness.race import ours, race, ratio, stock, videos


def main(folder: Path) -> None:
    model = {"model_name_or_path": make_model(folder)}
    pairs = videos(folder, "pairs", lambda clip: [preference(clip)]) | model | {"stage": "dpo", "feature_cache_gb": 1}
    six = videos(folder, "six", six_questions) | model | {"group_by_media": True}
    for name, keys, steps in (("DPO", pairs, 3), ("SFT with six questions on each video", six, 2)):
        times = race({"mmsp": ours(keys), "stock": stock(keys)}, steps, same_tokens=False)
        record(name, ratio(times["stock"], times["mmsp"]))

    keys = videos(folder, "sft", lambda clip: [question(clip)]) | model
    times = race({"two": ours(keys), "one": ours(keys, 1)})
    record("Two ranks against one", ratio(times["one"], times["two"]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
