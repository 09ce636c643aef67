"""All that release 0.1.0 stored opens and resumes. `fixtures/release_0_1/write.sh` made the folders."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from mmsp.commands.answer import predicting
from mmsp.commands.train.startup import run
from mmsp.config import load_config
from mmsp.errors import UserError
from mmsp.planning.hardware import read_profile
from support import commands
from support.predictions import read_lines
from support.runs import read_log

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The project has moved to a machine that lacks the cache of preprocessed data."""
    home = shutil.copytree(FIXTURES / "release_0_1", tmp_path / "project")
    video_run = FIXTURES / "format_1/video_run"
    shutil.copytree(FIXTURES / "format_1/model", home / "text_model")
    shutil.copytree(video_run / "model", home / "video_model")
    shutil.copy(video_run / "rows.json", home / "pairs.json")
    for clip in video_run.glob("*.mp4"):
        shutil.copy(clip, home)
    monkeypatch.chdir(home)


def losses(folder):
    return [line.get("loss") or line["eval_loss"] for line in read_log(folder)]


def resume(name, **keys):
    run(load_config(f"{name}.yaml", resume_from_checkpoint=f"{name}/checkpoint-2", output_dir="again", **keys))


@pytest.mark.parametrize(("name", "weights"), [("full", "model.safetensors"), ("dpo", "adapter_model.safetensors")])
def test_a_run_resumes_to_the_same_losses_and_weights(name, weights, capsys):
    resume(name)
    assert losses("again") == pytest.approx(losses(name), rel=1e-5)
    torch.testing.assert_close(load_file(f"again/{weights}"), load_file(f"{name}/{weights}"), rtol=1e-4, atol=1e-5)
    assert "as this version reads them" not in capsys.readouterr().err


def test_a_run_resumes_although_its_rows_are_now_cut_otherwise(capsys):
    resume("cut")
    assert len(losses("again")) == 4 and losses("again")[:2] == losses("cut")[:2]
    assert "its rows in the same order, as this version reads them" in capsys.readouterr().err


def test_a_run_with_other_rows_is_still_refused():
    rows = Path("rows.jsonl")
    rows.write_text("".join(rows.read_text().splitlines(keepends=True)[1:]))
    with pytest.raises(UserError, match=r"the order of the rows .*changed since\. Undo that"):
        resume("cut")


def test_a_store_trains_without_its_dataset():
    run(load_config("full.yaml", dataset=None, output_dir="new", val_by_media=False))
    assert losses("new") == pytest.approx(losses("full"), rel=1e-5)


def test_a_run_and_its_export_answer_alike_and_export_again():
    exported = commands.export(Path("export"), output_dir="cut", model_name_or_path="text_model")
    torch.testing.assert_close(load_file(exported / "model.safetensors"), load_file("cut_export/model.safetensors"))
    expected = commands.chat("Why?", model_name_or_path="cut_export")
    for keys in ({"adapter_name_or_path": "cut"}, {"model_name_or_path": "cut_export", "adapter_name_or_path": "cut"}):
        assert np.allclose(commands.chat("Why?", **keys), expected, atol=1e-5)


def test_a_prediction_keeps_its_answers_and_its_rows(capsys):
    expected = read_lines(Path("answers/generated_predictions.jsonl"))
    journal = Path("answers/mmsp_answers.jsonl")
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:-1]))
    predicting.run(load_config("full.yaml", predict_dir="answers", max_new_tokens=3, seed=1))
    assert "2 of them were answered before" in capsys.readouterr().err
    found = read_lines(Path("answers/generated_predictions.jsonl"))
    assert [(line["label"], line["predict"]) for line in found] == [
        (line["label"], line["predict"]) for line in expected
    ]


def test_a_sampled_prediction_gains_samples_and_keeps_its_own(capsys):
    journal = Path("answers/mmsp_answers.jsonl")
    first, *old = read_lines(journal)
    first["settings"] |= {"do_sample": True, "temperature": 0.95, "top_p": 0.7, "top_k": 50, "seed": 1}
    journal.write_text("".join(json.dumps(line) + "\n" for line in (first, *old)))
    keys = {"predict_dir": "answers", "max_new_tokens": 3, "seed": 1, "num_return_sequences": 2, "logprobs": True}
    predicting.run(load_config("full.yaml", **keys))
    found = read_lines(Path("answers/generated_predictions.jsonl"))
    assert [(line["row"], line["tokens"], line["logprobs"]) for line in found[::2]] == [
        (line["row"], line["tokens"], None) for line in old
    ]
    assert [line["sample"] for line in found] == [0, 1] * 3 and "null for 3 answers" in capsys.readouterr().err


def test_the_refusal_of_a_prediction_on_a_recognised_file_names_the_key():
    row = {"video": str(min(Path().glob("*.mp4"))), "duration": 7, "question": "Q?", "question_type": "needle"}
    Path("mlvu.json").write_text(json.dumps([row | {"candidates": ["Red", "Blue"], "answer": "Red"}]))
    keys = {"model_name_or_path": "video_model", "eval_dataset": "mlvu.json", "predict_dir": "a", "max_new_tokens": 1}
    predicting.run(load_config(**keys, recognize_datasets=False))
    journal = Path("a/mmsp_answers.jsonl")
    journal.write_text(journal.read_text().replace('"version": 2', '"version": 1'))
    with pytest.raises(UserError, match="set recognize_datasets: false to go on"):
        predicting.run(load_config(**keys))


def test_a_profile_opens():
    stored = json.loads(Path("profile.json").read_text())
    assert read_profile("profile.json").memory_bytes == stored["memory_bytes"]
