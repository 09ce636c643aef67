"""A step of distillation, against stock `transformers` on each whole sample."""

import pytest
import torch

from mmsp_models import sizes
from mmsp_models.layers import head
from mmsp_models.layers.divergence import Logits, divergences
from stock import gkd, reference
from support import commands, watchers
from support.data import MEDIA_ROWS, TEXT_ROWS, chat
from support.predictions import read_lines
from support.runs import Result, assert_exact, run_keys, train

ON_LABELS = {"stage": "gkd", "lmbda": 0}
ON_POLICY = {"stage": "gkd", "lmbda": 1, "num_generations": 2, "max_completion_length": 5, "log_completions": True}
NEVER_SAMPLED = {"stage": "gkd", "lmbda": 1e-9, "max_completion_length": 5}  # The teacher stays in memory.

# Each row with the teacher's columns, and then that row as the teacher should see it.
_VIEWS = [
    (
        chat("<video>What happens?", "Noise, and more of it.", videos=["long.mp4"], teacher_videos=["short.mkv"]),
        chat("<video>What happens?", "Noise, and more of it.", videos=["short.mkv"]),
    ),
    (
        chat("<video>Why?", "By chance.", videos=["long.mp4"], teacher_prompt="It is noise. <video>Why, then?"),
        chat("It is noise. <video>Why, then?", "By chance.", videos=["long.mp4"]),
    ),
    (
        chat("Hi", "Ho", "What is it?", "A dot.", teacher_prompt="What is <image>?", teacher_images=["small.jpg"]),
        chat("Hi", "Ho", "What is <image>?", "A dot.", images=["small.jpg"]),
    ),
    (MEDIA_ROWS[2], MEDIA_ROWS[2]),
]
ROWS = [row for row, _ in _VIEWS]
OTHER_FRAMES = {"teacher_video_fps": 4, "teacher_video_max_pixels": 64 * 64}
SEEN_BY_TEACHER = [seen | {"fps": 4, "max_pixels": 64 * 64} for _, seen in _VIEWS]


def in_this_process(folder, output, **keys):
    keys = run_keys(folder, output, keys)
    del keys["plot_loss"]
    commands.train(keys.pop("output_dir"), **keys)
    return Result(output, [], [])


def stock_step(result, folder, rows, teacher_rows, media, keys):
    teacher = keys.get("teacher_model", folder)
    if keys["lmbda"] == 1:
        lines = read_lines(result.folder / "completions.jsonl")
        assert len(lines) == 2 * len(rows)
    else:
        lines = gkd.labels_of(folder, rows, media)
    student = reference.load(folder), folder, rows
    return gkd.step(student, (reference.load(teacher), teacher, teacher_rows), media, lines, keys)


@pytest.mark.parametrize("top_k", [None, 7])
@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_the_loss_in_chunks_is_that_of_the_whole_logits(beta, top_k, monkeypatch):
    monkeypatch.setattr(sizes, "_LOGITS_PER_CHUNK", 12 * 50)
    monkeypatch.setattr(head, "_BACKWARD_COLUMNS", 16)
    torch.manual_seed(0)
    student = Logits(torch.randn(30, 8, requires_grad=True), torch.randn(53, 8, requires_grad=True))
    teacher = Logits(torch.randn(30, 12), torch.randn(50, 12))
    weights = torch.rand(30)
    ours = divergences(student, teacher, beta, top_k)
    whole = gkd.divergence(student.hidden @ student.weight[:50].T, teacher.hidden @ teacher.weight.T, beta, top_k)
    assert torch.allclose(ours.double(), whole, rtol=1e-5, atol=1e-6)
    gradients = [torch.autograd.grad((weights * values).sum(), student) for values in (ours, whole)]
    assert all((found - wanted).norm() < 1e-5 * wanted.norm() for found, wanted in zip(*gradients, strict=True))

    no_tokens = divergences(
        student._replace(hidden=student.hidden[:0]), teacher._replace(hidden=teacher.hidden[:0]), beta, top_k
    )
    assert not any(gradient.any() for gradient in torch.autograd.grad(no_tokens.sum(), student))


@pytest.mark.parametrize(
    "keys",
    [
        ON_LABELS | {"beta": 0, "sft_alpha": 0.4},
        ON_LABELS | {"beta": 1, "gkd_logits_topk": 9, "temperature": 2},
        NEVER_SAMPLED | {"beta": 0.3, "sft_alpha": 0.4, "offload_teacher_model": True},
        ON_POLICY | {"beta": 0},
        ON_POLICY | {"beta": 1, "temperature": 0.7},
        ON_POLICY | {"gkd_logits_topk": 9},
    ],
    ids=["labels-forward", "labels-reverse", "labels-between", "own-forward", "own-reverse", "own-between"],
)
def test_each_kind_of_beta_with_a_teacher_of_another_width(keys, tiny, dataset, tmp_path):
    folder = tiny("qwen2")
    keys = keys | {"teacher_model": tiny("qwen3_moe", seed=1, hidden=96)}
    result = in_this_process(folder, tmp_path / "out", **dataset(TEXT_ROWS), **keys)
    assert_exact(result, folder, stock_step(result, folder, TEXT_ROWS, TEXT_ROWS, None, keys))


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "teacher", "ranks", "keys"),
    [
        ("qwen2_5_vl", "qwen3_vl", 3, ON_LABELS | {"sequence_parallel_size": "auto", "max_tokens_per_rank": 150}),
        ("qwen3_5", None, 2, ON_POLICY | {"sequence_parallel_size": 2, "beta": 1}),
        ("qwen3_vl", "qwen3_5_moe", 2, NEVER_SAMPLED | {"sequence_parallel_size": 1, "expert_parallel_size": 2}),
    ],
)
def test_on_ranks_a_teacher_sees_other_frames(family, teacher, ranks, keys, tiny, dataset, media, tmp_path):
    folder = tiny(family)
    keys = keys | OTHER_FRAMES | ({"teacher_model": str(tiny(teacher, seed=1))} if teacher else {})
    result = train(ranks, folder, tmp_path / "out", **dataset(ROWS), **keys)
    assert_exact(result, folder, stock_step(result, folder, ROWS, SEEN_BY_TEACHER, media, keys))


@pytest.mark.ranks
def test_a_teacher_that_ran_ahead_is_freed_before_the_student_trains(tiny, dataset, tmp_path):
    keys = ON_LABELS | {"teacher_model": str(tiny("qwen2_5_vl", seed=1)), "sft_alpha": 1} | dataset(MEDIA_ROWS[2:])
    result = train(2, tiny("qwen2_5_vl"), tmp_path / "out", watchers.work, sequence_parallel_size=2, **keys)
    assert [set(work["models"]) for work in result.watched] == [{1}, {1}]


@pytest.mark.ranks
@pytest.mark.parametrize("keys", [ON_POLICY, NEVER_SAMPLED], ids=["own", "labels"])
def test_on_a_gpu_a_video_that_both_see_is_decoded_once(keys, gpu, tiny, dataset, media, tmp_path):
    folder = tiny("qwen2_5_vl")
    rows = [MEDIA_ROWS[2], TEXT_ROWS[1]]
    keys = keys | {"teacher_model": str(tiny("qwen2_5_vl", seed=1)), "enable_liger_kernel": False}
    result = train(2, folder, tmp_path / "out", watchers.work, gpu, sequence_parallel_size=2, **dataset(rows), **keys)
    assert_exact(result, folder, stock_step(result, folder, rows, rows, media, keys))
    by_rank = [[(path, pair) for path, pairs in work["decoded"] for pair in pairs] for work in result.watched]
    assert any(by_rank) and all(len(decoded) == len(set(decoded)) for decoded in by_rank)
