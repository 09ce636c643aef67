"""Which checkpoint a run resumes from, and whether it is still the same run."""

import json
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mmsp.checkpoints.format import Checkpoint, newest_whole, read_on_all_ranks
from mmsp.checkpoints.identity import DATASET, ORDER, differences, replaced_files
from mmsp.checkpoints.output_dir import checkpoints_in, continues, holds_saved_work, is_finished, read_run
from mmsp.checkpoints.writing import listed_checkpoints
from mmsp.commands.results.describing import absolute, find_build
from mmsp.commands.results.finding import Found, find_start
from mmsp.config import Config
from mmsp.config.effects import (
    BATCH_FACTORS,
    DATA_LOCATIONS,
    KEYS,
    LOCATIONS,
    Change,
    Effect,
    defaults_of_run,
    find_changes,
)
from mmsp.config.keys import BestKeys, EngineKeys, OutputKeys
from mmsp.console import say
from mmsp.data.sampler import Sampler
from mmsp.distributed.launch import launch_id
from mmsp.distributed.world import World
from mmsp.engines.deepspeed_config import stated_schedule
from mmsp.engines.updating import MOMENTS, MOMENTS_IN_8_BITS, WEIGHTS
from mmsp.errors import UserError
from mmsp.trainer.best import Chooser
from mmsp.trainer.checkpointing import Position

_WAYS_ON = "Undo that, or start again with overwrite_output_dir or in another output_dir."
_LENGTH_KEYS = ("max_steps", "num_train_epochs")
_SKIP_KEYS = ("skip_media", "skip_rows")


def launch_facts(world: World) -> dict[str, Any]:
    """Returns what the run's record needs so that `is_restart` can tell a restart of this launch from a new one."""
    launches = sorted(set(filter(None, world.all_gather(launch_id()))))
    return {"launches": launches, "slurm_job": os.environ.get("SLURM_JOB_ID")}


def is_restart(config: Config) -> bool:
    """Whether torchrun or Slurm has restarted a run that has saved something. It goes on, whatever the config says."""
    folder = Path(config.output_dir)
    if not holds_saved_work(folder):
        return False
    run = read_run(folder)
    is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    is_same_job = run.get("slurm_job") == os.environ.get("SLURM_JOB_ID")
    return (is_requeued and is_same_job) or launch_id() in run.get("launches", ())


def repeats_named_resume(config: Config) -> bool:
    """Whether the run in `output_dir` was itself started from the checkpoint that the config names.

    The same command then goes on with that run. After it has finished, another optimisation is a new try from there.
    """
    folder, named = Path(config.output_dir), config.resume_from_checkpoint
    if not isinstance(named, str) or config.overwrite_output_dir or not holds_saved_work(folder):
        return False
    recorded = read_run(folder).get("config", {})
    before = recorded.get("resume_from_checkpoint")
    if not isinstance(before, str) or Path(before).resolve() != Path(named).resolve():
        return False
    keys = [key for key in KEYS[Effect.OPTIMISATION] if key not in (*_LENGTH_KEYS, *_SKIP_KEYS)]
    return not (is_finished(folder) and find_changes(recorded, config, keys))


def going_on(config: Config) -> Config:
    """Returns the config that resumes from the newest checkpoint in `output_dir`."""
    return config.model_copy(update={"overwrite_output_dir": False, "resume_from_checkpoint": None})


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
    start = find_start(_with_defaults_of(run, config))
    if start.config.enable_thinking == "auto":  # The data has decided that once, and may be gone by now.
        settled = start.config.with_values({"enable_thinking": run["config"]["enable_thinking"]})
        start = replace(start, config=settled, thinking_from_data=True)
    if start.config.enable_thinking is None and run.get("began_with_format_1", True):
        say("This run began when enable_thinking: null meant true, and it goes on that way.")
        start = replace(start, config=start.config.with_values({"enable_thinking": True}))
    if not resumes:
        return start, {}
    keys = [key for key in KEYS[Effect.DATA] if key not in (*LOCATIONS, *BATCH_FACTORS)]
    keys += ["eval_dataset"] * config.chooses  # Scores on other data could not be compared with the earlier ones.
    if changes := find_changes(run["config"], start.config, keys):
        raise UserError(f"Cannot resume the run in {folder}: {', and '.join(map(str, changes))}. {_WAYS_ON}")
    return start, run


def _with_defaults_of(run: dict[str, Any], config: Config) -> Config:
    """A run goes on under the defaults that it began with."""
    values = defaults_of_run(run["config"], config)
    matters = {
        "val_by_media": config.val_size,
        "do_sample": config.predict_with_generate or config.do_predict,
        "inherit_settings": config.adapters,
    }
    if kept := [f"{key}: {json.dumps(value)}" for key, value in values.items() if matters.get(key)]:
        say(f"The run began with {' and '.join(kept)}, and goes on that way.")
    return config.model_copy(update=values)


def check_shared_folder(keys: OutputKeys, world: World) -> None:
    if world.size == world.node_size or keys.save_strategy == "no":
        return
    token = Path(keys.output_dir) / world.all_gather(f"{os.urandom(8).hex()}.partial")[0]
    with world.raising_on_all_ranks():
        if world.rank == 0:
            token.touch()
    seen = world.all_gather(token.exists())
    if world.rank == 0:
        token.unlink()
    if not all(seen):
        raise UserError("Checkpoints need an output_dir that all nodes share. Use one, or set save_strategy: no.")


def _candidates(folder: Path) -> list[Path]:
    """Returns the run's checkpoints, oldest first, without the plain models if it can resume from another."""
    paths, listed = checkpoints_in(folder), listed_checkpoints(folder)
    can_resume = any(checkpoint.manifest.get("kinds") for checkpoint in listed.values())
    if can_resume and not is_finished(folder):
        plain = [step for step, checkpoint in listed.items() if checkpoint.manifest.get("kinds") == []]
        return [path for step, path in paths.items() if step not in plain]
    return list(paths.values())


def find_checkpoint(config: Config, world: World) -> Checkpoint | None:
    """The newest whole one, or the one that `resume_from_checkpoint` names."""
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
    """With `global_batch_size` resolved. A default that follows from another world size gives way to the run's own."""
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
    return config.model_copy(update={"global_batch_size": size})


def find_position(checkpoint: Checkpoint | None, sampler: Sampler) -> Position:
    if not checkpoint:
        return Position()
    _, epoch = next(sampler.order.batches(checkpoint.step - 1, checkpoint.step))
    return Position(checkpoint.step, checkpoint.manifest["updates"], epoch)


def make_chooser(config: Config, checkpoint: Checkpoint | None, world: World) -> Chooser:
    """The best checkpoint so far lies beside the one that is resumed, which may be in another run's folder."""
    step, found = checkpoint.manifest["step"] if checkpoint else 0, {}
    if checkpoint:
        found = checkpoints_in(checkpoint.folder.parent) | {step: checkpoint.folder}
    earlier = {number: path for number, path in world.all_gather(found)[0].items() if number <= step}
    return Chooser(config.part(BestKeys), Path(config.output_dir), step, earlier)


def state_kinds(config: Config) -> tuple[str, ...]:
    return WEIGHTS + (() if config.optim == "sgd" else MOMENTS_IN_8_BITS if config.is_8_bit else MOMENTS)


def check_resumable(
    checkpoint: Checkpoint, identity: dict[str, Any], config: Config, sampler: Sampler
) -> list[Change] | None:
    """What changes in the optimisation from here on, or None if the run has already finished."""
    stored = checkpoint.manifest["identity"]
    run = read_run(checkpoint.folder)
    changed = differences(stored, identity)
    if changed == [DATASET] and (replaced := list(replaced_files(sampler.training, stored))):
        _check_replaced_media(checkpoint, replaced, sampler)
    elif changed == [DATASET] and _lost_earlier_samples(run, sampler):
        say(
            "The samples that mmsp 0.1 preprocessed for this run are gone from the cache. It goes on with the same "
            "rows in the same order, as this version reads them. The changelog lists what differs."
        )
    elif changed:
        places = DATA_LOCATIONS if set(changed) <= {DATASET, ORDER} else LOCATIONS
        moved = [change for change in find_changes(run["config"], config, places) if not _is_respelled(change)]
        detail = f" ({'; '.join(map(str, moved))})" if moved else ""
        reason = f"{' and '.join(changed)} changed since{detail}"
        raise UserError(f"Cannot resume from {checkpoint.folder}: {reason}. {_WAYS_ON}")
    return _check_remaining(checkpoint, config, sampler.steps)


def _is_respelled(change: Change) -> bool:
    """A run's record has the absolute path of what the config may name by a relative one."""
    return isinstance(change.after, str) and change.before == absolute(change.after)


def _lost_earlier_samples(run: dict[str, Any], sampler: Sampler) -> bool:
    """Returns whether release 0.1 wrote the checkpoint, and its build is lost. No later release makes the same one."""
    if "model" in run or "store" not in run:
        return False
    home, build = Path(run["store"]["folder"]), run["store"]["build"]
    return find_build(home, build) is None and find_build(sampler.training.store.home, build) is None


def finished_without_checkpoint(config: Config, identity: dict[str, Any]) -> bool:
    """Whether `output_dir` holds this very run's model, and no checkpoint. Another run's model is refused."""
    folder = Path(config.output_dir)
    if config.overwrite_output_dir or not is_finished(folder):
        return False
    run = read_run(folder)
    keys = [key for key in (*KEYS[Effect.DATA], *KEYS[Effect.OPTIMISATION]) if key not in LOCATIONS]
    changes = [str(change) for change in find_changes(run["config"], config, keys)]
    changes += [f"{name} changed" for name in differences(run.get("identity", {}), identity)]
    if changes or "identity" not in run:
        since = f", and {', and '.join(changes)} since" if changes else ""
        key = "adapter_name_or_path" if run["config"]["finetuning_type"] == "lora" else "model_name_or_path"
        raise UserError(
            f"output_dir {folder} already holds a run, which finished without a checkpoint{since}. To train its model "
            f"further, give it as {key} with another output_dir. To start again, set overwrite_output_dir."
        )
    return True


def about_finished_run(folder: Path) -> str:
    line = f"The run in {folder} has already finished, and nothing has changed. Its model is there."
    run = read_run(folder)
    if not run.get("ended", True) and (run["config"]["eval_dataset"] or run["config"]["val_size"]):
        line += " Its last evaluation did not end. To repeat that, evaluate the model with do_train=false."
    return line


def _check_replaced_media(checkpoint: Checkpoint, replaced: list[tuple[str, list[int]]], sampler: Sampler) -> None:
    """A file may be mended until it is trained on: the run is then the one that it would have been with that file."""
    rows, reached = sampler.training, np.zeros(len(sampler.training.store), dtype=bool)
    for batch, _ in sampler.order.batches(0, checkpoint.manifest["step"]):
        reached[rows.numbers[batch]] = True
    for path, records in replaced:
        if any(reached[number] and rows.store[number] not in sampler.skips for number in records):
            raise UserError(
                f"Cannot resume from {checkpoint.folder}: the file {path} has changed since the run reached it. "
                "Restore it, list it in skip_media, or start again with overwrite_output_dir or in another output_dir."
            )
    for path, _ in replaced:
        say(f"The file {path} has changed. No step has used it yet, so the run goes on with the new one.")


def _check_remaining(checkpoint: Checkpoint, config: Config, steps: int) -> list[Change] | None:
    step, folder = checkpoint.manifest["step"], Path(config.output_dir)
    # Going back to an earlier checkpoint, by name or because a later one is damaged, does the later steps again.
    own, run = checkpoints_in(folder), read_run(folder)
    is_newest = step == max(own, default=None) and own[step].resolve() == checkpoint.folder.resolve()
    is_resumable = len(checkpoint.manifest["kinds"]) >= len(state_kinds(config))
    # The model may be there while the last evaluation and the summaries are not. Then the run goes on to do those.
    can_be_ended = not run.get("ended", True) and is_resumable and step == run.get("step")
    finished = is_newest and is_finished(folder) and not can_be_ended
    finished = finished and (step == run["step"] or not isinstance(config.resume_from_checkpoint, str))
    run, done = (run, run["step"]) if finished else (read_run(checkpoint.folder), step)
    changes = find_changes(run["config"], config, KEYS[Effect.OPTIMISATION])
    if run.get("schedule", schedule := stated_schedule(config.part(EngineKeys))) != schedule:
        changes.append(Change("the DeepSpeed config's scheduler", run["schedule"], schedule))
    # Evaluation rows may still have to be skipped for the last evaluation to end.
    unused = [change for change in changes if finished or change.key not in _SKIP_KEYS]
    if steps <= done and unused:
        raise UserError(
            f"The run in {checkpoint.folder.parent} is at step {done}, and this config ends at {steps}, so these "
            f"changes would have no effect: {', and '.join(map(str, unused))}. To train on, raise num_train_epochs or "
            "max_steps. To start again, set overwrite_output_dir or another output_dir."
        )
    if finished and (steps <= done or (run.get("stopped_early") and not changes)):
        return None
    if not is_resumable:
        raise UserError(
            f"{checkpoint.folder} was saved with save_only_model, so it can be loaded but not resumed. Train it "
            "further as model_name_or_path or adapter_name_or_path in another output_dir, or start again with "
            "overwrite_output_dir."
        )
    if step > steps:
        raise UserError(f"{checkpoint.folder} is at step {step}, but this config ends at {steps}. Raise max_steps.")
    return changes
