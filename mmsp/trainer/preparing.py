"""Checks a run against its folder, loads its models, and hands them to the trainer. The ranks have met by now."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mmsp import assembly
from mmsp.checkpoints import output_dir
from mmsp.checkpoints.format import Checkpoint, read_on_all_ranks, require_whole
from mmsp.checkpoints.identity import identify_data, identify_models, identify_source
from mmsp.checkpoints.model_record import ModelRecord
from mmsp.checkpoints.reference_sums import ReferenceSums
from mmsp.checkpoints.run_record import RunRecord
from mmsp.checkpoints.saver import Saver
from mmsp.config import Config
from mmsp.config.effects import Change
from mmsp.config.keys import ComputeKeys, EngineKeys, LogKeys, MediaKeys, OptimizerKeys, OutputKeys, ScoreKeys
from mmsp.config.notices import training_notices
from mmsp.console import counted, say
from mmsp.data.feature_cache import open_cache
from mmsp.data.sampler import Sampler
from mmsp.data.splitting import holds_out_by_path
from mmsp.distributed.cores import decoding_threads
from mmsp.distributed.device import device_name, is_gpu
from mmsp.distributed.environment import return_freed_tensors
from mmsp.distributed.memory import host_capacity
from mmsp.distributed.world import World
from mmsp.engines.deepspeed_config import stated_schedule
from mmsp.engines.schedule import make_schedule
from mmsp.errors import Interrupted, UserError
from mmsp.generation.scores import MISSING_PACKAGES, has_overlap_scores
from mmsp.inference.parts import longest_prompt, make_answerer
from mmsp.model.building import Model
from mmsp.planning.hardware import peak_flops
from mmsp.planning.planner import Planner
from mmsp.planning.types import Cluster
from mmsp.reporting.announcements import (
    about_data,
    about_memory,
    about_model,
    about_overlap,
    about_pipeline,
    about_training,
)
from mmsp.reporting.log import Log
from mmsp.reporting.throughput import Throughput, feeding_advice
from mmsp.results.describing import absolute, describe_run
from mmsp.results.finding import Found, about_inheritance
from mmsp.results.held_out import about_seen_rows
from mmsp.results.locating import check_bases
from mmsp.selfcheck.choice import choose_kernels
from mmsp.serving.companions import Companions
from mmsp.trainer import resuming
from mmsp.trainer.checkpointing import Checkpointer
from mmsp.trainer.evaluation import Evaluation, check_metric
from mmsp.trainer.inputs import Inputs
from mmsp.trainer.recovery import MemoryOptions, Recovery
from mmsp.trainer.reference_pass import empty_sums, fill_sums
from mmsp.trainer.step import Step
from mmsp.trainer.trainer import Trainer
from mmsp_models.weights.source import Source


class Launch(NamedTuple):
    """What belongs to one start of the ranks, and not to the run."""

    world: World
    recovery: Recovery
    is_trial: bool
    stated: Config  # As the user gave it.
    starting: ExitStack  # Closing it ends the display of the start's progress.


def prepare_and_train(stated: Config, inputs: Inputs, launch: Launch, stack: ExitStack) -> None:
    world, is_trial = launch.world, launch.is_trial
    start, questions = inputs.start, inputs.scored
    return_freed_tensors(world.device.type)
    resuming.check_shared_folder(output := stated.part(OutputKeys), world)
    profile, checkpoint = assembly.local_profile(stated.cost_profile, world), resuming.find_checkpoint(stated, world)
    with world.raising_on_all_ranks():
        config = resuming.keep_batch_size(stated, checkpoint, world.size)
        policy, objective = assembly.make_policy(config), assembly.make_objective(config)
        reference = assembly.open_reference(config, policy)
        assembly.check_setup(config, policy, world.size)
        sampler = assembly.make_sampler(config, policy.source, world.size, (inputs.training, inputs.evaluation))
        schedule = make_schedule(config.part(OptimizerKeys), config.part(EngineKeys), max(1, sampler.steps))
        longest, name = max(sampler.longest(config.shares), longest_prompt(config, questions) if questions else (0, ""))
        cluster = Cluster(world.size, world.node_size)
        config = assembly.with_fitting_engine(config, policy, cluster, profile, longest)
        typical = assembly.typical_samples(config, policy, sampler) if world.stages > 1 else ()
        planner = assembly.make_planner(config, policy, cluster, profile, longest, typical)
        planner = replace(planner, keeper=replace(planner.keeper, mixes=is_trial))
        planner.require_room(longest, name)
        identity = identify_models(policy, assembly.find_adapter(config), reference)
        identity |= {"the optimiser": "8-bit" if config.is_8_bit else config.optim == "sgd"}
        identity |= identify_data(sampler.training, config.packs)
        changes = resuming.check_resumable(checkpoint, identity, config, sampler) if checkpoint else []
        if not checkpoint and world.rank == 0 and resuming.finished_without_checkpoint(config, identity):
            changes = None
        if not checkpoint:
            check_bases(start.stack, is_named=True)
        if config.metric_for_best_model and config.do_train:
            scored = config.part(ScoreKeys), objective, policy.balance, sampler.evaluation.by_dataset(), questions
            check_metric(config.metric_for_best_model, *scored)
        # Now, so that a damaged file is named before the first step and not after the last.
        described, companions = _describe_result(start, policy.source, inputs) if world.rank == 0 else (None, None)
    for source in (policy.source, reference.source):
        if source.trained:
            require_whole(source.trained.folder, partial(read_on_all_ranks, world=world))
    own = identity, sampler.steps, longest
    if any(other != own for other in world.all_gather(own)):
        raise UserError("The nodes differ. Each needs the same config, model, datasets and media.")
    can_shard = not config.engine and config.engine_name == "replicated" and not config.is_8_bit and world.size > 1
    launch.recovery.options = MemoryOptions(config.part(ComputeKeys), planner, longest, can_shard)
    folder = Path(config.output_dir)
    if any(world.all_gather(changes is None)) or changes is None:
        return say(resuming.about_finished_run(folder))

    position = resuming.find_position(checkpoint, sampler)
    kernels = choose_kernels(
        config.part(ComputeKeys),
        policy.source,
        policy.precision.compute,
        world,
        training_tokens=sampler.tokens_after(position.step),
        gradients=config.do_train,
        shares_prefixes=config.shares,
    )
    facts = _facts(config, policy.source, identity, launch)
    facts["holds_out_by_path"] = holds_out_by_path(inputs.earlier)
    facts |= {"model": described.model_dump(mode="json")} if described else {}
    record = _begin_record(config, sampler, facts, checkpoint, changes, world)
    traits = policy.rules is not None, policy.balance is not None, bool(reference.source.experts)
    written = stated.as_stated_by(launch.stated)
    for notice in () if is_trial else (*written.notices, *training_notices(written, *traits), *_about_start(inputs)):
        say(notice)
    if config.engine != stated.engine:
        say("Using engine fsdp, since a whole copy of the model on each rank would not leave enough memory.")
    _announce(config, policy, sampler, planner, longest, world)
    if objective.needs_reference:
        say(f"The reference model is {reference}.")
    if questions and not has_overlap_scores():
        say(MISSING_PACKAGES)
    if is_gpu(world.device):
        world.connect()

    cache = None
    meets_media_again = objective.needs_reference or sampler.steps > sampler.order.count_steps(1)
    if planner.sizes.cached_bytes and meets_media_again:
        cache = stack.enter_context(open_cache(folder, config.feature_cache_gb * 1e9, policy.precision.compute, world))
    models = assembly.make_model_loader(
        config, policy.source, world, kernels.with_short_tiles() if is_trial else kernels, planner.cost.stages
    )
    sums = ReferenceSums()
    if objective.needs_reference:
        with world.raising_on_all_ranks():
            sums = empty_sums(reference, policy, sampler)
            shared = cache if cache and reference.has_tower_of(policy.source) else None
        loader = assembly.make_data_loader(config, policy, sampler, planner, world, shared)
        scoring = models
        if reference.source.family is not policy.source.family:
            own_kernels = choose_kernels(
                config.part(ComputeKeys), reference.source, policy.precision.compute, world, gradients=False
            )
            scoring = replace(models, kernels=own_kernels)
        load = partial(scoring.load_reference, policy, reference, config.engine_name, shared)
        sums = fill_sums(sums, load, loader, folder, checkpoint)
        if shared:
            shared.wait()
    engine = models.load(policy, config.engine_name, cache)
    if checkpoint:
        say(f"Resuming from {checkpoint.folder}.")
        named = launch.stated.resume_from_checkpoint
        if isinstance(named, str) and Path(named).exists() and Path(named).resolve() != checkpoint.folder.resolve():
            say(f"The run has gone on since {named}. To go back there again, set overwrite_output_dir.")
        for change in changes:
            say(f"From here on the run differs: {change}.")
        checkpoint.restore(engine, world)

    step = Step(engine, objective, sums, world, schedule, config.seed, config.fp16, policy.balance)
    loader = assembly.make_data_loader(config, policy, sampler, planner, world, cache)
    saver = Saver(
        output, policy, engine, world, identity, resuming.state_kinds(config), sums, cache, companions, record
    )
    answerer = (
        make_answerer(config, policy, engine, planner, world, [questions.rows.store], cache) if questions else None
    )
    evaluation = Evaluation(config.part(ScoreKeys), step, loader, questions, answerer)
    chooser, resumed = resuming.make_chooser(config, checkpoint, world), checkpoint.folder if checkpoint else None
    log = Log(config.part(LogKeys), folder, sampler.steps, world.rank == 0, resumed, config.stated())
    checkpointer = Checkpointer(saver, log, position, checkpoint, launch.stated.part(OutputKeys))
    launch.recovery.checkpointer = checkpointer
    launch.starting.close()
    with _leaving_together(world), stack.pop_all(), log:
        trainer = Trainer(evaluation, chooser, log, _throughput(config, planner, world), checkpointer)
        if config.do_train:
            trainer.train()
        else:
            trainer.evaluate()


@contextmanager
def _leaving_together(world: World) -> Iterator[None]:
    """The other ranks wait while the first closes its trackers, since a launcher ends all ranks soon after one."""
    try:
        yield
    except (UserError, Interrupted):
        world.barrier()
        raise
    world.barrier()


def _describe_result(start: Found, source: Source, inputs: Inputs) -> tuple[ModelRecord | None, Companions | None]:
    """Returns the record of the model that the run trains, if any, and the files that go beside its weights."""
    if not start.config.do_train:
        return None, None
    record = describe_run(start, source, inputs.training, inputs.evaluation)
    is_adapter = start.config.finetuning_type == "lora"
    beside_weights = record if is_adapter else record.model_copy(update={"base": None})
    return record, assembly.make_companions(start.config, source, beside_weights)


def _about_start(inputs: Inputs) -> Iterator[str]:
    start, config = inputs.start, inputs.start.config
    yield from about_inheritance(start)
    if start.thinking_from_data and config.do_train and config.enable_thinking is False:
        yield "No answer in the training data has thoughts, so enable_thinking is false, for the result too."
    yield from about_seen_rows(start, inputs.evaluation)


def _facts(config: Config, source: Source, identity: dict[str, Any], launch: Launch) -> dict[str, Any]:
    """Returns what the run's record says about the run. All ranks call it."""
    keys = config.model_dump(mode="json") | {"resume_from_checkpoint": launch.stated.resume_from_checkpoint}
    keys["model_name_or_path"] = absolute(source.name)
    keys["adapter_name_or_path"] = ",".join(absolute(name) for name in config.adapters) or None
    facts = {"config": keys, "base": identify_source(source), "identity": identity}
    return facts | {"schedule": stated_schedule(config.part(EngineKeys))} | resuming.launch_facts(launch.world)


def _begin_record(
    config: Config,
    sampler: Sampler,
    facts: dict[str, Any],
    checkpoint: Checkpoint | None,
    changes: list[Change],
    world: World,
) -> RunRecord | None:
    """Only the first rank gets a record."""
    record = None
    with world.raising_on_all_ranks():
        if world.rank == 0:
            held_out = sampler.evaluation.by_dataset() if config.val_size else {}
            record = RunRecord(config.part(OutputKeys), sampler.stores, held_out, facts)
            noted = [{"after_step": checkpoint.step, **change._asdict()} for change in changes if checkpoint]
            record.begin(checkpoint.folder if checkpoint else None, noted)
    return record


def _announce(config: Config, policy: Model, sampler: Sampler, planner: Planner, longest: int, world: World) -> None:
    if policy.family.selects_keys and not config.mode().serves_selection:
        say(
            f"{config.sequence_parallel_mode} cannot divide this model's sparse attention evenly. Using llama3, in "
            "which each rank gathers the keys of its sample."
        )
    elif is_gpu(world.device) and not config.mode().uses_chosen_kernel:
        say(f"Within a group, {config.sequence_parallel_mode} calls its own kernel instead.")
    tokens = config.max_tokens_per_rank or math.ceil(longest / planner.largest_group)
    lines = [
        *about_model(policy.source, sampler.stores),
        *about_data(sampler, config.part(MediaKeys), config.stage == "kto"),
    ]
    if config.do_train and world.local_rank == 0:
        lines += about_overlap(sampler.training, sampler.evaluation, is_split=bool(config.val_size))
    if config.val_size:
        lines.append(f"Holding out {counted(len(sampler.evaluation), 'sample')}, listed in {output_dir.HELD_OUT_FILE}.")
    for line in (*lines, *about_memory(planner, tokens, host_capacity(world.node_size))):
        say(line)
    if config.do_train:
        say(about_training(policy.family, policy.lora.config.r if policy.lora else None))
    rows, ranks = len(sampler.training), counted(world.size, "rank")
    size = f"global batch size {min(sampler.batch_size, rows)}, {counted(sampler.steps, 'step')}"
    ranks += f", sequence_parallel_size {config.sequence_parallel_size}"
    ranks += f", expert_parallel_size {config.expert_parallel_size}" * bool(policy.balance)
    ranks += f", tensor_parallel_size {world.peers.size}" * (world.peers.size > 1)
    ranks += f", pipeline_parallel_size {world.stages}" * (world.stages > 1)
    say(f"{counted(rows, 'sample')}, {size}. {ranks}.")
    for line in about_pipeline(
        planner.cost.stages, min(sampler.batch_size, rows) * planner.largest_group // planner.cluster.ranks
    ):
        say(line)


def _throughput(config: Config, planner: Planner, world: World) -> Throughput:
    peak = config.peak_tflops * 1e12 if config.peak_tflops else peak_flops(device_name(world.device))
    threads, cores = (decoding_threads(stated, world.node_size) for stated in (config.dataloader_num_workers, 0))
    return Throughput(planner.sizes, world.size, peak, feeding_advice(threads, cores))
