"""Which model a config stands for, wherever its folders have moved, and which rows a score is about."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

from mmsp.commands.results.finding import find_result
from mmsp.errors import UserError
from stock import preferences, reference
from support import commands
from support.data import chat, write_dataset
from support.predictions import read_lines

ROWS = [chat(f"Question {number}?", f"Answer {number}.") for number in range(20)]
STEPS = {"max_steps": 2, "save_steps": 1, "learning_rate": 0.01}


@pytest.fixture(scope="module")
def project(tiny, tmp_path_factory):
    """A base, an SFT run that holds rows out, and two DPO runs: one goes on with its adapter, one adds another."""
    home = tmp_path_factory.mktemp("project")
    shutil.copytree(tiny("qwen2"), home / "base")
    write_dataset(home / "data", preferences.TEXT_PAIRS, "pairs", **preferences.PAIR_COLUMNS)
    keys = write_dataset(home / "data", ROWS) | {"model_name_or_path": home / "base"}
    commands.train(home / "saves/sft", val_size=4, add_tokens="zq", **keys, **STEPS)
    keys |= {"stage": "dpo", "dataset": "pairs", "adapter_name_or_path": home / "saves/sft"}
    commands.train(home / "saves/dpo", **keys, **STEPS)
    commands.train(home / "saves/stacked", create_new_adapter=True, **keys, **STEPS)
    return home


def taken(home, **keys):
    """Returns the folders of the model that a command takes, from its base up."""
    keys = {key: ",".join(str(home / name) for name in value.split(",")) for key, value in keys.items()}
    stack = find_result(commands.config_of(**keys), refuses_other_base=True).stack
    return [name.removeprefix(f"{home}/") for name in (stack.base.name, *stack.adapters)]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"output_dir": "saves/sft"}, ["saves/sft"]),
        ({"output_dir": "saves/dpo"}, ["saves/dpo"]),
        ({"output_dir": "saves/dpo", "adapter_name_or_path": "saves/sft"}, ["saves/dpo"]),
        ({"output_dir": "saves/stacked"}, ["saves/sft", "saves/stacked"]),
        ({"output_dir": "saves/stacked", "adapter_name_or_path": "saves/sft"}, ["saves/sft", "saves/stacked"]),
        ({"output_dir": "saves/sft", "adapter_name_or_path": "saves/sft/checkpoint-1"}, ["saves/sft/checkpoint-1"]),
        ({"output_dir": "saves/dpo", "adapter_name_or_path": "saves/dpo/checkpoint-1"}, ["saves/dpo/checkpoint-1"]),
        ({"output_dir": "saves/sft", "resume_from_checkpoint": "saves/dpo/checkpoint-1"}, ["saves/dpo/checkpoint-1"]),
        ({"output_dir": "scores", "adapter_name_or_path": "saves/stacked"}, ["saves/sft", "saves/stacked"]),
        ({"output_dir": "scores"}, []),
    ],
)
def test_a_config_stands_for_the_same_model_after_a_move(keys, expected, project, tmp_path):
    keys = keys | {"model_name_or_path": "base"}
    assert taken(project, **keys) == ["base", *expected]
    moved = project.rename(tmp_path / "moved")
    try:
        assert taken(moved, **keys) == ["base", *expected]
        if expected:
            del keys["model_name_or_path"]
            assert taken(moved, **keys) == ["base", *expected]
    finally:
        moved.rename(project)


def test_another_base_is_never_taken_for_the_run(project, tiny, tmp_path):
    other = {"model_name_or_path": str(tiny("qwen2", seed=1))}
    for keys in ({"output_dir": "saves/sft"}, {"output_dir": "saves/dpo", "adapter_name_or_path": "saves/sft"}):
        with pytest.raises(UserError, match="was not trained on what is now"):
            taken(project, **keys, **other)
    home = shutil.copytree(project, tmp_path / "copy")
    reference.load(tiny("qwen2", seed=1)).save_pretrained(home / "base")
    with pytest.raises(UserError, match="was not trained on what is now"):
        taken(home, model_name_or_path="base", resume_from_checkpoint="saves/sft/checkpoint-1")


def test_an_adapter_is_not_applied_to_an_export_that_has_it(project, tmp_path):
    first, second = (commands.export(tmp_path / name, output_dir=project / "saves" / name) for name in ("sft", "dpo"))
    keys = {"model_name_or_path": str(second), "adapter_name_or_path": "saves/sft", "output_dir": "saves/dpo"}
    assert taken(project, **keys) == [str(second)]
    keys = {"model_name_or_path": str(first), "adapter_name_or_path": "saves/stacked"}
    assert taken(project, **keys) == [str(first), "saves/stacked"]


def test_val_size_stands_for_the_rows_that_the_run_held_out(project, tmp_path):
    run = project / "saves/sft"
    held_out = [line["row"] for line in read_lines(run / "held_out_rows.jsonl")]
    data = write_dataset(tmp_path / "data", ROWS) | {"val_size": 4, "seed": 1}
    exported = commands.export(tmp_path / "export", output_dir=run)
    (entry,) = json.loads((exported / "mmsp_settings.json").read_text())["held_out"]
    assert entry["rows"] == held_out and entry["name"] != "rows"
    renamed = write_dataset(tmp_path / "data", [*ROWS, chat("One more?", "Yes.")], "renamed")
    cases = [
        {"output_dir": run, "max_samples": 10},
        {"output_dir": project / "saves/dpo", "val_size": 0.5},
        {"model_name_or_path": exported} | renamed,
    ]
    for number, keys in enumerate(cases):
        lines = commands.predict(tmp_path / str(number), **data | keys).lines
        assert [line["row"] for line in lines] == held_out
    commands.train(tmp_path / "further", model_name_or_path=exported, max_steps=1, **data)
    assert [line["row"] for line in read_lines(tmp_path / "further/held_out_rows.jsonl")] == held_out

    write_dataset(tmp_path / "data", [row | {"id": number} for number, row in enumerate(ROWS[::-1])])
    write_dataset(tmp_path / "data", preferences.TEXT_PAIRS, "pairs", **preferences.PAIR_COLUMNS)
    for name in ("rows", "pairs"):
        with pytest.raises(UserError, match="val_size would score rows that it was trained on"):
            commands.predict(tmp_path / "refused", output_dir=project / "saves/dpo", **data | {"dataset": name})


def write_rows(path, word):
    path.write_text("".join(json.dumps(chat(f"{word} {number}?", f"{number}.")) + "\n" for number in range(12)))


def held_out_by(folder):
    return {(Path(line["dataset"]).name, line["row"]) for line in read_lines(folder / "held_out_rows.jsonl")}


def test_no_stage_scores_what_an_earlier_one_trained_on(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("a.jsonl"), "First")
    write_rows(Path("b.jsonl"), "Second")
    commands.train("one", model_name_or_path=tiny("qwen2"), dataset="a.jsonl", val_size=3, max_steps=1)
    both = {"dataset": "./a.jsonl,b.jsonl", "val_size": 6, "seed": 1}
    commands.train("two", adapter_name_or_path="one", max_steps=1, **both)
    first, second = held_out_by(Path("one")), held_out_by(Path("two"))
    assert {entry for entry in second if entry[0] == "a.jsonl"} == first and len(second) == 6
    for model in ("one", "two"):
        lines = commands.predict(f"scores of {model}", adapter_name_or_path=model, **both).lines
        assert {(Path(line["dataset"]).name, line["row"]) for line in lines} == second
    assert "Warning: the model was trained on" not in capsys.readouterr().err

    commands.train("all", adapter_name_or_path="one", dataset="./a.jsonl", max_steps=1)
    keys = {"adapter_name_or_path": "all", "dataset": "a.jsonl", "val_size": 3}
    for command in (commands.predict, commands.train):
        with pytest.raises(UserError, match="val_size would score rows that it was trained on"):
            command("refused", **keys)
    shutil.copy("a.jsonl", "copy.jsonl")
    commands.predict("named", adapter_name_or_path="all", eval_dataset="copy.jsonl")
    assert "Warning: the model was trained on copy.jsonl" in capsys.readouterr().err
    replayed = Path("a.jsonl").read_text().splitlines(keepends=True)[0]
    Path("mixed.jsonl").write_text(replayed + Path("b.jsonl").read_text())
    assert len(commands.predict("new", **keys | {"dataset": "mixed.jsonl"}).lines) == 3


@pytest.mark.parametrize("template", [None, "qwen"])
def test_a_store_alone_keeps_its_held_out_rows_in_the_next_stage(template, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("a.jsonl"), "First")
    keys = {"tokenized_path": "store", "val_size": 3, "max_steps": 1, "template": template}
    commands.train("one", model_name_or_path=tiny("qwen2"), dataset="a.jsonl", **keys)
    Path("a.jsonl").unlink()
    commands.train("two", adapter_name_or_path="one", seed=7, **keys)
    commands.train("three", adapter_name_or_path="two", seed=8, **keys)
    assert held_out_by(Path("one")) == held_out_by(Path("two")) == held_out_by(Path("three"))


def test_a_base_is_never_guessed_by_its_name_alone(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny("qwen2"), "m/models/other")
    shutil.copytree(tiny("qwen2", seed=1), "other")
    rows = write_dataset(tmp_path / "rows", ROWS)
    pairs = write_dataset(tmp_path / "pairs", preferences.TEXT_PAIRS, **preferences.PAIR_COLUMNS) | {"stage": "dpo"}
    commands.train("sft", model_name_or_path="m/models/other", **rows, **STEPS)
    Path("m/models/other").rename("m/models/renamed")
    with pytest.raises(UserError, match="was not trained on what is now"):
        commands.train("further", adapter_name_or_path="sft", **rows, **STEPS)
    with pytest.raises(UserError, match="was not trained on what is now"):
        commands.train("refused", model_name_or_path="other", ref_model="sft", **pairs, **STEPS)
    keys = {"model_name_or_path": "m/models/renamed", "adapter_name_or_path": "sft", "ref_model": "sft"}
    assert commands.train("dpo", **keys, **pairs, max_steps=1)[0]["loss"] == pytest.approx(math.log(2))


def test_an_export_or_a_checkpoint_as_output_dir_is_never_taken_for_its_base(project, tmp_path):
    run = project / "saves/sft"
    adapter = commands.export(tmp_path / "adapter", output_dir=run, export_adapter=True)
    whole = commands.export(tmp_path / "whole", output_dir=run)
    assert taken(project, model_name_or_path="base", output_dir=str(adapter)) == ["base", str(adapter)]
    assert taken(project, output_dir="saves/sft/checkpoint-1") == ["base", "saves/sft/checkpoint-1"]
    assert taken(project, output_dir=str(whole)) == [str(whole)]
    with pytest.raises(UserError, match="holds a model, and model_name_or_path names another"):
        taken(project, model_name_or_path="base", output_dir=str(whole))
    with pytest.raises(UserError, match="misspelt holds no trained model"):
        taken(project, output_dir="misspelt")


def test_an_adapter_counts_once_also_where_no_record_says_so(project, tiny, tmp_path):
    whole = commands.export(tmp_path / "whole", output_dir=project / "saves/sft")
    (whole / "mmsp_settings.json").unlink()
    assert taken(project, model_name_or_path=str(whole), adapter_name_or_path="saves/sft") == [str(whole)]
    other = str(tiny("qwen2", seed=1))
    assert taken(project, model_name_or_path=other, adapter_name_or_path="saves/sft") == [other, "saves/sft"]
    with pytest.raises(UserError, match=r"was trained further from .*sft, and so includes it"):
        taken(project, model_name_or_path="base", adapter_name_or_path="saves/sft,saves/dpo")


def test_a_sharded_checkpoint_may_sit_on_another(tiny, tmp_path):
    keys = write_dataset(tmp_path, ROWS[:2]) | {"finetuning_type": "full"} | STEPS
    commands.train(tmp_path / "first", model_name_or_path=tiny("qwen2"), **keys)
    commands.train(tmp_path / "second", model_name_or_path=tmp_path / "first/checkpoint-1", **keys)
    checkpoint = tmp_path / "second/checkpoint-2"
    exported = commands.export(tmp_path / "export", resume_from_checkpoint=checkpoint)
    expected = commands.chat("Why?", model_name_or_path=tmp_path / "second")
    for model in (checkpoint, exported):
        assert np.array_equal(commands.chat("Why?", model_name_or_path=model), expected)


def test_a_4_bit_adapter_is_one_model_under_each_key(tiny, tmp_path):
    rows = write_dataset(tmp_path / "rows", ROWS[:2]) | {"eval_dataset": "rows"}
    pairs = write_dataset(tmp_path / "pairs", preferences.TEXT_PAIRS, **preferences.PAIR_COLUMNS) | {"stage": "dpo"}
    adapter = tmp_path / "adapter"
    trained = commands.train(adapter, model_name_or_path=tiny("qwen2"), quantization_bit=4, **rows, **STEPS)
    evaluated = commands.train(tmp_path / "eval", model_name_or_path=adapter, do_train=False, do_eval=True, **rows)
    assert evaluated[-1]["eval_loss"] == pytest.approx(trained[-1]["eval_loss"])
    for kind in ("lora", "full"):
        keys = {"model_name_or_path": adapter, "ref_model": adapter, "finetuning_type": kind, "max_steps": 1}
        assert commands.train(tmp_path / kind, **keys, **pairs)[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
