"""With default keys, a fault at any point costs at most half an hour and a step, and the same command then goes on."""

import errno
import json
import os
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from matplotlib.figure import Figure
from safetensors.torch import load_file

from mmsp.checkpoints.format import read_checkpoint
from mmsp.checkpoints.output_dir import read_run
from mmsp.commands.train.startup import run
from mmsp.config import load_config
from mmsp.errors import UserError
from mmsp.reporting.log import Log
from mmsp.trainer import checkpointing
from mmsp.trainer.evaluation import Evaluation
from mmsp.trainer.step import Step
from stock import curves, reference
from stock.preferences import PAIR_COLUMNS, pair
from support import faults, watchers
from support.data import chat
from support.predictions import GREEDY, read_lines
from support.ranks import on_ranks
from support.runs import read_log, shuffled, train

pytestmark = pytest.mark.ranks

ROWS = [chat(f"Question {number}?", f"Answer {number}.") for number in range(5)]
MINUTES_A_STEP = 20
ADAMW = {"optim": "adamw_torch", "learning_rate": 2e-3, "max_grad_norm": 1, "adam_epsilon": 1e-6}
STEPS = ADAMW | {"max_steps": 4, "global_batch_size": 1}
SUMMARIES = ("trainer_state.json", "train_results.json", "eval_results.json", "all_results.json", "training_loss.png")


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def slow_clock():
    """Each step seems to take 20 minutes. Returns the list of the steps that are begun."""
    steps = watchers._calls(Step, "train", lambda _, state, *rest: state.global_step + 1)
    checkpointing.time = SimpleNamespace(monotonic=lambda: 60 * MINUTES_A_STEP * len(steps))
    return steps


class Points:
    """Calls `action` before each step, each update and each evaluation, and before each change within a folder."""

    def __init__(self, folder):
        self.action, self._folder = None, str(folder)
        sys.addaudithook(self._audit)
        for owner, name in ((Step, "train"), (Step, "update"), (Evaluation, "__call__")):
            watchers._calls(owner, name, lambda *_, name=name, **__: self._reach(name))

    def _audit(self, event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        changes = writes or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "shutil.rmtree")
        if changes and str(arguments[0]).startswith(self._folder):
            is_torchs = event == "os.rename" and str(arguments[0]).endswith(".metadata.tmp")
            self._reach("within torch" if is_torchs else event)

    def _reach(self, point):
        action, self.action = self.action, None
        try:
            if action:
                action(point)
        finally:
            self.action = action


def outcome(folder):
    assert all((folder / name).exists() for name in SUMMARIES) and not list(folder.glob("*.tmp"))
    assert read_run(folder)["ended"] and checkpoints(folder) == ["checkpoint-3"]
    log = [(line["current_steps"], line.get("loss"), line.get("eval_loss")) for line in read_log(folder)]
    state = json.loads((folder / "trainer_state.json").read_text())
    assert len(state["log_history"]) == len(log)
    return log, (folder / "adapter_model.safetensors").read_bytes()


def _fault_at_each_point(keys, fault):
    """Returns the outcome of an unbroken run, and for each fault the outcome and the steps that were done twice."""
    folder, steps = Path(keys["output_dir"]), slow_clock()
    points, results = Points(folder), []
    Figure.savefig = lambda _, path, **__: path.write_bytes(b"")  # Drawing would take half of the test's time.

    def run_with(action):
        steps.clear()
        points.action = action
        try:
            run(load_config(**keys))
        finally:
            points.action = None

    def go_on(reached):
        run_with(None)
        results.append((outcome(folder), [step for step in steps if step <= reached]))
        shutil.rmtree(folder)

    seen, states = [], {}

    def note(point):
        """A copy of the folder is what a kill at this point would leave."""
        if steps:
            seen.append(point)
            files = tuple((path, path.stat().st_mtime_ns) for path in sorted(folder.rglob("*")) if is_lasting(path))
            if files not in states:
                states[files] = shutil.copytree(folder, folder.with_name(f"state-{len(states)}")), steps[-1]

    def is_lasting(path):
        """A new start clears the scratch folders of checkpoints, whatever they hold."""
        return path.is_file() and not (path.parent.match("checkpoint-*.tmp") or path.suffix == ".partial")

    run_with(note)
    unbroken = outcome(folder)
    shutil.rmtree(folder)
    if fault == "kill":
        for state, reached in states.values():
            state.rename(folder)
            go_on(reached)
        return unbroken, results

    def fail(point, count, first):
        """From that point on the disk is full, or else the code fails there once."""
        count += [point] if steps else []
        if fault == "disk" and len(count) > first and point in ("open", "os.mkdir"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if fault == "code" and len(count) == first + 1:
            raise ZeroDivisionError

    gone_on = {}
    failing = ("open", "os.mkdir") if fault == "disk" else ("train", "update", "__call__", "os.rename")
    for first in (number for number, point in enumerate(seen) if point in failing):
        with pytest.raises(UserError if fault == "disk" else ZeroDivisionError) as raised:
            run_with(partial(fail, count=[], first=first))
        assert fault == "code" or "No space left on device" in str(raised.value)
        # Many faults leave the same folder, from which it is enough to go on once.
        left = steps[-1], str(read_run(folder)), len(read_log(folder)), tuple(sorted(folder.rglob("*")))
        if left in gone_on:
            results.append(gone_on[left])
            shutil.rmtree(folder)
        else:
            go_on(steps[-1])
            gone_on[left] = results[-1]
    return unbroken, results


@pytest.mark.parametrize(("fault", "least_points"), [("kill", 15), ("disk", 25), ("code", 20)])
def test_a_fault_at_each_point_from_the_first_step_to_the_last_file(fault, least_points, tiny, dataset, tmp_path):
    keys = dataset(ROWS) | {"model_name_or_path": str(tiny("qwen3", layers=1)), "output_dir": str(tmp_path / "out")}
    keys |= {"max_steps": 3, "val_size": 1}
    ((unbroken, results),) = on_ranks(1, _fault_at_each_point, keys, fault, timeout=500)
    assert len(results) >= least_points and [step for step, _, _ in unbroken[0]] == [1, 2, 3, 3]
    for resumed, repeated in results:
        assert resumed == unbroken
        assert MINUTES_A_STEP * (len(repeated) - 1) <= 30


@pytest.fixture
def job(tiny, dataset, tmp_path):
    return dataset(ROWS) | STEPS | {"model": tiny("qwen3"), "folder": tmp_path / "out", "save_strategy": None}


@pytest.fixture(scope="module")
def truth(tiny):
    return curves.sft(reference.load(tiny("qwen3")), tiny("qwen3"), shuffled(ROWS, STEPS), STEPS)


def said(job):
    return job["folder"].with_suffix(".errors").read_text()


def test_a_finished_run_trains_on_and_keeps_one_temporary_checkpoint(job, truth):
    train(1, **job | {"max_steps": 1})
    result = train(2, watch=slow_clock, **job)
    assert result.watched[0] == [2, 3, 4] and checkpoints(result.folder) == ["checkpoint-4"]
    curves.assert_follows(result.log, truth)


def divide_by_zero():
    return 1 / 0


@pytest.mark.parametrize(
    "keys",
    [{"sequence_parallel_size": 2}, {"finetuning_type": "lora", "engine": "fsdp", "pipeline_parallel_size": 2}],
)
def test_the_last_good_step_is_saved_when_one_rank_fails_in_the_middle_of_the_next(keys, job, truth, tmp_path):
    job |= keys
    statuses, _ = faults.suffer(2, fault=partial(faults.in_backward, 3, 0, divide_by_zero), **job)
    assert statuses == [1, 1] and "ZeroDivisionError" in said(job) and "resumes from checkpoint-2." in said(job)
    if "finetuning_type" in keys:
        two_steps = train(2, **job | {"folder": tmp_path / "two", "max_steps": 2}).folder
        saved, wanted = (
            load_file(f / "adapter_model.safetensors") for f in (job["folder"] / "checkpoint-2", two_steps)
        )
        torch.testing.assert_close(saved, wanted, rtol=0, atol=0)
    else:
        curves.assert_follows(train(1, **job | {"sequence_parallel_size": 1}).log, truth)


def test_the_same_command_goes_on_from_where_a_named_checkpoint_led(job, truth):
    train(1, **job | {"max_steps": 1})
    job["resume_from_checkpoint"] = str(job["folder"] / "checkpoint-1")
    faults.suffer(1, fault=partial(faults.in_step, 2, 0, signal.SIGTERM), **job)
    assert "resumes from checkpoint-3." in said(job)
    shutil.rmtree(job["resume_from_checkpoint"])
    result = train(1, watch=slow_clock, **job)
    assert result.watched[0] == [4]
    curves.assert_follows(result.log, truth)
    assert train(1, watch=slow_clock, **job).watched[0] == []


def in_slurm(job_id, restarts, fault=None):
    os.environ |= {"SLURM_JOB_ID": job_id} | ({"SLURM_RESTART_COUNT": restarts} if restarts else {})
    if fault:
        faults.in_step(*fault)
    return slow_clock()


def test_an_overwritten_run_stays_until_the_new_one_has_saved_and_a_requeue_resumes(job, truth):
    folder = train(1, **job | {"finetuning_type": "lora", "max_steps": 1}).folder
    earlier = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    earlier[folder / "replaced_trainer_log.jsonl"] = earlier.pop(folder / "trainer_log.jsonl")
    job["overwrite_output_dir"] = True
    faults.suffer(1, fault=partial(in_slurm, "7", None, (2, 0, signal.SIGKILL)), **job)
    assert earlier == {path: path.read_bytes() for path in earlier}
    # It was requeued before it had saved, so the checkpoint in the folder is not its own.
    faults.suffer(1, fault=partial(in_slurm, "7", "1", (3, 0, signal.SIGKILL)), **job)
    assert checkpoints(folder) == ["checkpoint-2"] and not (folder / "adapter_model.safetensors").exists()
    faults.suffer(1, fault=partial(in_slurm, "7", "2", (1, 0, signal.SIGTERM)), **job)
    assert "resumes from checkpoint-3 if you set overwrite_output_dir=false." in said(job)
    result = train(1, watch=slow_clock, **job | {"overwrite_output_dir": False})
    assert result.watched[0] == [4]
    curves.assert_follows(result.log, truth)


def stop_in_prediction():
    from mmsp.commands.answer.journal import Journal

    faults.at_call(Journal, "add", 1, 0, lambda: os.kill(os.getpid(), signal.SIGTERM))


def test_a_prediction_after_training_goes_on_even_without_a_checkpoint(job):
    job |= GREEDY | {"eval_dataset": "rows", "do_predict": True, "generation_batch_size": 1, "max_new_tokens": 2}
    job |= {"save_strategy": "no", "max_steps": 1}
    assert faults.suffer(1, fault=stop_in_prediction, overwrite_output_dir=True, **job)[0] == [143]
    assert "goes on from there if you set overwrite_output_dir=false." in said(job)
    assert train(1, watch=slow_clock, **job).watched[0] == []
    assert len(read_lines(job["folder"] / "generated_predictions.jsonl")) == len(ROWS)
    with pytest.raises(UserError, match=r"without a checkpoint, and max_steps changed.*as model_name_or_path"):
        train(1, **job | {"max_steps": 2})


def stop_in_evaluation():
    faults.at_call(Step, "evaluate", 1, 0, lambda: os.kill(os.getpid(), signal.SIGTERM))


def test_a_signal_stops_an_evaluation_and_the_next_start_repeats_it(job):
    job |= {"eval_dataset": "rows", "eval_steps": 2}
    assert faults.suffer(1, fault=stop_in_evaluation, **job)[0] == [143] and "from checkpoint-2." in said(job)
    assert not any("eval_loss" in line for line in read_log(job["folder"]))
    assert [line["current_steps"] for line in train(1, **job).log if "eval_loss" in line] == [2, 4]
    state = json.loads((job["folder"] / "checkpoint-4/trainer_state.json").read_text())
    assert "eval_loss" in state["log_history"][-1]


def killed_on_a_slow_clock(step):
    faults.in_step(step, 0, signal.SIGKILL)
    slow_clock()


@pytest.mark.parametrize(
    ("keys", "killed", "ended"),
    [
        ({"save_steps": 3}, [2, 3], [3, 4]),
        ({"save_steps": 1}, [1, 2, 3], [1, 2, 3, 4]),
        ({"eval_dataset": "rows", "eval_steps": 2, "load_best_model_at_end": True}, [2], [2, 4]),
    ],
)
def test_a_run_that_saves_only_models_resumes_too(keys, killed, ended, job, truth):
    """The clock saves step 2, which is no scheduled step, a scheduled one, or the best."""
    job |= keys | {"save_only_model": True}
    faults.suffer(1, fault=partial(killed_on_a_slow_clock, 4), **job)
    assert checkpoints(job["folder"]) == [f"checkpoint-{step}" for step in killed]
    result = train(1, **job)
    curves.assert_follows([line for line in result.log if "loss" in line], truth)
    assert checkpoints(result.folder) == [f"checkpoint-{step}" for step in ended]
    assert not list(result.folder.glob("*/*.distcp")) and reference.load(result.folder / f"checkpoint-{ended[0]}")
    assert all(read_checkpoint(result.folder / name).manifest["kinds"] == [] for name in checkpoints(result.folder))


def with_a_tracker_that_closes_slowly():
    faults.at_call(Log, "__exit__", 1, 0, partial(time.sleep, 7))


def test_the_other_ranks_wait_for_a_tracker_that_closes_slowly(job):
    job |= {"max_steps": 1, "rank_timeout": 5}
    assert faults.suffer(2, fault=with_a_tracker_that_closes_slowly, **job) == ([0, 0], [])


def stopped_with_its_pipe():
    """Ctrl-C ends the `tee` that takes the output too."""

    def stop():
        reading, writing = os.pipe()
        os.close(reading)
        os.dup2(writing, 2)
        os.kill(os.getpid(), signal.SIGINT)

    faults.at_call(Step, "train", 2, 0, stop)


def test_a_run_saves_when_its_output_is_gone(job):
    faults.suffer(2, fault=stopped_with_its_pipe, **job)
    assert checkpoints(job["folder"]) == ["checkpoint-2"]


def disk_with_room_for(folder, what):
    """No checkpoint fits, or only once the cache of the tower's features has gone."""

    def audit(event, arguments):
        is_full = what == "the model" or any(folder.glob("tower_features.tmp/*"))
        if is_full and event == "open" and str(arguments[0]).endswith(".distcp"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.addaudithook(lambda event, arguments: audit(event, arguments) if event == "open" else None)
    return watchers.said()


@pytest.mark.parametrize("room", ["the model", "a checkpoint or the cache"])
def test_a_save_gets_what_room_there_is(room, tiny, dataset, tmp_path):
    keys = dataset([pair("<video>", "Yes.", "No.", videos=["one.mp4"])], **PAIR_COLUMNS) | {"stage": "dpo"}
    keys |= {"freeze_vision_tower": True, "freeze_multi_modal_projector": True, "save_steps": 500}
    watch = partial(disk_with_room_for, tmp_path / "out", room)
    result = train(1, tiny("qwen2_vl"), tmp_path / "out", watch, **keys)
    assert any("without the cache" in line for line in result.watched[0]) and reference.load(result.folder)
    assert checkpoints(result.folder) == ([] if room == "the model" else ["checkpoint-1"])
    assert any("Only the model is saved" in line for line in result.watched[0]) == (room == "the model")


def with_cache(folder, fault=None):
    os.environ["XDG_CACHE_HOME"] = str(folder)
    if fault:
        faults.in_step(*fault)


def test_a_run_resumes_without_the_cache_and_without_a_clip_that_it_has_trained_on(tiny, media, tmp_path):
    import base64

    clips = [shutil.copy(media / "three.mp4", tmp_path / f"{number}.mp4") for number in range(2)]
    rows = [chat("<video>", "Noise.", videos=[str(clip)]) for clip in clips]
    picture = base64.b64encode((media / "small.jpg").read_bytes()).decode()
    rows.append(chat("<image>", "More noise.", images=[f"data:image/jpeg;base64,{picture}"]))
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    job = STEPS | {"model": tiny("qwen2_vl"), "dataset": str(tmp_path / "rows.json"), "disable_shuffling": True}
    job |= {"max_steps": 3, "save_strategy": None}
    whole = train(1, folder=tmp_path / "whole", **job)
    stop = partial(with_cache, tmp_path / "lost", (1, 0, signal.SIGTERM))
    assert faults.suffer(1, folder=tmp_path / "out", fault=stop, **job)[0] == [143]
    shutil.rmtree(tmp_path / "lost")
    clips[0].unlink()
    resumed = train(1, folder=tmp_path / "out", watch=partial(with_cache, tmp_path / "new"), **job)
    assert [line["loss"] for line in resumed.log] == [line["loss"] for line in whole.log]


@pytest.mark.parametrize("name", ["trainer_log.jsonl", "tokenizer.json", "generated_predictions.jsonl"])
def test_another_programs_file_is_not_replaced(name, job):
    job["folder"].mkdir()
    for each in (name, "ds_config.json"):
        (job["folder"] / each).write_text("{}")
    with pytest.raises(UserError, match="mmsp did not write") as refusal:
        train(1, overwrite_output_dir=True, **job)
    assert name in str(refusal.value) and "ds_config" not in str(refusal.value)
    assert (job["folder"] / name).read_text() == "{}"
