"""Which model a config stands for, wherever its folders have moved, and which rows a score is about."""

import json
import shutil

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
    assert "rows" not in json.loads((exported / "mmsp_settings.json").read_text())["held_out"]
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

    write_dataset(tmp_path / "data", ROWS[::-1])
    write_dataset(tmp_path / "data", preferences.TEXT_PAIRS, "pairs", **preferences.PAIR_COLUMNS)
    for name in ("rows", "pairs"):
        with pytest.raises(UserError, match="val_size would score rows that it was trained on"):
            commands.predict(tmp_path / "refused", output_dir=project / "saves/dpo", **data | {"dataset": name})
