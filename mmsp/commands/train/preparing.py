"""Records a checked run, loads its models, and hands them to the trainer. The ranks have met by now."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mmsp.checkpoints.identity import identify_source
from mmsp.checkpoints.run_record import RunRecord
from mmsp.checkpoints.saver import Saver
from mmsp.commands import assembly
from mmsp.commands.answer.answerer import make_answerer
from mmsp.commands.answer.describing import describe_model, describe_settings
from mmsp.commands.results.describing import absolute
from mmsp.commands.train import resuming
from mmsp.commands.train.announcing import about_keys, about_resuming, about_run
from mmsp.commands.train.checking import Setup, check_run
from mmsp.commands.train.comparing import about_finished_run, state_kinds
from mmsp.commands.train.inputs import Inputs
from mmsp.commands.train.launches import launch_facts
from mmsp.commands.train.online import make_online
from mmsp.commands.train.services import Services
from mmsp.config import Config
from mmsp.config.keys import ComputeKeys, EngineKeys, LogKeys, OutputKeys, ScoreKeys
from mmsp.console import say
from mmsp.data.feature_cache import FeatureCache, open_cache
from mmsp.distributed.device import device_name, is_gpu
from mmsp.distributed.environment import return_freed_tensors
from mmsp.distributed.memory import free_host_bytes
from mmsp.distributed.world import World
from mmsp.engines.deepspeed_config import stated_schedule
from mmsp.errors import Interrupted, UserError
from mmsp.kernel_choice.choice import Kernels, choose_kernels
from mmsp.methods.online import Online
from mmsp.planning.hardware import peak_flops
from mmsp.planning.planner import Planner
from mmsp.planning.reuse import Reuse
from mmsp.reporting.log import Log
from mmsp.reporting.throughput import Throughput, feeding_advice
from mmsp.sharded_model.kept_attention import KeptAttention
from mmsp.sharded_model.passes import ShardedModel
from mmsp.trainer.answer_scores import AnswerScores
from mmsp.trainer.batches import Batches
from mmsp.trainer.callbacks import Callbacks, Notify
from mmsp.trainer.checkpointing import Checkpointer, Position
from mmsp.trainer.evaluation import Evaluation
from mmsp.trainer.recovery import MemoryOptions, Recovery
from mmsp.trainer.step import Step
from mmsp.trainer.trainer import Trainer


class Overrides:
    """Hooks by which `mmsp verify` changes how a run computes. These defaults change nothing."""

    explains_keys = True

    def planner(self, planner: Planner) -> Planner:
        return planner

    def kernels(self, kernels: Kernels) -> Kernels:
        return kernels

    def reuse(self, reuse: Reuse) -> Reuse:
        return reuse


class Launch(NamedTuple):
    """What belongs to one start of the ranks, and not to the run."""

    world: World
    recovery: Recovery
    overrides: Overrides
    stated: Config  # The config as the user gave it.
    starting: ExitStack  # Closing it ends the display of the start's progress.
    notify: Notify | None  # It passes events to a Python program's callbacks.


def prepare_and_train(config: Config, inputs: Inputs, launch: Launch, stack: ExitStack) -> None:
    world = launch.world
    return_freed_tensors(world.device.type)
    setup = check_run(config, inputs, world)
    setup = replace(setup, planner=launch.overrides.planner(setup.planner))
    config = setup.config
    launch.recovery.options = _memory_options(setup, world)
    if any(world.all_gather(setup.has_finished)):
        say(about_finished_run(Path(config.output_dir)))
        return

    position = resuming.find_position(setup.checkpoint, setup.sampler)
    kernels = launch.overrides.kernels(_choose_kernels(setup, position, world))
    record = _begin_record(setup, inputs, launch)
    if launch.overrides.explains_keys:
        for line in about_keys(launch.stated, inputs, setup):
            say(line)
    for line in about_run(inputs, setup, world):
        say(line)
    if is_gpu(world.device):
        world.connect()

    cache = _open_feature_cache(setup, world, stack)
    loader = assembly.make_model_loader(config, setup.policy.source, world, kernels, setup.planner.cost.stages)
    services = Services(setup, loader, cache)
    setup = replace(setup, method=setup.method.prepare(services))
    model = loader.load(setup.policy, config.engine_name, cache)
    online = make_online(services, inputs.rewards, model, cache, record) if setup.method.samples_answers else None
    if online:
        setup = replace(setup, method=setup.method.go_online(online))
        host_bytes = free_host_bytes() // world.node_size  # All models have loaded by now.
        reuse = assembly.plan_reuse(config, setup.policy, setup.planner, setup.longest, host_bytes)
        model.root.kept_attention = KeptAttention(launch.overrides.reuse(reuse))
    if setup.checkpoint:
        for line in about_resuming(launch.stated, setup.checkpoint.folder, setup):
            say(line)
        setup.checkpoint.restore(model.engine, world)

    log = _make_log(setup, world)
    saver = _make_saver(setup, model, cache, record)
    checkpointer = Checkpointer(saver, log, position, setup.checkpoint, launch.stated.part(OutputKeys))
    answer_scores = _make_answer_scores(setup, inputs, model, cache, record)
    # Under another launcher, a program may give callbacks to its first rank alone.
    has_callbacks = world.all_gather(launch.notify is not None)[0]
    callbacks = Callbacks(launch.notify, log, checkpointer, world) if has_callbacks else None
    trainer = _make_trainer(
        setup,
        inputs,
        model,
        _make_batches(setup, model.world, cache, online),
        log,
        checkpointer,
        answer_scores,
        callbacks,
    )
    launch.recovery.checkpointer = checkpointer
    launch.starting.close()
    with _leaving_together(world), stack.pop_all(), log:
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


def _memory_options(setup: Setup, world: World) -> MemoryOptions:
    config = setup.config
    is_replicated_by_default = not config.engine and config.engine_name == "replicated"
    can_shard = is_replicated_by_default and not config.is_8_bit and world.size > 1
    return MemoryOptions(config.part(ComputeKeys), setup.planner, setup.longest, can_shard)


def _choose_kernels(setup: Setup, position: Position, world: World) -> Kernels:
    return choose_kernels(
        setup.config.part(ComputeKeys),
        setup.policy.source,
        setup.policy.precision.compute,
        world,
        training_tokens=setup.sampler.tokens_after(position.step),
        gradients=setup.config.do_train,
        shares_prefixes=setup.config.shares,
    )


def _begin_record(setup: Setup, inputs: Inputs, launch: Launch) -> RunRecord | None:
    """Starts the run's record, which only the first rank gets. All ranks call it."""
    config = setup.config
    sampler = setup.sampler
    checkpoint = setup.checkpoint
    facts = _facts(setup, inputs, launch)
    record = None
    with launch.world.raising_on_all_ranks():
        if launch.world.rank == 0:
            held_out = sampler.evaluation.by_dataset() if config.val_size else {}
            record = RunRecord(config.part(OutputKeys), sampler.stores, held_out, facts)
            if checkpoint:
                changes = [{"after_step": checkpoint.step, **change._asdict()} for change in setup.changes]
                record.begin(checkpoint.folder, changes)
            else:
                record.begin(None, [])
            record.drop_evaluations_after(checkpoint.step if checkpoint else -1)
    return record


def _facts(setup: Setup, inputs: Inputs, launch: Launch) -> dict[str, Any]:
    """Returns what the run's record says about the run. All ranks call it."""
    config = setup.config
    source = setup.policy.source
    keys = config.recorded()
    keys["resume_from_checkpoint"] = launch.stated.resume_from_checkpoint
    keys["model_name_or_path"] = absolute(source.name)
    keys["adapter_name_or_path"] = ",".join(absolute(name) for name in config.adapters) or None
    facts = {
        "config": keys,
        "base": identify_source(source),
        "identity": setup.identity,
        "schedule": stated_schedule(config.part(EngineKeys)),
        "holds_out_by_path": inputs.earlier.get("holds_out_by_path", False),
        **launch_facts(launch.world),
    }
    if setup.model_record:
        facts["model"] = setup.model_record.model_dump(mode="json")
    return facts


def _open_feature_cache(setup: Setup, world: World, stack: ExitStack) -> FeatureCache | None:
    """A frozen tower's features are kept only if the run will meet the same media again."""
    sampler = setup.sampler
    config = setup.config
    has_second_epoch = sampler.steps > sampler.order.count_steps(1)
    scores_ahead = setup.method.needs_reference and not setup.method.samples_answers
    if not setup.planner.sizes.cached_bytes or not (scores_ahead or has_second_epoch):
        return None
    most_bytes = config.feature_cache_gb * 1e9
    return stack.enter_context(open_cache(Path(config.output_dir), most_bytes, setup.policy.precision.compute, world))


def _make_log(setup: Setup, world: World) -> Log:
    config = setup.config
    return Log(
        config.part(LogKeys),
        Path(config.output_dir),
        setup.sampler.steps,
        writes=world.rank == 0,
        resumed=setup.checkpoint.folder if setup.checkpoint else None,
        stated=config.stated(),
    )


def _make_saver(setup: Setup, model: ShardedModel, cache: FeatureCache | None, record: RunRecord | None) -> Saver:
    return Saver(
        keys=setup.config.part(OutputKeys),
        model=setup.policy,
        engine=model.engine,
        world=model.world,
        identity=setup.identity,
        kinds=state_kinds(setup.config),
        save_method=setup.method.save,
        cache=cache,
        model_files=setup.model_files,
        record=record,
    )


def _make_answer_scores(
    setup: Setup, inputs: Inputs, model: ShardedModel, cache: FeatureCache | None, record: RunRecord | None
) -> AnswerScores | None:
    planner = setup.generation_planner
    if not inputs.scored or not planner:
        return None
    config = setup.config
    stores = [inputs.scored.rows.store]
    answerer = make_answerer(config, setup.policy, model.engine, planner, model.world, stores, cache)
    of_run = describe_model(config, identify_source(setup.policy.source)) | {"run": absolute(config.output_dir)}
    origin = {"model": of_run, "settings": describe_settings(config)}
    find_folder = record.evaluations_folder if record else None
    return AnswerScores(inputs.scored, answerer, config.skip_special_tokens, origin, find_folder)


def _make_batches(setup: Setup, world: World, cache: FeatureCache | None, online: Online | None) -> Batches:
    """What is decoded ahead for a method that samples its answers is the prompts."""
    config = setup.config
    planner = setup.planner
    if online:
        prompts = online.rollouts.answerer
        return Batches(setup.sampler, setup.method, prompts.batcher, prompts.feeder, online.policy.feeder.budget)
    batcher = assembly.make_batcher(config, setup.policy, planner)
    feeder = assembly.make_feeder(config, setup.policy, setup.sampler.stores, planner, world, cache)
    solves = config.sp_size is None and config.plan_solver == "milp"
    return Batches(setup.sampler, setup.method, batcher, feeder, feeder.budget, planner if solves else None)


def _make_trainer(
    setup: Setup,
    inputs: Inputs,
    model: ShardedModel,
    batches: Batches,
    log: Log,
    checkpointer: Checkpointer,
    answer_scores: AnswerScores | None,
    callbacks: Callbacks | None,
) -> Trainer:
    config = setup.config
    policy = setup.policy
    world = model.world
    step = Step(model, setup.method, setup.schedule, config.seed, config.fp16, policy.balance)
    evaluation = Evaluation(
        keys=config.part(ScoreKeys),
        step=step,
        batches=batches,
        answer_scores=answer_scores,
        beyond_limit=inputs.beyond_limit,
        decisive=setup.decisive,
        is_whole_run=not config.do_train,
    )
    chooser = resuming.make_chooser(config, setup.checkpoint, setup.decisive, world)
    return Trainer(step, batches, evaluation, chooser, log, _throughput(setup, world), checkpointer, callbacks)


def _throughput(setup: Setup, world: World) -> Throughput:
    config = setup.config
    peak = config.peak_tflops * 1e12 if config.peak_tflops else peak_flops(device_name(world.device))
    threads = config.dataloader_num_workers or world.cores
    return Throughput(setup.planner.sizes, world.size, peak, feeding_advice(threads, world.cores))
