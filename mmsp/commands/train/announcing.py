"""Tells the user what a run is about to do."""

import math
from collections.abc import Iterator
from pathlib import Path

from mmsp.checkpoints.output_dir import HELD_OUT_FILE
from mmsp.checkpoints.servable import about_serving
from mmsp.commands.assembly.models import mode_notice
from mmsp.commands.results.finding import about_inheritance
from mmsp.commands.train.checking import Setup
from mmsp.commands.train.inputs import Inputs
from mmsp.config import Config
from mmsp.config.keys import MediaKeys
from mmsp.config.notices import training_notices
from mmsp.console import counted
from mmsp.distributed.device import is_gpu
from mmsp.distributed.memory import host_capacity
from mmsp.distributed.world import World
from mmsp.reporting.announcements import (
    about_memory,
    about_model,
    about_overlap,
    about_pipeline,
    about_stores,
    about_training,
)


def about_keys(stated: Config, inputs: Inputs, setup: Setup) -> Iterator[str]:
    """Yields which of the user's keys change nothing, and which values the run has taken from elsewhere."""
    start = inputs.start
    written = start.config.as_stated_by(stated)
    frozen = [setup.reference.source]
    if setup.teacher:
        frozen.append(setup.teacher.model.frozen.model.source)
    yield from written.notices
    yield from training_notices(
        written,
        sees_media=setup.policy.rules is not None,
        has_experts=setup.policy.balance is not None,
        reference_has_experts=any(source.experts for source in frozen),
    )
    yield from about_inheritance(start)
    if start.thinking_from_data and written.do_train and written.enable_thinking is False:
        yield "No answer in the training data has thoughts, so enable_thinking is false, for the result too."


def about_run(inputs: Inputs, setup: Setup, world: World) -> Iterator[str]:
    config = setup.config
    policy = setup.policy
    planner = setup.planner
    if config.engine != inputs.start.config.engine:
        yield "Using engine fsdp, since a whole copy of the model on each rank would not leave enough memory."
    if replaced_mode := mode_notice(config, policy.source):
        yield replaced_mode
    elif is_gpu(world.device) and not config.mode().uses_chosen_kernel:
        yield f"Within a group, {config.sequence_parallel_mode} calls its own kernel instead."
    yield from about_model(policy.source, setup.sampler.stores)
    yield from _about_data(inputs, setup, world)
    tokens = config.max_tokens_per_rank or math.ceil(setup.longest / planner.largest_group)
    yield from about_memory(planner, tokens, host_capacity(world.node_size))
    if config.do_train:
        yield about_training(policy.family, policy.lora.config.r if policy.lora else None)
        yield from about_serving(policy.source, config.stage)
    yield _about_size(setup, world)
    samples_of_a_group = _batch_size(setup) * planner.largest_group // planner.cluster.ranks
    yield from about_pipeline(planner.cost.stages, samples_of_a_group)
    if setup.method.needs_reference:
        yield f"The reference model is {setup.reference}."
    if inputs.rewards and inputs.rewards.reward_model:
        yield f"The reward model is {inputs.rewards.reward_model.found}."


def _batch_size(setup: Setup) -> int:
    return min(setup.sampler.batch_size, len(setup.sampler.training))


def _about_data(inputs: Inputs, setup: Setup, world: World) -> Iterator[str]:
    config = setup.config
    sampler = setup.sampler
    deletes = config.truncation_strategy == "delete"
    yield from about_stores(sampler.stores, sampler.skips, config.part(MediaKeys), deletes, config.scores_read_columns)
    if config.do_train:
        yield from setup.method.warnings(_batch_size(setup))
    yield from inputs.warnings
    if config.do_train and world.local_rank == 0:
        yield from about_overlap(sampler.training, sampler.evaluation, is_split=bool(config.val_size))
    if config.val_size:
        yield f"Holding out {counted(len(sampler.evaluation), 'sample')}, listed in {HELD_OUT_FILE}."


def _about_size(setup: Setup, world: World) -> str:
    config = setup.config
    sampler = setup.sampler
    ranks = [counted(world.size, "rank"), f"sequence_parallel_size {config.sequence_parallel_size}"]
    if setup.policy.balance:
        ranks.append(f"expert_parallel_size {config.expert_parallel_size}")
    if world.tensor_group.size > 1:
        ranks.append(f"tensor_parallel_size {world.tensor_group.size}")
    if world.stages > 1:
        ranks.append(f"pipeline_parallel_size {world.stages}")
    samples = counted(len(sampler.training), "sample")
    return f"{samples}, global batch size {_batch_size(setup)}, {counted(sampler.steps, 'step')}. {', '.join(ranks)}."


def about_resuming(stated: Config, checkpoint: Path, setup: Setup) -> Iterator[str]:
    yield f"Resuming from {checkpoint}."
    named = stated.resume_from_checkpoint
    if isinstance(named, str) and Path(named).exists() and Path(named).resolve() != checkpoint.resolve():
        yield f"The run has gone on since {named}. To go back there again, set overwrite_output_dir."
    for change in setup.changes:
        yield f"From here on the run differs: {change}."
