"""Which checkpoint a run resumes from, and whether it is still the same run."""

import hashlib
import os
from pathlib import Path
from typing import Any

from mmsp.command import say
from mmsp.config import Config
from mmsp.errors import UserError
from mmsp.parallel.world import World
from mmsp.trainer.checkpoints import MOMENTS, WEIGHTS, Checkpoint, read_checkpoint
from mmsp.trainer.job import Job
from mmsp.trainer.output import checkpoints_in, read_run

_SAME_KEYS = (
    "stage",
    "pref_loss",
    "finetuning_type",
    "seed",
    "disable_shuffling",
    "group_by_media",
    "dataloader_drop_last",
    "packs",
)


def check_shared_folder(config: Config, world: World) -> None:
    if world.size == world.node_size or config.save_strategy == "no":
        return
    token = Path(config.output_dir) / world.gather(f"{os.urandom(8).hex()}.partial")[0]
    with world.agreeing():
        if world.rank == 0:
            token.touch()
    seen = world.gather(token.exists())
    if world.rank == 0:
        token.unlink()
    if not all(seen):
        raise UserError("Checkpoints need an output_dir that all nodes share. Use one, or set save_strategy: no.")


def find_checkpoint(config: Config, world: World) -> Checkpoint | None:
    """The newest whole one, or the one that `resume_from_checkpoint` names."""
    asked = config.resume_from_checkpoint
    if asked is False or not config.do_train or (config.overwrite_output_dir and not asked):
        return None
    listed = [Path(asked)] if isinstance(asked, str) else list(checkpoints_in(Path(config.output_dir)).values())
    candidates = world.gather(listed)[0]
    for folder in reversed(candidates):
        with world.agreeing():
            found = read_checkpoint(folder, world.rank, world.size)
        if not (damage := [text for text in world.gather(found) if isinstance(text, str)]):
            assert isinstance(found, Checkpoint)
            return found
        if folder == candidates[0]:
            raise UserError(f"{folder} is damaged ({damage[0]}), and there is no earlier one to resume from.")
        say(f"{folder} is damaged ({damage[0]}). Trying the one before it.")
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


def identify(job: Job) -> dict[str, Any]:
    """What must stay the same for a run to be resumed. No engine may hold the model yet."""
    config, rows = job.config, job.training
    data = hashlib.sha256(rows.store.manifest["content"].encode() + rows.numbers.astype("<i8").tobytes())
    data.update(rows.lengths.astype("<i8").tobytes() if config.packs else b"")
    trained = [(name, list(p.shape)) for name, p in job.policy.adapter.named_parameters() if p.requires_grad]
    return {key: getattr(config, key) for key in _SAME_KEYS} | {
        "the model": job.source.identity(),
        "ref_model": job.reference.identity() if job.reference is not job.source else None,
        "rope_scaling": job.source.config.get_text_config().rope_parameters.get("factor"),
        "the choice of trained weights": hashlib.sha256(repr(trained).encode()).hexdigest(),
        "LoRA's scale": job.policy.lora and [job.policy.lora.config.lora_alpha, job.policy.lora.config.use_rslora],
        "the optimiser": config.optim == "sgd",
        "the dataset": data.hexdigest(),
    }


def state_kinds(config: Config) -> tuple[str, ...]:
    return WEIGHTS + (() if config.optim == "sgd" else MOMENTS)


def check_same_run(checkpoint: Checkpoint, identity: dict[str, Any], job: Job) -> None:
    if changed := [
        name for name, value in identity.items() if checkpoint.manifest["identity"].get(name, value) != value
    ]:
        raise UserError(
            f"Cannot resume from {checkpoint.folder}: {' and '.join(changed)} changed since. "
            "Undo that, or start again with overwrite_output_dir or in another output_dir."
        )
    if len(checkpoint.manifest["kinds"]) < len(state_kinds(job.config)):
        raise UserError(f"{checkpoint.folder} was saved with save_only_model, so it can be exported but not resumed.")
    if checkpoint.manifest["step"] > job.steps:
        raise UserError(f"{checkpoint.folder} is beyond this run's {job.steps} steps.")
