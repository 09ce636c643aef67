"""Decides whether a config is still the run that a checkpoint or a finished model belongs to, and what has changed."""

from pathlib import Path
from typing import Any

import numpy as np

from mmsp.checkpoints.format import Checkpoint
from mmsp.checkpoints.identity import DATASET, ORDER, differences, replaced_files
from mmsp.checkpoints.migrations import has_model_record
from mmsp.checkpoints.output_dir import checkpoints_in, is_finished, read_run
from mmsp.commands.results.describing import absolute, find_build
from mmsp.config import Config
from mmsp.config.effects import DATA_LOCATIONS, FIXED_KEYS, LOCATIONS, Change, announced_keys, find_changes
from mmsp.config.keys import EngineKeys
from mmsp.console import say
from mmsp.data.sampler import Sampler
from mmsp.engines.deepspeed_config import stated_schedule
from mmsp.engines.state_kinds import MOMENTS, MOMENTS_IN_8_BITS, WEIGHTS
from mmsp.errors import UserError

WAYS_ON = "Undo that, or start again with overwrite_output_dir or in another output_dir."
SKIP_KEYS = ("skip_media", "skip_rows")


def state_kinds(config: Config) -> tuple[str, ...]:
    """Returns the kinds of tensors that a checkpoint needs for this optimiser to be resumed."""
    if config.optim == "sgd":
        return WEIGHTS
    return WEIGHTS + (MOMENTS_IN_8_BITS if config.is_8_bit else MOMENTS)


def check_resumable(
    checkpoint: Checkpoint, identity: dict[str, Any], config: Config, sampler: Sampler
) -> list[Change] | None:
    """Returns what changes in the optimisation from here on, or None if the run has already finished."""
    stored = checkpoint.manifest["identity"]
    run = read_run(checkpoint.folder)
    changed = differences(stored, identity)
    replaced = list(replaced_files(sampler.training, stored)) if changed == [DATASET] else []
    if replaced:
        _check_replaced_media(checkpoint, replaced, sampler)
    elif changed == [DATASET] and _lost_earlier_samples(run, sampler):
        say(
            "The samples that mmsp 0.1 preprocessed for this run are gone from the cache, so mmsp cannot check that "
            "the dataset is unchanged. The run goes on with its rows in the same order, as this version reads them."
        )
    elif changed:
        places = DATA_LOCATIONS if set(changed) <= {DATASET, ORDER} else LOCATIONS
        moved = [str(change) for change in find_changes(run["config"], config, places) if not _is_respelled(change)]
        detail = f" ({'; '.join(moved)})" if moved else ""
        reason = f"{' and '.join(changed)} changed since{detail}"
        raise UserError(f"Cannot resume from {checkpoint.folder}: {reason}. {WAYS_ON}")
    return _check_remaining(checkpoint, config, sampler.steps)


def _is_respelled(change: Change) -> bool:
    """A run's record has the absolute path of what the config may name by a relative one."""
    return isinstance(change.after, str) and change.before == absolute(change.after)


def _lost_earlier_samples(run: dict[str, Any], sampler: Sampler) -> bool:
    """Returns whether release 0.1 wrote the checkpoint, and its build is lost. No later release makes the same one."""
    if has_model_record(run) or "store" not in run:
        return False
    homes = Path(run["store"]["folder"]), sampler.training.store.home
    return all(find_build(home, run["store"]["build"]) is None for home in homes)


def _check_replaced_media(checkpoint: Checkpoint, replaced: list[tuple[str, list[int]]], sampler: Sampler) -> None:
    """A file may be mended until it is trained on: the run is then the one that it would have been with that file."""
    store = sampler.training.store
    is_reached = np.zeros(len(store), dtype=bool)
    for batch, _ in sampler.order.batches(0, checkpoint.step):
        is_reached[sampler.training.numbers[batch]] = True
    for path, records in replaced:
        if any(is_reached[number] and store[number] not in sampler.skips for number in records):
            raise UserError(
                f"Cannot resume from {checkpoint.folder}: the file {path} has changed since the run reached it. "
                "Restore it, list it in skip_media, or start again with overwrite_output_dir or in another output_dir."
            )
    for path, _ in replaced:
        say(f"The file {path} has changed. No step has used it yet, so the run goes on with the new one.")


def _has_finished(checkpoint: Checkpoint, config: Config, is_resumable: bool) -> bool:
    """Returns whether the run in `output_dir` has finished, and this start does not go back to an earlier step.

    Going back, by name or because a later checkpoint is damaged, does the later steps again.
    """
    folder = Path(config.output_dir)
    saved = checkpoints_in(folder)
    step = checkpoint.step
    is_newest = step == max(saved, default=None) and saved[step].resolve() == checkpoint.folder.resolve()
    if not (is_newest and is_finished(folder)):
        return False
    run = read_run(folder)
    if step != run["step"]:
        return not isinstance(config.resume_from_checkpoint, str)
    # The model may be there while the last evaluation and the summaries are not. Then the run goes on to do those.
    return run["ended"] or not is_resumable


def _changes_in_optimisation(run: dict[str, Any], config: Config) -> list[Change]:
    changes = find_changes(run["config"], config, announced_keys(config))
    schedule = stated_schedule(config.part(EngineKeys))
    if run.get("schedule", schedule) != schedule:
        changes.append(Change("the DeepSpeed config's scheduler", run["schedule"], schedule))
    return changes


def _check_remaining(checkpoint: Checkpoint, config: Config, steps: int) -> list[Change] | None:
    is_resumable = len(checkpoint.manifest["kinds"]) >= len(state_kinds(config))
    has_finished = _has_finished(checkpoint, config, is_resumable)
    run = read_run(Path(config.output_dir) if has_finished else checkpoint.folder)
    done = run["step"] if has_finished else checkpoint.step
    changes = _changes_in_optimisation(run, config)
    # Evaluation rows may still have to be skipped for the last evaluation to end.
    unused = [str(change) for change in changes if has_finished or change.key not in SKIP_KEYS]
    if steps <= done and unused:
        raise UserError(
            f"The run in {checkpoint.folder.parent} is at step {done}, and this config ends at {steps}, so these "
            f"changes would have no effect: {', and '.join(unused)}. To train on, raise num_train_epochs or "
            "max_steps. To start again, set overwrite_output_dir or another output_dir."
        )
    stays_stopped = run.get("stopped_early") and not changes
    if has_finished and (steps <= done or stays_stopped):
        return None
    if not is_resumable:
        raise UserError(
            f"{checkpoint.folder} was saved with save_only_model, so it can be loaded but not resumed. Train it "
            "further as model_name_or_path or adapter_name_or_path in another output_dir, or start again with "
            "overwrite_output_dir."
        )
    if checkpoint.step > steps:
        raise UserError(
            f"{checkpoint.folder} is at step {checkpoint.step}, but this config ends at {steps}. Raise max_steps."
        )
    return changes


def finished_without_checkpoint(config: Config, identity: dict[str, Any]) -> bool:
    """Whether `output_dir` holds this very run's model, and no checkpoint. Another run's model is refused."""
    folder = Path(config.output_dir)
    if config.overwrite_output_dir or not is_finished(folder):
        return False
    run = read_run(folder)
    keys = [*FIXED_KEYS, *announced_keys(config)]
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
    # A node that does not share the folder finds no record there.
    if run and not run["ended"] and (run["config"]["eval_dataset"] or run["config"]["val_size"]):
        line += " Its last evaluation did not end. To repeat that, evaluate the model with do_train=false."
    return line
