"""Finds the run and the checkpoint that a config goes on from."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mmsp.checkpoints.format import Checkpoint, newest_whole, read_on_all_ranks
from mmsp.checkpoints.migrations import defaults_of
from mmsp.checkpoints.output_dir import checkpoints_in, continues, holds_saved_work, is_finished, read_run
from mmsp.checkpoints.writing import listed_checkpoints
from mmsp.commands.results.finding import Found, find_start
from mmsp.commands.train.comparing import SKIP_KEYS, WAYS_ON
from mmsp.config import Config
from mmsp.config.effects import (
    ANNOUNCED_KEYS,
    BATCH_FACTORS,
    FIXED_KEYS,
    find_changes,
)
from mmsp.config.keys import BestKeys, OutputKeys
from mmsp.console import say
from mmsp.data.sampler import Sampler
from mmsp.distributed.world import World
from mmsp.errors import UserError
from mmsp.trainer.best import Chooser
from mmsp.trainer.checkpointing import Position

_LENGTH_KEYS = ("max_steps", "num_train_epochs")


def repeats_named_resume(config: Config) -> bool:
    """Whether the run in `output_dir` was itself started from the checkpoint that the config names.

    The same command then goes on with that run. After it has finished, another optimisation is a new try from there.
    """
    folder = Path(config.output_dir)
    named = config.resume_from_checkpoint
    if not isinstance(named, str) or config.overwrite_output_dir or not holds_saved_work(folder):
        return False
    recorded = read_run(folder).get("config", {})
    before = recorded.get("resume_from_checkpoint")
    if not isinstance(before, str) or Path(before).resolve() != Path(named).resolve():
        return False
    keys = [key for key in ANNOUNCED_KEYS if key not in (*_LENGTH_KEYS, *SKIP_KEYS)]
    return not (is_finished(folder) and find_changes(recorded, config, keys))


def going_on(config: Config) -> Config:
    """Returns the config that resumes from the newest checkpoint in `output_dir`."""
    return config.with_values({"overwrite_output_dir": False, "resume_from_checkpoint": None})


def find_run(config: Config) -> tuple[Found, dict[str, Any]]:
    """Returns the model that the run starts from, and the record of the run that it goes on with, if any.

    Another value of a key that shapes the data is refused here, before anything is preprocessed.
    """
    asked = config.resume_from_checkpoint
    folder = Path(asked if isinstance(asked, str) else config.output_dir)
    resumes = isinstance(asked, str) or continues(config.part(OutputKeys))
    is_repeated = not config.overwrite_output_dir and is_finished(folder)
    run = read_run(folder) if config.do_train and (resumes or is_repeated) else {}
    if not run:
        return find_start(config), {}
    start = _with_recorded_thinking(find_start(_with_defaults_of(run, config)), run)
    if not resumes:
        return start, {}
    keys = [key for key in FIXED_KEYS if key not in BATCH_FACTORS]
    if config.chooses:  # Scores on other data could not be compared with the earlier ones.
        keys.append("eval_dataset")
    if changes := find_changes(run["config"], start.config, keys):
        raise UserError(f"Cannot resume the run in {folder}: {', and '.join(map(str, changes))}. {WAYS_ON}")
    return start, run


def _with_recorded_thinking(start: Found, run: dict[str, Any]) -> Found:
    if start.config.enable_thinking == "auto":  # The data has decided that once, and may be gone by now.
        settled = start.config.with_values({"enable_thinking": run["config"]["enable_thinking"]})
        start = replace(start, config=settled, thinking_from_data=True)
    if start.config.enable_thinking is None and run["began_with_format_1"]:
        say("This run began when enable_thinking: null meant true, and it goes on that way.")
        start = replace(start, config=start.config.with_values({"enable_thinking": True}))
    return start


def _with_defaults_of(run: dict[str, Any], config: Config) -> Config:
    """A run goes on under the defaults that it began with."""
    values = {key: value for key, value in defaults_of(run).items() if not config.states(key)}
    matters = {
        "val_by_media": config.val_size,
        "do_sample": config.evaluates_answers or config.do_predict,
        "inherit_settings": config.adapters,
    }
    kept = [key for key, value in values.items() if matters.get(key) and value != getattr(config, key)]
    if kept:
        listed = " and ".join(f"{key}: {json.dumps(values[key])}" for key in kept)
        say(f"The run began with {listed}, and goes on that way.")
    return config.stating(values)


def _candidates(folder: Path) -> list[Path]:
    """Returns the run's checkpoints, oldest first, without the plain models if it can resume from another."""
    paths = checkpoints_in(folder)
    listed = listed_checkpoints(folder)
    can_resume = any(checkpoint.manifest.get("kinds") for checkpoint in listed.values())
    if can_resume and not is_finished(folder):
        plain = [step for step, checkpoint in listed.items() if checkpoint.manifest.get("kinds") == []]
        return [path for step, path in paths.items() if step not in plain]
    return list(paths.values())


def find_checkpoint(config: Config, world: World) -> Checkpoint | None:
    """Returns the newest whole checkpoint, or the one that `resume_from_checkpoint` names."""
    asked = config.resume_from_checkpoint
    if asked is False or not config.do_train or (config.overwrite_output_dir and not asked):
        return None
    listed = [Path(asked)] if isinstance(asked, str) else _candidates(Path(config.output_dir))
    if candidates := world.all_gather(listed)[0]:
        return newest_whole(candidates, partial(read_on_all_ranks, world=world))
    if asked:
        raise UserError(f"resume_from_checkpoint is set, and {config.output_dir} holds no checkpoint.")
    return None


def keep_batch_size(config: Config, checkpoint: Checkpoint | None, world_size: int) -> Config:
    """Sets `global_batch_size`. A default that follows from another world size gives way to the run's own."""
    size = config.batch_size(world_size)
    if checkpoint:
        before = read_run(checkpoint.folder)["config"]
        factors = ("per_device_train_batch_size", "gradient_accumulation_steps")
        stated = config.global_batch_size or any(before[key] != getattr(config, key) for key in factors)
        if stated and size != before["global_batch_size"]:
            raise UserError(
                f"The global batch size is {size}, and {checkpoint.folder} was trained with "
                f"{before['global_batch_size']}. Set global_batch_size to that, or start again in another output_dir."
            )
        size = before["global_batch_size"]
    return config.stating({"global_batch_size": size})


def find_position(checkpoint: Checkpoint | None, sampler: Sampler) -> Position:
    if not checkpoint:
        return Position()
    _, epoch = next(sampler.order.batches(checkpoint.step - 1, checkpoint.step))
    return Position(checkpoint.step, checkpoint.manifest["updates"], epoch)


def make_chooser(config: Config, checkpoint: Checkpoint | None, decisive: str, world: World) -> Chooser:
    """The best checkpoint so far lies beside the one that is resumed, which may be in another run's folder."""
    step = 0
    found = {}
    if checkpoint:
        step = checkpoint.step
        found = checkpoints_in(checkpoint.folder.parent) | {step: checkpoint.folder}
    earlier = {number: path for number, path in world.all_gather(found)[0].items() if number <= step}
    return Chooser(config.part(BestKeys), Path(config.output_dir), step, earlier, f"eval_{decisive}")
