"""Real photos, videos and conversations, and real weights."""

import pytest

from stock import curves, reference
from support.data import REAL_CLIP_ROWS, REAL_PHOTO_ROWS, chat
from support.runs import train

pytestmark = pytest.mark.ranks

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAMW = {"optim": "adamw_torch", "max_grad_norm": 1, "global_batch_size": 2, "disable_shuffling": True}


@pytest.mark.parametrize("rows", [REAL_PHOTO_ROWS, REAL_CLIP_ROWS], ids=["photos", "clips"])
def test_real_media_follow_the_curve_of_transformers(rows, with_template, dataset, real_media, tmp_path):
    model = with_template("qwen2_5_vl", "qwen2_5_vl")
    keys = ADAMW | dataset(rows) | {"media_dir": str(real_media), "learning_rate": 3e-3, "max_steps": 4}
    log = train(2, model, tmp_path / "out", sequence_parallel_size=2, template="qwen2_vl", **keys).log
    curves.assert_follows(log, curves.sft(reference.load(model), model, curves.in_order(rows, keys), keys, real_media))
    assert log[2]["loss"] < log[0]["loss"]


@pytest.mark.hub
def test_real_weights_follow_the_curve_of_transformers(dataset, tmp_path):
    rows = [
        chat("Why is the sky blue?", "Air scatters blue light more than red light."),
        chat("Name three primes.", "Two, three and five.", "And the next one?", "Seven."),
        chat("Translate 'good morning' into French.", "Bonjour."),
    ]
    keys = ADAMW | dataset(rows) | {"learning_rate": 2e-5, "max_steps": 2}
    log = train(2, SMOL, tmp_path / "out", sequence_parallel_size=2, **keys).log
    curves.assert_follows(log, curves.sft(reference.load(SMOL), SMOL, curves.in_order(rows, keys), keys))
