"""The answers that predictions and evaluations keep, and `mmsp score` and `mmsp compare` on them."""

import json
import re
import shutil
from pathlib import Path

import pytest

from mmsp import api, compare, score
from mmsp.errors import UserError
from mmsp.scoring.folder import read_lines, read_results, write_lines
from support.data import chat, write_dataset
from support.runs import command

METRICS = """
def late(start, trainer_state, **kwargs):
    return [value * (1 + trainer_state.global_step % 2) for value in start]

def length(completions, completion_ids, **kwargs):
    return [len(ids) for ids in completion_ids]

def broken(completions, **kwargs):
    raise ValueError("no judge")
"""
ROWS = [
    chat("<video>When?\nuser\nNow.", f"{start} to 9 s", videos=[video], start=start, kind=kind)
    for start, video, kind in [(1, "one.mp4", "a"), (2, "three.mp4", ["a", "b"]), (6, "one.mp4", "b")]
]


@pytest.fixture
def keys(tiny, dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.py").write_text(METRICS)
    return dataset(ROWS) | {"model_name_or_path": tiny("qwen2_vl"), "eval_dataset": "rows", "max_new_tokens": 2}


@pytest.fixture
def run(keys):
    return keys | {"output_dir": "run", "max_steps": 2, "eval_steps": 1, "plot_loss": False}


def lines_in(folder):
    return read_lines(Path(folder) / "generated_predictions.jsonl")


def test_a_prediction_describes_itself_and_is_scored_again_without_its_model(keys, tmp_path, capsys):
    model = shutil.copytree(keys["model_name_or_path"], tmp_path / "model")
    result = api.predict(**keys | {"model_name_or_path": model}, predict_dir="out", score_by="kind")
    printed = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert printed[:5] == ["predict_miou", "predict_r@0.3", "predict_r@0.5", "predict_r@0.7", "predict_miou/kind=a"]
    assert "predict_rouge-l" in result.metrics and "predict_rouge-l" not in printed
    assert [line["group"] for line in result.answers] == [0, 1, 0]
    assert result.answers[2]["label_time_ranges"] == [[6, 9]] and result.answers[2]["scores"]["miou"] == 0
    results = read_results(Path("out"))
    assert results["model"]["model_name_or_path"] == str(model) and results["settings"]["max_new_tokens"] == 2
    assert results["data"]["rows"]["source"] == str(tmp_path / "data/rows.json")
    assert results["scores"]["miou"] == {
        "value": 0,
        "interval": [0, pytest.approx(0.842, abs=1e-3)],
        "rows": 3,
        "groups": 2,
    }

    shutil.rmtree(model)
    assert score.main(["out"]) == 0 and lines_in("out") == result.answers and read_results(Path("out")) == results
    Path("m.py").write_text(METRICS + "def turns(prompts): return [len(prompt) for prompt in prompts]")
    assert score.main(["out", "eval_metrics=m.py:late,m.py:turns"]) == 0
    stored = json.loads(Path("out/predict_results.json").read_bytes())
    assert (
        stored.items()
        >= (
            result.metrics
            | {"predict_late": 3, "predict_late/kind=a": 1.5, "predict_late/kind=b": 4, "predict_turns": 1}
        ).items()
    )

    Path("m.py").unlink()  # A folder never makes mmsp run the code that it names.
    assert score.main(["out"]) == 0 and "predict_late " in capsys.readouterr().out


def test_columns_are_given_only_from_the_rows_that_were_answered(keys, tmp_path, capsys):
    api.predict(**keys, predict_dir="out")
    moved = Path("data").rename("moved")
    assert (
        score.main(["out", "eval_metrics=m.py:late"]) == 2 and "dataset_dir or eval_dataset" in capsys.readouterr().err
    )
    write_dataset(moved, [row | {"new": "column"} for row in ROWS])
    assert (
        score.main(["out", "dataset_dir=moved", "score_by=new"]) == 0 and "miou/new=column" in capsys.readouterr().out
    )
    write_dataset(moved, ROWS[::-1])
    assert score.main(["out", "dataset_dir=moved", "eval_metrics=m.py:late"]) == 2
    assert "has changed since the answers" in capsys.readouterr().err


def test_no_answer_is_lost_to_a_metric_that_fails(keys, capsys):
    keys |= {"predict_dir": "out", "eval_metrics": "m.py:broken,m.py:late"}
    with pytest.raises(
        UserError, match=r"The metric broken raised ValueError at line 9 of .*m\.py: no judge"
    ) as caught:
        api.predict(**keys)
    assert isinstance(caught.value.__cause__, ValueError)
    assert [line["scores"] for line in lines_in("out")] == [{"late": 1}, {"late": 2}, {"late": 6}]
    Path("m.py").write_text(METRICS.replace('raise ValueError("no judge")', "return [1, 1, 1]"))
    assert api.predict(**keys).metrics["predict_broken"] == 1 and "3 of them were answered" in capsys.readouterr().err


def test_a_run_keeps_each_evaluation_and_chooses_by_any_score(run, capsys):
    run |= {"eval_metrics": "m.py:late,m.py:broken", "metric_for_best_model": "LATE", "load_best_model_at_end": True}
    result = api.train(**run)
    said = capsys.readouterr().err
    assert said.count("The metric broken") == 1 and re.search(r"step 2/2  eval_loss \S+  eval_late 3.0000\n", said)
    assert (result.best_checkpoint, result.metrics["eval_late"]) == (Path("run/checkpoint-1"), 6)
    assert [lines_in(f"run/mmsp_evaluations/step-{step}")[0]["scores"] for step in (1, 2)] == [{"late": 2}, {"late": 1}]
    assert "mmsp_evaluations/" in Path("run/.gitignore").read_text()

    assert score.main(["run", "eval_metrics=m.py:length"]) == 0
    assert capsys.readouterr().out.splitlines()[0] == "step 1  eval_length 2.0000  eval_late 6.0000"
    assert compare.main(["run/checkpoint-1", "run/checkpoint-2"]) == 0
    assert "3 answers given at step 2" in capsys.readouterr().out


def test_a_run_that_cannot_choose_is_saved_and_goes_on_once_the_metric_is_mended(run):
    run |= {"eval_metrics": "m.py:broken", "metric_for_best_model": "broken"}
    with pytest.raises(UserError, match=r"metric broken raised .* The answers are in .*step-1. .* from checkpoint-1"):
        api.train(**run)
    assert len(lines_in("run/mmsp_evaluations/step-1")) == 3
    Path("m.py").write_text(METRICS.replace('raise ValueError("no judge")', "return [1, 1, 1]"))
    assert [line["step"] for line in api.train(**run).log if "eval_broken" in line] == [1, 2]


def test_the_evaluations_of_an_overwritten_run_stay_until_the_new_one_has_saved(run):
    api.train(**run, eval_metrics="m.py:late")
    run |= {"eval_metrics": "m.py:length", "overwrite_output_dir": True, "eval_on_start": True, "max_steps": 1}

    def scores_by_step():
        return {path.name: list(lines_in(path)[0]["scores"]) for path in Path("run/mmsp_evaluations").iterdir()}

    with pytest.raises(UserError, match="The callback <lambda> raised ZeroDivisionError"):
        api.train(**run, callbacks=lambda event: 1 / 0)
    assert scores_by_step() == {"step-1": ["late"], "step-2": ["late"]}
    api.train(**run)
    assert scores_by_step() == {"step-0": ["length"], "step-1": ["length"]}


def test_a_metric_for_the_best_model_that_no_row_can_have_is_refused_at_once(run):
    with pytest.raises(UserError, match="No row has a label or columns of the kind that box_iou needs"):
        api.train(**run, predict_with_generate=True, metric_for_best_model="box_iou")
    with pytest.raises(UserError, match="reports a value of its own as eval_accuracy"):
        api.train(**run, compute_accuracy=True, eval_metrics={"accuracy": len})
    assert not Path("run/trainer_log.jsonl").exists()


def test_runs_and_predictions_are_set_side_by_side(run, keys, capsys):
    for name, rate in (("a", 0.01), ("b $x$", 0.02)):
        api.train(**run | {"output_dir": name}, learning_rate=rate, eval_metrics="miou")
    api.predict(**keys, predict_dir="base")
    capsys.readouterr()
    assert compare.main(["a", "b $x$", "base"]) == 0
    printed = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert printed[0] == "A a a run at step 2, with 3 answers given at step 2"
    assert "learning_rate 0.01 0.02 -" in printed and not any(line.startswith("max_steps") for line in printed)
    assert "miou " + " ".join(["0.0000 (0.0000 to 0.8419)"] * 3) in printed
    assert printed[-2:] == [
        "C against A, on the 3 rows that both have answered:",
        "miou +0.0000 within chance (p = 1.000)",
    ]
    assert Path("compare.png").read_bytes().startswith(b"\x89PNG")


def write_answers(folder, right, labels="AB" * 15):
    """Writes LLaMA-Factory's file, with that many right answers."""
    Path(folder).mkdir()
    lines = [
        {"prompt": "Which?", "predict": label if n < right else "C", "label": label} for n, label in enumerate(labels)
    ]
    write_lines(Path(folder), lines)


def test_a_difference_is_judged_on_the_same_rows_only(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, right in {"a": 10, "near": 13, "far": 25}.items():
        write_answers(name, right)
    write_answers("other", 25, labels="BA" * 15)
    assert compare.main(["a", "near", "far", "other"]) == 0
    printed = capsys.readouterr().out
    assert re.findall(r"(\S+) +(\w+) chance", printed) == [("+0.1000", "within"), ("+0.5000", "beyond")]
    assert "D cannot be tested against A, since they have not answered the same rows." in printed
    for arguments, message in ((["a"], "from 2 to 26"), (["a", "absent"], "does not exist"), (["a", "."], "neither")):
        assert compare.main(arguments) == 2 and message in capsys.readouterr().err


@pytest.mark.ranks
def test_another_programs_answers_are_scored_without_torch_and_stay_as_they_are(tmp_path):
    write_answers(tmp_path / "theirs", right=15)
    before = {path: path.read_bytes() for path in (tmp_path / "theirs").iterdir()}
    done = command("-X", "importtime", "-m", "mmsp", "score", tmp_path / "theirs", "eval_metrics=choice_accuracy")
    assert done.stdout.split()[:2] == ["predict_choice_accuracy", "0.5000"] and " torch\n" not in done.stderr
    assert {path: path.read_bytes() for path in (tmp_path / "theirs").iterdir()} == before
