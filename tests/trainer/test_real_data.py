"""Real photos, videos and conversations, and real weights."""

import json

import pytest

from stock import curves, reference
from support.data import chat
from support.runs import train

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAMW = {"optim": "adamw_torch", "max_grad_norm": 1, "global_batch_size": 2, "disable_shuffling": True}


@pytest.mark.parametrize("name", ["mllm_demo", "mllm_video_demo"])
def test_photos_and_videos_follow_the_curve_of_transformers(name, with_template, cases, tmp_path):
    model, rows = with_template("qwen2_5_vl", "qwen2_5_vl"), json.loads((cases / f"{name}.json").read_text())
    keys = ADAMW | {"dataset": name, "dataset_dir": str(cases), "learning_rate": 3e-3, "max_steps": 6}
    log = train(2, model, tmp_path / "out", sequence_parallel_size=2, template="qwen2_vl", **keys).log
    curves.assert_follows(log, curves.sft(reference.load(model), model, curves.in_order(rows, keys), keys, cases))
    assert log[-1]["loss"] < log[0]["loss"]


def test_real_weights_follow_the_curve_of_transformers(cases, tmp_path):
    keys = ADAMW | {"dataset": "alpaca_en_demo", "dataset_dir": str(cases), "learning_rate": 2e-5, "max_steps": 2}
    log = train(2, SMOL, tmp_path / "out", sequence_parallel_size=2, **keys).log
    rows = [
        chat("\n".join(filter(None, [row["instruction"], row["input"]])), row["output"])
        for row in json.loads((cases / "alpaca_en_demo.json").read_text())
    ]
    curves.assert_follows(log, curves.sft(reference.load(SMOL), SMOL, curves.in_order(rows, keys), keys))
