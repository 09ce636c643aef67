"""The user's own metrics, the intervals, and the test of a difference."""

import asyncio
import json
import re
import sys

import numpy as np
import pytest
import torch
from scipy import stats

from mmsp.config import load_config
from mmsp.config.keys import ScoreKeys
from mmsp.errors import UserError
from mmsp.scoring.chance import estimate, p_value
from mmsp.scoring.choosing import check_arguments, choose_metrics
from mmsp.scoring.functions import TrainerState
from mmsp_processors.notes import beside_metrics, note_unread, sentences

LINES = [
    {"prompt": "system\nBe brief.\nuser\nWhy?\nassistant\n<think>\n", "predict": "Hm.</think>So.", "label": ""},
    {"prompt": "user\nWhich?\nassistant\n", "predict": "B", "label": "B", "tokens": [7, 8]},
]
COLUMNS = [{"start": 1}, {"start": 2, "options": ["a"]}]


def metrics_of(*listed):
    return choose_metrics(load_config(eval_metrics=list(listed)).part(ScoreKeys), {}, None, loads_functions=True)


def score(*listed):
    return metrics_of(*listed).score(LINES, COLUMNS, TrainerState(3, 9, 0.5))


def test_a_metric_is_called_as_trl_calls_a_reward_function():
    calls = []

    def meddling(completions, options, **_):
        completions.clear()
        options[1].clear()
        return [0, 0]

    def watching(**arguments):
        calls.append(arguments)
        return [None, 0.5]

    scores = score(meddling, watching, "choice_accuracy")
    assert calls == [
        {
            "prompts": [
                [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}],
                [{"role": "user", "content": "Which?"}],
            ],
            "completions": [[{"role": "assistant", "content": text}] for text in ("<think>\nHm.</think>So.", "B")],
            "completion_ids": [None, [7, 8]],
            "trainer_state": TrainerState(global_step=3, max_steps=9, epoch=0.5),
            "labels": [None, "B"],
            "start": [1, 2],
            "options": [None, ["a"]],
        }
    ]
    assert scores.values == {"meddling": 0, "watching": 0.5, "choice_accuracy": 1}
    assert [line["scores"] for line in scores.lines] == [{"meddling": 0}, scores.values]


def test_a_metric_may_be_written_in_any_usual_way(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "a lab").mkdir()
    (tmp_path / "a lab/its_neighbour.py").write_text("WEIGHT = 2")
    (tmp_path / "a lab/json.py").write_text(
        "from its_neighbour import WEIGHT\n"
        "def miou(start): return [WEIGHT * value for value in start]\n"
        "class Length:\n"
        "    def __call__(self, completions, **kwargs): return [len(text) for text in completions]\n"
    )
    (tmp_path / "lab_metrics.py").write_text("def truth(completions): return (True, float('nan'))")

    async def judged(completions):
        await asyncio.sleep(0)
        return np.array([1, 2])

    async def in_a_notebook():
        tensors = {"tensors": lambda start: list(torch.tensor(start))}
        return score("a lab/json.py:miou", "a lab/json.py:Length", "lab_metrics:truth", judged, tensors)

    assert asyncio.run(in_a_notebook()).values == {"miou": 3, "Length": 11.5, "truth": 1, "judged": 1.5, "tensors": 1.5}
    assert sys.modules["json"] is json


def test_the_rewards_of_time_r1_and_ms_swift_run_as_they_are():
    class ORM:
        def __call__(self, completions, **kwargs):
            return ["B" in text for text in completions]

    class OfMessages:
        def __call__(self, completions, **kwargs):
            return ["B" in completion[0]["content"] for completion in completions]

    def of_texts(completions, **kwargs):
        return [bool(re.search("B", text)) for text in completions]

    scores = score(ORM, OfMessages, of_texts, {"object": ORM()})
    assert scores.values == {"ORM": 0.5, "OfMessages": 0.5, "of_texts": 0.5, "object": 0.5}


def test_a_column_that_a_metric_may_read_is_not_called_unread():
    notes = set()
    note_unread({"start": 1}, (), "column", notes)
    (notice,) = sentences("rows", dict.fromkeys(notes, 2), rows=2)
    assert beside_metrics(notice).startswith("In the dataset rows, the column start (2 rows) is not shown to the model")


def test_video_r1s_reward_gets_rows_of_one_problem_type():
    def accuracy_reward(completions, start, **kwargs):
        return [value if kwargs["problem_type"][0] == "OCR" else -value for value in start]

    columns = [{"problem_type": kind, "start": start} for start, kind in enumerate(["OCR", "free-form"] * 2)]
    scores = metrics_of(accuracy_reward).score(LINES * 2, columns, TrainerState())
    assert [line["scores"]["accuracy_reward"] for line in scores.lines] == [0, -1, 2, -3]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: 1 / 0, r"raised ZeroDivisionError at line \d+ of .*test_own_metrics.py: division by zero\.$"),
        (lambda completions: [text.strip() + 1 for text in completions], r'raised AttributeError.*\[0\]\["content"\]'),
        (lambda: sys.exit(3), "raised SystemExit"),
        (lambda: [1], "returned 1 value for 2 answers"),
        (lambda: {"a": 1, "b": 2}, "returned a dict for 2 answers"),
        (lambda: [1, "2"], "returned '2' for answer 1"),
        (lambda: [float("inf"), 1], "returned inf for answer 0"),
    ],
)
def test_a_metric_that_fails_is_named_and_stops_no_other(function, message):
    scores = score({"broken": function, "sound": lambda: [1, 1]})
    assert scores.values == {"sound": 1}
    with pytest.raises(UserError, match=f"^The metric broken {message}".replace("$", " Advice")):
        scores.raise_failures("Advice")


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("iou", "iou is no built-in score. Is miou meant"),
        (lambda: 0, "a lambda has no name"),
        ("m.py", "FILE.py:function"),
        ("m.py:loss", "rename that metric"),
        (["m.py:miou", "mIoU"], "two metrics would both be reported as miou"),
        ("absent.py:f", "Cannot load the metric absent.py:f, because of FileNotFoundError"),
        ("broken.py:f", "SyntaxError.*line 1"),
        ("m.py:g", "defines only f"),
        ("m.py:f", "The metric f takes solution, and mmsp can give it prompts, .*, start"),
        ("<python>:f", "was a function of a Python program"),
    ],
)
def test_a_mistake_in_eval_metrics_is_named_before_any_answer(metric, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text("def f(completions, solution, **kwargs): ...")
    (tmp_path / "broken.py").write_text("def f(")
    with pytest.raises(UserError, match=message):
        check_arguments(metrics_of(*metric if isinstance(metric, list) else [metric]), ["start"])


def test_a_dataset_cannot_name_code_to_run():
    with pytest.raises(UserError, match="may list only built-in scores"):
        choose_metrics(load_config().part(ScoreKeys), {"theirs": ["os:getcwd"]}, None, loads_functions=True)


def test_the_interval_resamples_whole_videos():
    """Asking the same question ten times tells nothing new, and must not narrow the interval."""
    of_videos = np.random.default_rng(0).random(200)
    once = estimate(of_videos, range(200))
    repeated = estimate(of_videos.repeat(10), np.arange(200).repeat(10).tolist())
    assert repeated.interval == pytest.approx(once.interval) and (repeated.rows, repeated.groups) == (2000, 200)
    assert once.interval == pytest.approx(tuple(stats.ttest_1samp(of_videos, 0).confidence_interval()), abs=0.003)
    assert estimate([1, 0], ["a", "a"]).interval is None
    for value in (0, 1):
        exact = stats.binomtest(5 * value, 5).proportion_ci()
        assert estimate([value] * 5, range(5)).interval == pytest.approx(tuple(exact))


def test_a_difference_is_tested_on_whole_videos():
    assert p_value([1] * 15 + [-1] * 5, range(20)) == pytest.approx(stats.binomtest(15, 20).pvalue, abs=0.01)
    assert p_value([1] * 40, [0, 1] * 20) == pytest.approx(0.5, abs=0.04)
    assert p_value([0] * 40, range(40)) == 1
