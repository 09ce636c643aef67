"""Checkpoints, and runs that go on after they were ended."""

import json
import resource
import shutil
import signal
from functools import partial
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from mmsp.checkpoints.output_dir import claim
from mmsp.config import load_config
from mmsp.errors import UserError
from mmsp.export import export
from stock import curves, reference
from stock.preferences import MEDIA_PAIRS, PAIR_COLUMNS, TEXT_PAIRS
from support import faults, watchers
from support.data import MEDIA_ROWS, TEXT_ROWS, chat
from support.runs import read_log, shuffled, train

pytestmark = pytest.mark.ranks

VL = "qwen2_5_vl"
DEEPSPEED = Path(__file__).parents[2] / "examples/deepspeed"
ADAMW = {
    "optim": "adamw_torch",
    "learning_rate": 2e-3,
    "lr_scheduler_type": "cosine",
    "max_grad_norm": 1,
    "adam_epsilon": 1e-6,
}
STEPS = ADAMW | {"max_steps": 5, "save_steps": 2, "global_batch_size": 1, "disable_shuffling": True}


def curve(folder):
    return [
        line[key] for line in read_log(folder) for key in ("current_steps", "loss", "grad_norm", "lr", "total_tokens")
    ]


def assert_unbroken(folder, wanted):
    log = read_log(folder)
    curves.assert_follows(log, wanted)
    assert [line["current_steps"] for line in log] == [1, 2, 3, 4, 5]
    assert [line["total_tokens"] for line in log] == list(accumulate(line["tokens"] for line in log))


def new_adapter(model, folder, keys):
    """The adapter that such a run starts from, in peft."""
    train(1, model, folder, **keys | {"learning_rate": 0, "max_steps": 1})
    return reference.load_with_adapter(model, folder)


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


@pytest.mark.parametrize(
    ("stage", "kind", "engine", "world", "then"),
    [
        ("sft", "full", {"engine": "fsdp"}, 3, {"sequence_parallel_size": 3, "sequence_parallel_mode": "ulysses"}),
        ("dpo", "lora", {"engine": "fsdp"}, 1, {}),
        ("dpo", "full", {"deepspeed": str(DEEPSPEED / "z3.json")}, 3, {}),
        ("sft", "full", {"engine": "replicated"}, 3, {"engine": None, "deepspeed": str(DEEPSPEED / "z2_offload.json")}),
        ("sft", "lora", {"deepspeed": str(DEEPSPEED / "z1.json")}, 2, {"deepspeed": None}),
    ],
)
def test_a_run_killed_while_saving_resumes_elsewhere(stage, kind, engine, world, then, tiny, media, dataset, tmp_path):
    """The steps before the checkpoint have no picture, and those after it do."""
    rows = TEXT_PAIRS + MEDIA_PAIRS if stage == "dpo" else TEXT_ROWS[:2] + MEDIA_ROWS
    keys = dataset(rows, **PAIR_COLUMNS if stage == "dpo" else {}) | STEPS | {"stage": stage, "finetuning_type": kind}
    model = new_adapter(tiny(VL), tmp_path / "start", keys) if kind == "lora" else reference.load(tiny(VL))
    wanted = getattr(curves, stage)(model, tiny(VL), curves.in_order(rows, keys), keys, media)
    folder = tmp_path / "out"
    statuses, _ = faults.suffer(
        2, tiny(VL), folder, partial(faults.killed_in_save, 2), sequence_parallel_size=2, **keys | engine
    )
    assert statuses == [-signal.SIGKILL, 1]
    assert checkpoints(folder) == ["checkpoint-2", "checkpoint-4.tmp"] and len(read_log(folder)) == 4
    (folder / "reference_sums.npz").unlink(missing_ok=True)
    result = train(world, tiny(VL), folder, watch=watchers.shards, **keys | engine | then)
    assert len(result.watched[0]) == 3
    assert_unbroken(folder, wanted)
    assert checkpoints(folder) == ["checkpoint-2", "checkpoint-4", "checkpoint-5"]


QUESTIONS = [chat(f"Question {number}?", f"Answer {number}.") for number in range(7)]


@pytest.fixture
def text(tiny, dataset):
    return dataset(QUESTIONS) | STEPS | {"disable_shuffling": False, "model": tiny("qwen3")}


@pytest.fixture(scope="module")
def text_truth(tiny):
    """The log of a run with the keys of `text`, in plain `transformers`."""
    return curves.sft(reference.load(tiny("qwen3")), tiny("qwen3"), shuffled(QUESTIONS, STEPS), STEPS)


def test_resuming_keeps_the_batch_size_the_log_and_dropout(text, tmp_path):
    """`transformers` would draw other dropout masks, so here an unbroken run is the truth, bit for bit."""
    text |= {"global_batch_size": None, "per_device_train_batch_size": 1, "logging_steps": 3, "finetuning_type": "lora"}
    unbroken = train(2, folder=tmp_path / "unbroken", lora_dropout=0.3, **text).folder
    train(2, folder=tmp_path / "out", lora_dropout=0.3, resume_from_checkpoint=str(unbroken / "checkpoint-2"), **text)
    assert curve(tmp_path / "out") == curve(unbroken)
    torch.testing.assert_close(
        *(load_file(f / "adapter_model.safetensors") for f in (unbroken, tmp_path / "out")), rtol=0, atol=0
    )
    three = train(3, folder=tmp_path / "three", resume_from_checkpoint=str(unbroken / "checkpoint-2"), **text)
    assert three.log[-1]["total_tokens"] == read_log(unbroken)[-1]["total_tokens"]


def test_what_changed_is_named(text, dataset, tmp_path):
    run = partial(train, 1, folder=tmp_path / "out")
    run(**text | {"max_steps": 2})
    for change, message in (
        ({"global_batch_size": 2}, "global batch size is 2"),
        ({"max_samples": 5}, "max_samples changed from unset to 5"),
        ({"seed": 1}, "seed changed"),
        ({"rope_scaling": "yarn", "cutoff_len": 50_000}, "rope_scaling changed"),
        ({"do_train": False, "val_size": 1, "overwrite_output_dir": True}, "To evaluate that"),
        ({"ref_model": str(tmp_path / "out"), "overwrite_output_dir": True}, "own folder"),
        ({"resume_from_checkpoint": str(tmp_path / "elsewhere/checkpoint-2")}, "already holds a run"),
        ({"resume_from_checkpoint": False}, "already holds a run"),
    ):
        with pytest.raises(UserError, match=message):
            run(**text | change)
    run(**text | {"max_steps": 3, "save_only_model": True})
    with pytest.raises(UserError, match="save_only_model"):
        run(**text)


@pytest.mark.parametrize("damage", ["flipped", "missing", "manifest"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(damage, text, text_truth, tmp_path):
    folder = train(2, folder=tmp_path / "out", save_total_limit=2, **text).folder
    assert checkpoints(folder) == ["checkpoint-4", "checkpoint-5"]
    before = curve(folder)
    part = folder / "checkpoint-5" / ("checkpoint.json" if damage == "manifest" else "__1_0.distcp")
    data = bytearray(part.read_bytes())
    data[len(data) // 2] ^= 1
    part.unlink() if damage == "missing" else part.write_bytes(data[:50] if damage == "manifest" else data)
    statuses, _ = faults.suffer(2, folder=folder, **text)
    said = folder.with_suffix(".errors").read_text()
    assert (
        statuses == [0, 0] and "checkpoint-5 is damaged" in said and "Resuming from" in said and "checkpoint-4." in said
    )
    assert curve(folder) == before
    assert_unbroken(folder, text_truth)


def as_a_newer_torch():
    from torch.distributed.checkpoint.metadata import TensorProperties

    state = TensorProperties.__getstate__
    TensorProperties.__getstate__ = lambda self: (*state(self), "a later field")


def test_a_checkpoint_of_a_newer_torch_resumes(text, text_truth, tmp_path):
    text |= {"folder": tmp_path / "out"}
    folder = train(1, watch=as_a_newer_torch, **text).folder
    assert b"a later field" in (folder / "checkpoint-2/.metadata").read_bytes()
    assert_unbroken(train(1, resume_from_checkpoint=str(folder / "checkpoint-2"), **text).folder, text_truth)


def test_overwriting_removes_only_what_mmsp_wrote(text, tmp_path):
    folder = train(1, folder=tmp_path / "out", **text).folder
    own = [folder / "notes.txt", folder / "checkpoint-9/mine.txt", folder / "my_results.json"]
    for path in own:
        path.parent.mkdir(exist_ok=True), path.write_text("mine")
    train(1, folder=folder, overwrite_output_dir=True, **text | {"finetuning_type": "lora", "max_steps": 1})
    assert all(path.exists() for path in own) and checkpoints(folder) == ["checkpoint-1", "checkpoint-9"]
    assert not (folder / "model.safetensors").exists() and not (folder / "config.json").exists()
    foreign = shutil.copytree(text["model"], tmp_path / "foreign")
    with pytest.raises(UserError, match="mmsp did not write"):
        train(1, folder=foreign, overwrite_output_dir=True, **text)


def test_two_runs_cannot_share_a_folder(text, tmp_path):
    with (
        claim(load_config(output_dir=str(tmp_path / "out")), True, {}),
        pytest.raises(UserError, match="Another run"),
    ):
        train(2, folder=tmp_path / "out", overwrite_output_dir=True, **text)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_any_rank_finishes_the_step_and_saves(number, text, text_truth, tmp_path):
    statuses, lines = faults.suffer(2, folder=tmp_path / "out", fault=partial(faults.in_step, 3, 1, number), **text)
    assert statuses == [128 + number] * 2 and lines == [
        f"mmsp: Stopped by {number.name}. The run resumes from checkpoint-3."
    ]
    assert curve(train(2, folder=tmp_path / "out", **text).folder) == curve(
        train(2, folder=tmp_path / "whole", **text).folder
    )
    assert_unbroken(tmp_path / "out", text_truth)


@pytest.mark.parametrize(
    ("rank", "what", "status", "message"),
    [
        (1, signal.SIGKILL, 1, "rank 1 died"),
        (2, signal.SIGSTOP, 1, "rank 2 has been dead or frozen"),
        (0, signal.SIGSTOP, 1, "rank 0 is dead, frozen"),
        (1, "stall", 1, "rank 1 died, exceeded ddp_timeout"),
        (1, "nccl", 1, "Rank 1 reported DistBackendError: NCCL error in: NCCLUtils.cpp unhandled system error"),
    ],
)
def test_one_failing_rank_ends_all_with_one_message(rank, what, status, message, text, tmp_path):
    keys = text | {"sequence_parallel_size": 3, "rank_timeout": 10, "ddp_timeout": 15 if what == "stall" else 600}
    frozen = rank if what == signal.SIGSTOP else None
    statuses, lines = faults.suffer(
        3, folder=tmp_path / "out", fault=partial(faults.in_step, 2, rank, what), victim=frozen, **keys
    )
    assert statuses[:rank] + statuses[rank + 1 :] == [status] * 2
    assert [message in line for line in lines if line.startswith("mmsp")] == [True]


@pytest.mark.parametrize("remedy", ["mend", "skip"])
def test_a_file_that_fails_in_training(remedy, tiny, media, dataset, tmp_path):
    (picture := tmp_path / "cut.png").write_bytes((media / "large.png").read_bytes()[:2000])
    keys = dataset([*TEXT_ROWS, chat("<image>", "a", images=[str(picture)]), TEXT_ROWS[0]]) | STEPS
    with pytest.raises(UserError, match=r"cut\.png.*skip_media.*resumes from checkpoint-3"):
        train(2, tiny(VL), tmp_path / "out", **keys)
    shutil.copy(media / "small.jpg", picture) if remedy == "mend" else picture.unlink()
    log = train(2, tiny(VL), tmp_path / "out", skip_media=str(picture) if remedy == "skip" else None, **keys).log
    assert [line["current_steps"] for line in log] == ([1, 2, 3, 4, 5] if remedy == "mend" else [1, 2, 3, 5])


def poison(what):
    """The last answer of the second step."""
    from mmsp.sharded_model.scorer import Scorer

    forward, steps = Scorer.forward, []

    def poisoned(self, work):
        scores = forward(self, work)
        steps.append(work)
        factor = torch.tensor([1, torch.nan if len(steps) == 2 else 1])[scores.answers]
        if what == "loss":
            return scores._replace(values=scores.values * factor)
        scores.values.register_hook(lambda grad: grad * factor)
        return scores

    Scorer.forward = poisoned


@pytest.mark.parametrize(
    ("what", "rows", "engine"),
    [("loss", "rows:3", None), ("gradient", "rows:2,rows:3", None), ("gradient", "rows:2,rows:3", "z3")],
)
def test_nothing_that_is_not_finite_reaches_the_weights(what, rows, engine, text, tmp_path):
    keys = text | {
        "global_batch_size": 2,
        "disable_shuffling": True,
        "deepspeed": engine and str(DEEPSPEED / f"{engine}.json"),
    }
    with pytest.raises(
        UserError, match=f"The {what} is not finite.*skip_rows={rows}. The run resumes from checkpoint-1"
    ):
        train(2, folder=tmp_path / "out", watch=partial(poison, what), **keys)
    log = train(2, folder=tmp_path / "out", skip_rows=rows, **keys | {"deepspeed": None}).log
    skipped = [QUESTIONS[int(entry.removeprefix("rows:"))] for entry in rows.split(",")]
    batches = [[row for row in batch if row not in skipped] for batch in curves.in_order(QUESTIONS, keys)]
    wanted = curves.sft(reference.load(text["model"]), text["model"], batches, keys)
    curves.assert_follows(log, wanted)
    assert [line["current_steps"] for line in log] == [step for step, batch in enumerate(batches, 1) if batch]


def disk_fills():
    from mmsp.trainer.step import Step

    faults.at_call(Step, "train", 3, 1, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)))


def test_a_full_disk_keeps_the_earlier_checkpoints(text, text_truth, tmp_path):
    with pytest.raises(UserError, match=r"Cannot save .*checkpoint-4.*File too large.*resumes from checkpoint-2"):
        train(2, folder=tmp_path / "out", save_total_limit=1, watch=disk_fills, **text)
    assert checkpoints(tmp_path / "out") == ["checkpoint-2"]
    assert_unbroken(train(2, folder=tmp_path / "out", **text).folder, text_truth)


def offline():
    import os

    os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


def test_reports_and_trackers(text, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = train(1, folder=tmp_path / "out", report_to="tensorboard,wandb", val_size=2, watch=offline, **text)
    losses = [line["loss"] for line in result.log[:-1]]
    state, results, run = (
        json.loads((result.folder / f"{name}.json").read_text())
        for name in ("trainer_state", "all_results", "mmsp_run")
    )
    assert [entry["loss"] for entry in state["log_history"][:-1]] == losses and state["global_step"] == 5
    assert (results["train_loss"], results["eval_loss"]) == pytest.approx(
        (sum(losses) / 5, result.log[-1]["eval_loss"])
    )
    assert run["config"]["global_batch_size"] == 1 and torch.__version__.startswith(run["libraries"]["torch"])
    assert [
        event.value for event in EventAccumulator(str(result.folder / "runs")).Reload().Scalars("train/loss")
    ] == pytest.approx(losses)
    tracked = next(result.folder.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert b"train/loss" in tracked and b"train/global_step" in tracked


def test_a_fresh_zero_2_run_saves_and_can_be_rolled_back(text, text_truth, tmp_path):
    folder = train(2, folder=tmp_path / "out", deepspeed=str(DEEPSPEED / "z2.json"), **text).folder
    assert_unbroken(folder, text_truth)
    train(1, folder=folder, resume_from_checkpoint=str(folder / "checkpoint-2"), **text | {"save_steps": 3})
    assert_unbroken(folder, text_truth)
    assert checkpoints(folder) == ["checkpoint-2", "checkpoint-3", "checkpoint-5"]
    assert len(list(folder.glob("abandoned-*"))) == 2


def test_export_prefers_a_checkpoint_that_is_later_than_the_finished_model(text, tmp_path):
    train(1, folder=tmp_path / "out", **text | {"max_steps": 1})
    faults.suffer(1, folder=tmp_path / "out", fault=partial(faults.in_step, 2, 0, signal.SIGTERM), **text)
    config = load_config(output_dir=str(tmp_path / "out"), export_dir=str(tmp_path / "export"))
    assert export(config).name == "checkpoint-3"
