"""Sixteen questions on one 4k-token video, at full depth: `mmsp predict` against stock `generate`. CPU ranks, fp32."""

import json
import tempfile
from pathlib import Path

from harness.common import make_clip, make_dataset, make_model, python, question
from harness.figures import record

QUESTIONS = 16
NEW_TOKENS = 32


def main(folder: Path) -> None:
    clip = make_clip(folder / "clip.mp4", 32)
    model = make_model(folder)
    keys = make_dataset(folder, "questions", [question(clip, f"What happens in part {n}?") for n in range(QUESTIONS)])
    keys |= {"model_name_or_path": model, "do_sample": False, "max_new_tokens": NEW_TOKENS}
    keys |= {"sequence_parallel_size": 2, "predict_dir": folder / "answers"}
    python(
        "-m", "mmsp.predict", *(f"{key}={value}" for key, value in keys.items()), NPROC_PER_NODE=2, OMP_NUM_THREADS=1
    )
    seconds = json.loads((folder / "answers/predict_results.json").read_text())["predict_runtime"]
    _, *lines = map(json.loads, (folder / "answers/mmsp_answers.jsonl").read_text().splitlines())
    answers = [line["tokens"] for line in sorted(lines, key=lambda line: line["row"])]

    script = Path(__file__).with_name("harness") / "baseline_answers.py"
    output = python(script, model, keys["dataset_dir"] / "rows.json", NEW_TOKENS, OMP_NUM_THREADS=2)
    stock = json.loads(output.splitlines()[-1])
    same = sum(ours == theirs for ours, theirs in zip(answers, stock["answers"], strict=True))
    figures = f"{stock['seconds'] / seconds:.1f}, and {same} of {QUESTIONS} answers are equal"
    record("Speed-up of 16 questions on one video, against `generate` asked one by one", figures)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
