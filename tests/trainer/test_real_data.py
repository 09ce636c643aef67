"""Real photos, videos and conversations, and real weights."""

import json

import pytest

from support import reference
from support.data import chat
from support.runs import train

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAMW = {"optim": "adamw_torch", "max_grad_norm": 1, "global_batch_size": 2}


def curves(model, tmp_path, **keys):
    logs = [train(d, model, tmp_path / str(d), sequence_parallel_size=d, **ADAMW | keys).log for d in (1, 2)]
    first, second = ([line[key] for line in log for key in ("loss", "grad_norm")] for log in logs)
    assert second == pytest.approx(first, rel=1e-4)
    return [line["loss"] for line in logs[0]]


@pytest.mark.parametrize("name", ["mllm_demo", "mllm_video_demo"])
def test_photos_and_videos_give_one_curve_at_sp_sizes_1_and_2(name, tiny, cases, tmp_path):
    keys = {"dataset": name, "dataset_dir": str(cases), "template": "qwen2_vl", "learning_rate": 3e-3, "max_steps": 6}
    losses = curves(tiny("qwen2_5_vl"), tmp_path, **keys)
    assert losses[-1] < losses[0]


def test_real_weights_give_one_curve_at_sp_sizes_1_and_2(cases, tmp_path):
    keys = {"dataset": "alpaca_en_demo", "dataset_dir": str(cases), "learning_rate": 2e-5, "max_steps": 2}
    losses = curves(SMOL, tmp_path, disable_shuffling=True, **keys)
    rows = json.loads((cases / "alpaca_en_demo.json").read_text())[:2]
    turns = [["\n".join(filter(None, [row["instruction"], row["input"]])), row["output"]] for row in rows]
    batch = [reference.model_inputs(SMOL, chat(*texts)) for texts in turns]
    assert losses[0] == pytest.approx(reference.sft_loss(reference.load(SMOL), batch).item(), rel=1e-4)
