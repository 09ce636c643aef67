"""Checks a run against its config, its folder and the other nodes, before any weights load."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from mmsp.checkpoints.format import Checkpoint, read_on_all_ranks, require_whole
from mmsp.checkpoints.identity import identify_data, identify_models
from mmsp.checkpoints.migrations import coarse_digests
from mmsp.checkpoints.model_files.editing import ModelFiles
from mmsp.checkpoints.model_record import ModelRecord
from mmsp.commands import assembly
from mmsp.commands.joining import require_same_on_all_nodes
from mmsp.commands.results.describing import describe_run
from mmsp.commands.results.locating import check_bases
from mmsp.commands.train import resuming
from mmsp.commands.train.comparing import check_resumable, finished_without_checkpoint
from mmsp.commands.train.inputs import Inputs
from mmsp.commands.train.launches import check_shared_folder
from mmsp.commands.train.plans import Plans, plan_run
from mmsp.config import Config
from mmsp.config.effects import Change
from mmsp.config.keys import EngineKeys, OptimizerKeys, OutputKeys, ScoreKeys
from mmsp.data.sampler import Sampler
from mmsp.distributed.world import World
from mmsp.engines.schedule import make_schedule
from mmsp.methods.base import Method
from mmsp.planning.hardware import Profile
from mmsp.sharded_model.building import Model, Reference
from mmsp.trainer.evaluation import find_decisive


@dataclass(frozen=True)
class Setup(Plans):
    """A run that has passed its checks. Its models have no weights yet."""

    config: Config  # The global batch size and the engine that the run takes.
    method: Method
    policy: Model
    reference: Reference
    sampler: Sampler
    schedule: Callable[[int], float]
    decisive: str  # The score that chooses the best checkpoint, without `eval_`.
    identity: dict[str, Any]
    checkpoint: Checkpoint | None  # The run resumes from it.
    changes: list[Change]  # The config differs from that checkpoint's in these keys.
    has_finished: bool  # Whether `output_dir` already holds the outcome of this very run.
    model_record: ModelRecord | None  # Only the first rank of a run that trains has these two.
    model_files: ModelFiles | None


def check_run(config: Config, inputs: Inputs, world: World) -> Setup:
    """Checks the run on all ranks, which all raise the same error."""
    check_shared_folder(config.part(OutputKeys), world)
    profile = assembly.local_profile(config.profile_name, world)
    checkpoint = resuming.find_checkpoint(config, world)
    with world.raising_on_all_ranks():
        setup = _check_alone(config, inputs, profile, checkpoint, world)
    for source in (setup.policy.source, setup.reference.source):
        for weights in source.checkpoints:
            require_whole(weights.folder, partial(read_on_all_ranks, world=world))
    if inputs.rewards and inputs.rewards.reward_model:
        require_whole(inputs.rewards.reward_model.found.folder, partial(read_on_all_ranks, world=world))
    if inputs.teacher:
        require_whole(inputs.teacher.found.folder, partial(read_on_all_ranks, world=world))
    require_same_on_all_nodes((setup.identity, setup.sampler.steps, setup.longest), world)
    return setup


def _check_alone(
    config: Config, inputs: Inputs, profile: Profile, checkpoint: Checkpoint | None, world: World
) -> Setup:
    """Does the checks that need no other rank."""
    config = resuming.keep_batch_size(config, checkpoint, world.size)
    method = assembly.make_method(config)
    policy = assembly.make_policy(config)
    reference = assembly.open_reference(config, policy)
    assembly.check_setup(config, policy, world.size)
    rows = inputs.training, inputs.evaluation
    teacher_rows = inputs.teacher.rows if inputs.teacher else None
    sampler = assembly.make_sampler(config, policy.source, world.size, rows, teacher_rows)
    schedule = make_schedule(config.part(OptimizerKeys), config.part(EngineKeys), max(1, sampler.steps))

    config, plans = plan_run(config, inputs, policy, sampler, profile, world)

    identity = identify_models(policy, assembly.find_adapter(config), reference)
    identity["the optimiser"] = "8-bit" if config.is_8_bit else config.optim == "sgd"
    identity |= identify_data(sampler.training, config.packs)
    if plans.teacher:
        identity |= plans.teacher.identity()
    changes: list[Change] | None = []
    if checkpoint:
        coarse = coarse_digests(checkpoint.manifest["identity"], policy.source, reference.other_than(policy.source))
        changes = check_resumable(checkpoint, identity | coarse, config, sampler)
    elif world.rank == 0 and finished_without_checkpoint(config, identity):
        changes = None
    else:
        check_bases(inputs.start.stack)
        if inputs.start.reference:
            check_bases(inputs.start.reference)

    metric = config.metric_for_best_model if config.do_train else None
    datasets = sampler.evaluation.by_dataset()
    rewards = inputs.rewards.names if inputs.rewards else []
    decisive = find_decisive(metric, config.part(ScoreKeys), method, rewards, policy.balance, datasets, inputs.scored)
    model_record = model_files = None
    if config.do_train and world.rank == 0:  # Now, so that a damaged file is named before the first step.
        model_record = describe_run(inputs.start, policy.source, inputs.training, inputs.held_out)
        is_adapter = config.finetuning_type == "lora"
        beside_weights = model_record if is_adapter else model_record.model_copy(update={"base": None})
        model_files = assembly.make_model_files(config, policy.source, beside_weights)
    return Setup(
        config=config,
        method=method,
        policy=policy,
        reference=reference,
        sampler=sampler,
        schedule=schedule,
        **vars(plans),
        decisive=decisive,
        identity=identity,
        checkpoint=checkpoint,
        changes=changes or [],
        has_finished=changes is None,
        model_record=model_record,
        model_files=model_files,
    )
