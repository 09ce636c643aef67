"""Scores during a run, the best checkpoint, and the rows that are held out."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from mmsp.config import load_config
from mmsp.errors import UserError
from mmsp.export import export
from stock import answers, reference
from support import watchers
from support.data import TEXT_ROWS, chat, write_dataset
from support.predictions import GREEDY, Predictions, read_lines
from support.runs import train

ADAMW = {"optim": "adamw_torch", "learning_rate": 0.01, "max_grad_norm": 1}


def evaluations(result):
    return {line["current_steps"]: line for line in result.log if "eval_loss" in line}


def steps_of_checkpoints(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*"))


@torch.no_grad()
def stock_loss(model, folder, rows):
    return reference.sft_loss(model, [reference.model_inputs(folder, row) for row in rows]).item()


@torch.no_grad()
def stock_accuracy(model, folder, row):
    inputs = reference.model_inputs(folder, row)
    labels = inputs.pop("labels")[0, 1:]
    return (model(**inputs).logits[0, :-1].argmax(1) == labels)[labels != -100].double().mean().item()


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "keys"), [("qwen3_moe", {"moe_aux_loss_coef": 0}), ("qwen3_5_text", {"deepspeed": "z3"})]
)
def test_scores_during_a_run_are_those_of_its_model(family, keys, tiny, tmp_path):
    sets = {"first": [chat("Hi", "aaa"), chat("Ho", "aaaaa")], "second": [chat("Well?", "aab")]}
    for name, rows in sets.items():
        write_dataset(tmp_path, rows, name)
    if "deepspeed" in keys:
        (tmp_path / "z3.json").write_text(json.dumps({"zero_optimization": {"stage": 3}}))
        keys = {"deepspeed": str(tmp_path / "z3.json")}
    keys = keys | ADAMW | GREEDY | {"dataset": "first", "eval_dataset": "first,second", "dataset_dir": str(tmp_path)}
    keys |= dict.fromkeys(["eval_on_start", "eval_on_each_dataset", "compute_accuracy", "predict_with_generate"], True)
    keys |= {"max_steps": 3, "sequence_parallel_size": 2, "do_predict": True, "max_new_tokens": 3}
    result = train(2, tiny(family), tmp_path / "out", **keys)
    assert evaluations(result).keys() == {0, 3}
    for line, folder in zip(evaluations(result).values(), (tiny(family), result.folder), strict=True):
        model = reference.load(folder)
        for prefix, rows in {
            "": sets["first"] + sets["second"],
            "first_": sets["first"],
            "second_": sets["second"],
        }.items():
            assert line[f"eval_{prefix}loss"] == pytest.approx(stock_loss(model, folder, rows), rel=1e-4)
            accuracy = sum(stock_accuracy(model, folder, row) for row in rows) / len(rows)
            assert line[f"eval_{prefix}accuracy"] == pytest.approx(accuracy)
            said = [answers.text(folder, answers.greedy(model, folder, row, max_new_tokens=3)[0]) for row in rows]
            right = [text.strip() == row["messages"][1]["content"] for text, row in zip(said, rows, strict=True)]
            assert line[f"eval_{prefix}exact_match"] == sum(right) / len(rows)
    assert line["eval_accuracy"] > 0 and line["eval_exact_match"] > 0
    assert Predictions(result.folder).results["predict_bleu-4"] == line["eval_bleu-4"]


@pytest.mark.ranks
def test_the_best_checkpoint_survives_the_limit_and_resuming_and_stops_the_run(tiny, dataset, tmp_path):
    """The run is told that a high loss is good, so its first evaluation stays the best."""
    model, folder = tiny("qwen2"), tmp_path / "out"
    keys = dataset(TEXT_ROWS) | ADAMW | {"eval_dataset": "rows", "finetuning_type": "lora", "eval_steps": 1}
    keys |= {"load_best_model_at_end": True, "greater_is_better": True, "early_stopping_steps": 4}
    keys |= {"save_steps": 3, "save_total_limit": 1, "sequence_parallel_size": 2}
    train(2, model, folder, max_steps=3, **keys)
    assert steps_of_checkpoints(folder) == [1, 3]
    result = train(2, model, folder, max_steps=9, **keys)
    losses = {step: line["eval_loss"] for step, line in evaluations(result).items()}
    assert list(losses) == [1, 2, 3, 4, 5] and steps_of_checkpoints(folder) == [1, 5]
    for adapter, step in ((folder, 1), (folder / "checkpoint-1", 1), (folder / "checkpoint-5", 5)):
        loss = stock_loss(reference.load_with_adapter(model, adapter), model, TEXT_ROWS)
        assert loss == pytest.approx(losses[step], rel=1e-4) and losses[1] > 1.01 * losses[5]
    state = json.loads((folder / "trainer_state.json").read_text())
    assert (state["best_model_checkpoint"], state["best_metric"]) == (str(folder / "checkpoint-1"), losses[1])
    assert json.loads((folder / "eval_results.json").read_text())["eval_loss"] == losses[1]
    assert (
        "already finished"
        in train(1, model, folder, watchers.said, max_steps=9, **keys | {"sequence_parallel_size": 1}).watched[0][-1]
    )

    fifth = {"adapter_name_or_path": str(folder / "checkpoint-5"), "finetuning_type": "lora"} | dataset(TEXT_ROWS)
    assert train(1, model, tmp_path / "next", **fifth).log[0]["loss"] == pytest.approx(losses[5], rel=1e-4)
    with pytest.raises(UserError, match="checkpoint in output_dir, which this run would remove"):
        train(1, model, folder, overwrite_output_dir=True, **fifth)
    merged = train(1, folder / "checkpoint-5", tmp_path / "other", **dataset(TEXT_ROWS))
    assert merged.log[0]["loss"] == pytest.approx(losses[5], rel=1e-4)


@pytest.mark.ranks
def test_a_checkpoint_without_its_optimiser_is_a_plain_model(tiny, dataset, tmp_path):
    keys = dataset(TEXT_ROWS) | ADAMW | {"eval_dataset": "rows", "eval_steps": 1, "max_steps": 2, "save_steps": 1}
    keys |= {"save_only_model": True, "load_best_model_at_end": True, "greater_is_better": True}
    with pytest.raises(UserError, match=r"metric_for_best_model is eval_acuracy, and this run reports loss. More"):
        train(1, tiny("qwen2"), tmp_path / "out", metric_for_best_model="eval_acuracy", **keys)
    result = train(2, tiny("qwen2"), tmp_path / "out", **keys)
    for folder, step in ((result.folder, 1), (result.folder / "checkpoint-2", 2)):
        loss = stock_loss(reference.load(folder), folder, TEXT_ROWS)
        assert loss == pytest.approx(evaluations(result)[step]["eval_loss"], rel=1e-4)
    assert not list(result.folder.glob("*/*.distcp"))


def test_an_adapter_is_exported_without_merging(tmp_path):
    """From a checkpoint of format version 1, which has only its sharded files."""
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1/video_run", tmp_path / "run")
    keys = {"model_name_or_path": str(run / "model"), "export_adapter": True}
    export(load_config(resume_from_checkpoint=str(run / "out/checkpoint-2"), export_dir=str(tmp_path / "a"), **keys))
    export(load_config(adapter_name_or_path=str(tmp_path / "a"), export_dir=str(tmp_path / "b"), **keys))
    stored = load_file(run / "out/adapter_model.safetensors")
    for name in "ab":
        assert reference.load_with_adapter(run / "model", tmp_path / name).peft_config["default"].r
        torch.testing.assert_close(load_file(tmp_path / name / "adapter_model.safetensors"), stored, rtol=0, atol=0)
        assert not (tmp_path / name / "config.json").exists()


@pytest.mark.ranks
def test_whole_videos_are_held_out_and_listed(tiny, dataset, tmp_path):
    clips = [["one.mp4"], ["three.mp4"], ["short.mkv"], ["one.mp4", "three.mp4"]] * 3
    rows = [chat("<video>" * len(names) + f"What {n}?", f"Noise {n}.", videos=names) for n, names in enumerate(clips)]
    keys = dataset(rows) | GREEDY | {"val_size": 2, "learning_rate": 0.01, "max_new_tokens": 1}
    by_row = train(1, tiny("qwen2_vl"), tmp_path / "rows", watchers.said, val_by_media=False, **keys)
    assert any("training also uses" in line and "val_by_media" in line for line in by_row.watched[0])
    result = train(1, tiny("qwen2_vl"), tmp_path / "out", watchers.said, do_predict=True, **keys)
    held_out = [line["row"] for line in read_lines(result.folder / "held_out_rows.jsonl")]
    assert held_out == [2, 6, 10]
    assert not any("training also uses" in line for line in result.watched[0])
    assert [line["label"] for line in Predictions(result.folder).lines] == [f"Noise {n}." for n in held_out]
