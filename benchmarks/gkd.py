"""A step of distillation with four answers on each video, at full depth, and the memory of its loss."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from harness.common import make_model, question
from harness.figures import record
from harness.hollow import META
from harness.live import Live
from harness.race import ours, race, ratio, stock, videos
from mmsp_models.layers.divergence import Logits, divergences
from mmsp_models.tiny import REAL_SHAPES

ANSWERS = 4
NEVER_SAMPLES = 1e-9  # At this lmbda the teacher runs in every step, on the dataset's answers.
ANSWERS_TOKENS = (8192, 32768, 131072)


def _answers(clip: str) -> list[dict[str, Any]]:
    texts = [f"{number}. A pattern of small coloured squares drifts to the right." for number in range(ANSWERS)]
    return [question(clip, answer=text) for text in texts]


def speed(folder: Path) -> None:
    teacher = make_model(folder, seed=1)
    keys = videos(folder, "answers", _answers) | {"model_name_or_path": make_model(folder), "group_by_media": True}
    keys |= {"stage": "gkd", "teacher_model": teacher, "lmbda": NEVER_SAMPLES, "temperature": 1}
    times = race({"mmsp": ours(keys), "stock": stock(keys, "--teacher", teacher)}, steps=2, same_tokens=False)
    record("Distillation with four answers on each video", ratio(times["stock"], times["mmsp"]))


def _peak_of_the_loss(tokens: int) -> int:
    shape = REAL_SHAPES["9B"]

    def logits(trains: bool) -> Logits:
        options: dict[str, Any] = {"device": META, "dtype": torch.bfloat16, "requires_grad": trains}
        return Logits(*(torch.empty(rows, shape.hidden, **options) for rows in (tokens, shape.vocabulary)))

    student = logits(trains=True)
    teacher = logits(trains=False)
    with Live() as live:
        divergences(student, teacher, beta=0.5).sum().backward()
    return live.peak


def memory() -> None:
    peaks = ", ".join(f"{_peak_of_the_loss(tokens) / 2**30:.1f}" for tokens in ANSWERS_TOKENS)
    whole_logits = max(ANSWERS_TOKENS) * REAL_SHAPES["9B"].vocabulary * torch.float32.itemsize
    record(
        "Counted: the loss's peak memory for Qwen3.5-9B's head, at 8k, 32k and 128k tokens of answers",
        f"{peaks} GiB with the head's gradient; one model's logits would take {whole_logits / 2**30:.0f} GiB at 128k",
    )


if __name__ == "__main__":
    memory()
    with tempfile.TemporaryDirectory() as scratch:
        speed(Path(scratch))
