"""Runs the real trainer on real ranks, and reads a step's gradient off the saved weights."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from mmsp.commands.train.startup import run
from mmsp.commands.verify.trial import EveryPath
from mmsp.config import load_config
from mmsp.errors import UserError
from support import lockstep
from support.marks import require_ranks
from support.ranks import on_ranks

TOLERANCE = 1e-4
LEARNING_RATE = 4096.0  # So large that the step, and not the weight, sets the rounding of their difference.
ONE_STEP = {
    "finetuning_type": "full",
    "optim": "sgd",
    "learning_rate": LEARNING_RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "max_steps": 1,
    "global_batch_size": 64,
    "cutoff_len": 8192,
    "freeze_vision_tower": False,
    "freeze_multi_modal_projector": False,
    "plot_loss": False,
    "full_recomputation": True,  # A tiny model would keep everything, which is the path with the least to go wrong.
}


@dataclass
class Result:
    folder: Path
    events: list  # Each rank's communication.
    watched: list  # What `watch` returned on each rank.

    @property
    def log(self):
        return read_log(self.folder)


def read_log(folder):
    return [json.loads(line) for line in (Path(folder) / "trainer_log.jsonl").read_text().splitlines()]


def _rank(keys, watch, is_trial):
    events, watched = lockstep.record(), watch and watch()
    try:
        run(load_config(**keys), EveryPath() if is_trial else None)
    except UserError as error:
        return events, watched, str(error)
    return events, watched, None


def run_keys(model, folder, keys):
    """A run whose keys say nothing about checkpoints writes none, to save time. `save_strategy=None` is the default."""
    about_saving = ("save_", "resume_", "load_best", "overwrite_output")
    saving = {} if any(key.startswith(about_saving) for key in keys) else {"save_strategy": "no"}
    keys = ONE_STEP | saving | {"model_name_or_path": str(model), "output_dir": str(folder)} | keys
    return {key: value for key, value in keys.items() if (key, value) != ("save_strategy", None)}


def train(world, model, folder, watch=None, device="cpu", short_tiles=True, is_trial=False, **keys):
    """One SGD step on the whole dataset, unless `keys` say otherwise. Every run must pass the blocking replay."""
    keys = run_keys(model, folder, keys)
    events, watched, errors = zip(
        *on_ranks(world, _rank, keys, watch, is_trial or (short_tiles and device != "cpu"), device=device), strict=True
    )
    lockstep.replay(events)
    assert len(set(errors)) == 1, f"ranks disagree: {errors}"
    if errors[0]:
        raise UserError(errors[0])
    return Result(Path(folder), events, watched)


def shuffled(rows, keys):
    """The global batches of a run at the default seed. Which rows they hold is mmsp's to say, and no library's."""
    from mmsp.data.epochs import Order

    order = Order([[number] for number in range(len(rows))], keys["global_batch_size"], 42)
    return [[rows[number] for number in batch] for batch, _ in order.batches(0, keys["max_steps"])]


def step_gradients(before, after):
    """From two models' parameters."""
    moved = dict(after.named_parameters())
    return {name: (value - moved[name]).detach() / LEARNING_RATE for name, value in before.named_parameters()}


def assert_same_step(line, gradients, expected, tolerance=TOLERANCE):
    loss, wanted = expected
    assert line["loss"] == pytest.approx(loss, rel=tolerance)
    norm = torch.stack([gradient.norm() for gradient in wanted.values()]).norm().item()
    assert norm > 0
    assert line["grad_norm"] == pytest.approx(norm, rel=tolerance)
    assert gradients.keys() == wanted.keys()
    for name, gradient in wanted.items():
        assert (gradients[name] - gradient).norm() <= tolerance * gradient.norm(), name


def assert_exact(result, model, expected, tolerance=TOLERANCE):
    from stock.reference import load

    assert_same_step(result.log[0], step_gradients(load(model), load(result.folder)), expected, tolerance)


def command(*arguments, timeout=300, cwd=None, **environment):
    """`python ARGUMENTS`, on the CPU."""
    require_ranks()
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | environment
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env=environment,
        cwd=cwd,
    )


def flags(keys):
    return [f"{key}={value}" for key, value in keys.items()]


def sees_media(family):
    return "_vl" in family or family in ("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe")


def family_of(name):
    """The model type of an example's model."""
    known = {"Qwen4": "qwen4_moe", "35B-A3B": "qwen3_5_moe", "VL-30B-A3B": "qwen3_vl_moe"}
    known |= {"Qwen3.5": "qwen3_5", "Qwen2-VL": "qwen2_vl", "Qwen3-VL": "qwen3_vl", "Qwen3": "qwen3"}
    return next((family for part, family in known.items() if part in name), "qwen2_5_vl")
