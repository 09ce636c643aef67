"""A whole job through `mmsp.api`: rows and functions go in, and results and reasons come out."""

import threading
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from mmsp import api
from support.data import TEXT_ROWS, chat
from support.runs import command, read_log

QUICK = {"max_steps": 4, "max_new_tokens": 2, "plot_loss": False}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_from_rows_to_an_export(tiny):
    events = []

    def watch(event):
        events.append((event.kind, event.step))
        assert event.folder.is_dir() if event.kind == "checkpoint" else event.metrics["epoch"]
        return np.int64(event.step) == 3

    config = api.load_config(model_name_or_path=tiny("qwen2"), output_dir=Path("run"), dataset=TEXT_ROWS, **QUICK)
    scored = {"eval_dataset": TEXT_ROWS[:2], "eval_metrics": [{"tokens": lambda completion_ids: [2, 4]}]}
    run = api.train(config, callbacks=[watch], save_steps=2, **scored)
    assert events == [("log", 1), ("log", 2), ("checkpoint", 2), ("log", 3), ("evaluation", 3), ("checkpoint", 3)]
    assert run.folder == Path("run") and run.metrics["eval_tokens"] == 3 and run.metrics["train_loss"] > 0
    assert [line["step"] for line in run.log] == [1, 2, 3, 3]

    finished = api.train(config, dataset=[dict(row) for row in TEXT_ROWS])
    assert [line["step"] for line in finished.log] == [1, 2, 3, 3, 4] and api.train(config) == finished

    merged = api.export(output_dir=run.folder, export_dir="merged")
    answers = [
        api.predict(config, eval_dataset=TEXT_ROWS).answers,
        api.predict(model_name_or_path=merged, eval_dataset=TEXT_ROWS, predict_dir="p", max_new_tokens=2).answers,
    ]
    assert answers[0] == answers[1] and [line["label"] for line in answers[0]][1] == "Hello"


def test_rows_mean_the_same_in_every_container(tiny, media):
    Path("small.jpg").symlink_to(media / "small.jpg")
    rows = [chat("<image>What?", text, images=["small.jpg"]) for text in ("Noise.", "Dots.")]
    with_pictures = [row | {"images": [Image.open("small.jpg")], "id": np.int64(1)} for row in rows]
    selected = datasets.Dataset.from_list(with_pictures[::-1]).select([1, 0])
    tokens = []
    for given in (rows, with_pictures, selected, pd.DataFrame(rows), [rows]):
        config = api.load_config(model_name_or_path=tiny("qwen2_vl"), dataset=given)
        tokens.append(api.shard_sample(config, row=1)[0].ids.tolist())
    assert all(ids == tokens[0] for ids in tokens)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dataset": datasets.DatasetDict(train=None, test=None)}, "dataset is a DatasetDict.*one of train, test"),
        ({"dataset": [{"text": {1}}]}, "Row 0 of dataset cannot be stored: it holds a set"),
        ({"dataset": []}, "lacks dataset"),
        ({"dataset": TEXT_ROWS, "callbacks": [object()]}, "A callback is a function"),
    ],
)
def test_a_mistake_is_named(keys, message, tiny):
    with pytest.raises(api.USER_ERRORS, match=message):
        api.train(model_name_or_path=tiny("qwen2"), output_dir="run", **keys)


@pytest.mark.ranks
def test_ranks_call_the_functions_of_the_program_and_give_it_their_reason(tiny):
    """The functions hold a lock, which cannot be pickled, and change this process's variables."""
    lock = threading.Lock()
    seen = []

    def locked(labels, trainer_state):
        with lock:
            seen.append(labels)
            return [1 / (2 - trainer_state.global_step)] * len(labels)

    keys = {"dataset": TEXT_ROWS, "eval_dataset": TEXT_ROWS[1:2], "eval_steps": 1, "sequence_parallel_size": 2}
    keys |= {"eval_metrics": [locked], "metric_for_best_model": "locked", "output_dir": "run"}
    with pytest.raises(api.USER_ERRORS, match=r"metric locked raised ZeroDivisionError.* from checkpoint-2") as caught:
        api.train(model_name_or_path=tiny("qwen2"), callbacks=lambda event: seen.append(event.kind), **keys, **QUICK)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert seen == ["log", ["Hello"], "evaluation", "checkpoint", "log", ["Hello"]]
    assert read_log("run")[1]["eval_locked"] == 1


PROGRAM = """
import os, sys, threading
from mmsp import api

rows = [{"prompt": "Hi", "response": "Hello"}]
config = api.load_config(model_name_or_path=sys.argv[1], output_dir="run", dataset=rows, eval_dataset=rows)
callbacks = [lambda event: True] if os.environ["RANK"] == "0" else []
run = api.train(config, callbacks=callbacks, sequence_parallel_size=2)
merged = api.export(config, export_dir="merged")
found = api.predict(config, max_new_tokens=1, eval_metrics={"half": lambda: [0.5]})
is_exported = (merged / "config.json").exists()
# One that is left could abort the process while Python shuts down.
assert not [thread for thread in threading.enumerate() if "_watch_store" in thread.name or "_beat" in thread.name]
# Both ranks write at once, so the line is one text.
print(f"outcome {run.log[-1]['step']} {is_exported} {found.metrics['predict_half']}", flush=True)
"""


@pytest.mark.ranks
def test_a_program_under_torchrun_gets_the_outcome_on_every_rank(tiny):
    Path("job.py").write_text(PROGRAM)
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    done = command(*launcher, "job.py", tiny("qwen2"))
    assert done.stdout.count("outcome 1 True 0.5") == 2, done.stderr
