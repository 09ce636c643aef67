"""Eight samples of 128 tokens on one 3k-token video, at full depth: `mmsp predict` against one call of `generate`.

Both run on two CPU cores in fp32, and take turns.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

from harness.common import make_clip, make_dataset, make_model, python, question
from harness.figures import record
from harness.race import ratio

SAMPLES = 8
NEW_TOKENS = 128
SECONDS = 24  # Of video.
TURNS = 2
RANKS = {"one rank of two threads": 1, "two ranks": 2}


def _ours(keys: dict[str, Any], ranks: int, folder: Path) -> float:
    keys = keys | {"sequence_parallel_size": ranks, "predict_dir": folder}
    flags = [f"{key}={value}" for key, value in keys.items()]
    python("-m", "mmsp.predict", *flags, cores=2, NPROC_PER_NODE=ranks, OMP_NUM_THREADS=2 // ranks)
    lines = (folder / "mmsp_answers.jsonl").read_text().splitlines()[1:]
    _require_same_work([json.loads(line)["tokens"] for line in lines])
    return json.loads((folder / "predict_results.json").read_text())["predict_runtime"]


def _stock(keys: dict[str, Any]) -> float:
    script = Path(__file__).with_name("harness") / "baseline_answers.py"
    arguments = keys["model_name_or_path"], keys["dataset_dir"] / "rows.json", NEW_TOKENS, SAMPLES
    result = json.loads(python(script, *arguments, cores=2, OMP_NUM_THREADS=2).splitlines()[-1])
    _require_same_work(result["answers"])
    return result["seconds"]


def _require_same_work(answers: list[list[int]]) -> None:
    """Both sides compute all answers until the longest has ended, so only that one's length matters."""
    if len(answers) != SAMPLES or max(map(len, answers)) != NEW_TOKENS:
        raise SystemExit(f"The answers have {[len(answer) for answer in answers]} tokens.")


def main(folder: Path) -> None:
    keys = make_dataset(folder, "rows", [question(make_clip(folder / "clip.mp4", SECONDS))])
    keys |= {"model_name_or_path": make_model(folder), "num_return_sequences": SAMPLES, "max_new_tokens": NEW_TOKENS}
    stock = []
    ours: dict[str, list[float]] = {name: [] for name in RANKS}
    for turn in range(TURNS):
        stock.append(_stock(keys))
        for name, ranks in RANKS.items():
            ours[name].append(_ours(keys, ranks, folder / f"turn{turn}_ranks{ranks}"))
    for name, seconds in ({"generate": stock} | ours).items():
        print(f"  {name}: {', '.join(f'{each:.1f}' for each in seconds)} s", flush=True)
    figures = [f"{ratio(stock, seconds)} on {name}" for name, seconds in ours.items()]
    record("Speed-up of 8 samples of 128 tokens, against one batched call of `generate`", "; ".join(figures))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
