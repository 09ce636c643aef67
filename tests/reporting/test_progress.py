"""Slow work shows that it goes on, and quick work shows nothing."""

import io
import sys
import time
from contextlib import contextmanager

import pytest

from mmsp import progress
from stock.preferences import PAIR_COLUMNS, TEXT_PAIRS
from support import watchers
from support.predictions import GREEDY
from support.runs import train


class Screen(io.StringIO):
    is_terminal = False

    def isatty(self):
        return self.is_terminal

    def wait_for(self, text):
        deadline = time.monotonic() + 30
        while text not in self.getvalue():
            assert time.monotonic() < deadline, self.getvalue()
            time.sleep(0.01)


@contextmanager
def screen(monkeypatch, is_terminal):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", shown := Screen())
        patch.setenv("TERM", "xterm")
        patch.setenv("FORCE_COLOR", "1")  # A notebook sets it.
        shown.is_terminal = is_terminal
        yield shown


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_slow_work_is_shown(is_terminal, monkeypatch):
    with screen(monkeypatch, is_terminal) as shown:
        monkeypatch.setattr(progress, "SECONDS_BEFORE_BAR", 600)
        assert list(progress.counting("abc", "Spelling", "letters")) == ["a", "b", "c"] and not shown.getvalue()
        for name in ("SECONDS_BEFORE_BAR", "SECONDS_BEFORE_LINE"):
            monkeypatch.setattr(progress, name, 0)
        with progress.working("Starting"), progress.working("Loading \x1b[2J[red]", 4, "layers") as task:
            task.advance(3)
            shown.wait_for("3 of 4 layers, 0:00:")
    assert r"Loading \x1b[2J[red]" in shown.getvalue()
    assert ("━" in shown.getvalue()) == is_terminal


def tasks_and_lines():
    return watchers._calls(progress._Display, "add", lambda _, task: task), watchers._calls(progress, "printable", str)


@pytest.mark.ranks
def test_each_part_of_a_run_shows_its_progress(tiny, dataset, tmp_path):
    keys = dataset(TEXT_PAIRS, **PAIR_COLUMNS) | GREEDY | {"stage": "dpo", "eval_dataset": "rows", "save_steps": 1}
    keys |= {"learning_rate": 0.01, "predict_with_generate": True, "max_new_tokens": 1, "overwrite_cache": True}
    ((tasks, lines),) = train(1, tiny("qwen3"), tmp_path / "out", tasks_and_lines, **keys).watched
    counted = {task.title.split()[0].strip(",") for task in tasks if task.done and task.total in (None, task.done)}
    assert counted >= {"Preprocessing", "Loading", "Scoring", "Computing", "Training", "Evaluating", "Answering"}
    assert counted >= {"Writing", "Checking"} and any(task.title.startswith("Hashing") for task in tasks)
    assert "loss 0.6931  accuracy 0.00  margin 0.000  grad norm " in lines[0] and "lr 1.00e-02" in lines[0]
