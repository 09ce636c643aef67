"""The guide's way from real videos to a served model, with no key but those that name things."""

import json
import math

import numpy as np
import pytest
import torch

from mmsp import plan, preprocess
from mmsp.commands.answer import predicting
from mmsp.commands.train.startup import run
from mmsp.config import load_config
from stock import answers, reference
from support import commands
from support.data import REAL_CLIP_ROWS
from support.predictions import read_lines
from support.runs import read_log

pytestmark = [pytest.mark.slow, pytest.mark.quick]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_from_videos_to_a_served_model(tiny, real_media, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = tiny("qwen2_5_vl")
    rows = [row | {"videos": [str(real_media / row["videos"][0])]} for row in REAL_CLIP_ROWS]
    wrong = {"role": "assistant", "content": "Nothing."}
    pairs = [row | {"messages": row["messages"][:1], "chosen": row["messages"][1], "rejected": wrong} for row in rows]
    write_rows(tmp_path / "rows.jsonl", rows)
    write_rows(tmp_path / "pairs.jsonl", pairs)
    (tmp_path / "sft.yaml").write_text(f"model_name_or_path: {model}\ndataset: rows.jsonl\noutput_dir: sft\n")

    assert preprocess.main(["sft.yaml"]) == 0 and plan.main(["sft.yaml"]) == 0
    assert "Rows: 2 kept, of which 0 shortened; 0 skipped" in capsys.readouterr().out

    run(load_config("sft.yaml"))
    losses = [line["loss"] for line in read_log("sft")]
    with torch.no_grad():
        inputs = [reference.model_inputs(model, row, real_media) for row in rows]
        untrained = reference.sft_loss(reference.load(model), inputs).item()
    assert losses[0] == pytest.approx(untrained, rel=1e-4) and losses[2] < losses[1] < losses[0]
    assert (tmp_path / "sft/training_loss.png").exists() and (tmp_path / "sft/checkpoint-3").is_dir()
    run(load_config("sft.yaml"))
    assert "has already finished" in capsys.readouterr().err

    run(load_config("sft.yaml", stage="dpo", dataset="pairs.jsonl", adapter_name_or_path="sft", output_dir="dpo"))
    losses = [line["loss"] for line in read_log("dpo")]
    assert losses[0] == pytest.approx(math.log(2)) and losses[2] < losses[0]

    # An untrained model never ends an answer, so this one limit is set.
    predicting.run(load_config("sft.yaml", output_dir="dpo", eval_dataset="rows.jsonl", max_new_tokens=4))
    assert "Warning: the model was trained on rows.jsonl" in capsys.readouterr().err
    merged = commands.export(tmp_path / "merged", output_dir="dpo")
    served = [answers.greedy(reference.load(merged), merged, row, real_media, 4) for row in rows]
    found = [line["tokens"] for line in read_lines(tmp_path / "dpo/mmsp_answers.jsonl")[1:]]
    assert sorted(found) == sorted(tokens for tokens, _ in served)
    logits = commands.chat("What is shown?", model_name_or_path=merged, video=rows[0]["videos"][0])
    assert np.allclose(logits, served[0][1][0], atol=1e-4)
