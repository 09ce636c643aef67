"""Reads a `Job` from a config: its models, its hardware, and the samples of its first steps."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from mmsp.commands import assembly
from mmsp.commands.answer.reward_model import find_reward_model
from mmsp.commands.frozen.model import FrozenModel
from mmsp.commands.frozen.teacher import TeacherModel
from mmsp.commands.frozen.teacher_inputs import read_teacher, rows_to_teach
from mmsp.commands.plan.job import Job, Trial
from mmsp.commands.plan.rollouts import RolloutJob
from mmsp.commands.plan.teacher import TeacherJob, TeacherTrial
from mmsp.commands.results.finding import find_start
from mmsp.commands.results.teacher import common_words, find_teacher
from mmsp.config import Config
from mmsp.config.keys import EngineKeys, MediaKeys, OptimizerKeys
from mmsp.data.batch import workload
from mmsp.data.sampler import Sampler
from mmsp.engines.schedule import make_schedule
from mmsp.errors import UserError
from mmsp.generation.prompts import cached_part
from mmsp.planning.generation_planner import Demand
from mmsp.planning.hardware import Profile, read_profile
from mmsp.planning.planner import Planner
from mmsp.planning.types import Cluster, Workload
from mmsp.reporting.frame_rate import about_frame_rate, videos_of_stores
from mmsp.sharded_model.building import Model
from mmsp_processors.samples.stream import Record

_SAMPLED_STEPS = 8
_FORWARD_SHARE = 0.3  # The share of a step's time that its forward pass takes.
_ASSUMED_ANSWER_TOKENS = 256
_GIB = 2**30


def read_job(config: Config, stores_home: Path | None = None) -> Job:
    """Reads the model's sizes and the data. `stores_home` takes preprocessed rows that are not to stay."""
    cluster = stated_cluster(config)
    policy = assembly.make_policy(config)
    profile = stated_profile(config)
    method = assembly.make_method(config)
    has_reference = config.ref_model or (method.samples_answers and method.needs_reference)
    without_data = Job(
        policy=policy,
        cluster=cluster,
        profile=profile,
        host_bytes=_host_bytes_per_rank(config, cluster, profile),
        longest=0,
        steps=[],
        typical=[],
        reference=assembly.open_reference(config, policy).build(policy) if has_reference else None,
        reward_model=_reward_model(config, cluster),
    )
    if config.dataset or config.tokenized_path:
        return _with_dataset(without_data, config, stores_home)
    return _with_assumed_rows(without_data, config)


def _reward_model(config: Config, cluster: Cluster) -> FrozenModel | None:
    if not (config.has_rewards and config.reward_model):
        return None
    return FrozenModel.of(find_reward_model(config).config, cluster.ranks)


def stated_profile(config: Config) -> Profile:
    profile = read_profile(config.profile_name or "h100")
    if config.gpu_memory_gib:
        return replace(profile, memory_bytes=config.gpu_memory_gib * _GIB)
    return profile


def stated_cluster(config: Config) -> Cluster:
    """Returns `world_size` ranks, or else as many as the parallel sizes can use in the fewest nodes."""
    ranks = config.planned_ranks
    if not ranks:
        least_ranks = config.parallel_sizes.least_ranks
        gpus = config.node_size * math.ceil(least_ranks / config.node_size)
        ranks = gpus // least_ranks * least_ranks
    config.parallel_sizes.check_divides(ranks)
    return Cluster(ranks, min(ranks, config.node_size))


def _host_bytes_per_rank(config: Config, cluster: Cluster, profile: Profile) -> float:
    if config.host_memory_gib:
        return _GIB * (config.host_memory_gib / cluster.node_size)
    usual_gib = 128 if profile.memory_bytes > 32 * _GIB else 64
    return _GIB * usual_gib


def assumed_row(config: Config, model: Model) -> Workload:
    """Returns a row of `cutoff_len` tokens, all of them video if the model has a tower."""
    length = config.cutoff_len
    scored = length if config.reads_plain_text else min(length, _ASSUMED_ANSWER_TOKENS)
    sample = Workload(tokens=length, pairs=length * (length + 1) // 2, scored=scored)
    if rules := model.rules:
        sample = sample._replace(media=length, media_pairs=length * config.video_max_pixels // rules.token_side**2)
    return sample


def _rollout_job(config: Config, longest_prompt: int, longest_name: str) -> RolloutJob | None:
    method = assembly.make_method(config)
    if not method.samples_answers:
        return None
    return RolloutJob(method, config.shares, assembly.rollout_demand(config, longest_prompt, longest_name))


def _answers(config: Config, longest_prompt: int) -> Demand | None:
    if not (config.predict_with_generate and longest_prompt):
        return None
    return Demand(
        longest_prompt, "A prompt", config.max_new_tokens, config.num_return_sequences, config.generation_batch_size
    )


def _with_assumed_rows(job: Job, config: Config) -> Job:
    sample = assumed_row(config, job.policy)
    step_count = max(0, config.max_steps)
    batch_size = config.batch_size(job.cluster.ranks)
    rollouts = _rollout_job(config, sample.tokens, "A prompt")
    if rollouts:
        rollouts = replace(rollouts, prompts=[[sample._replace(scored=1)] * batch_size])
        sample = rollouts.completed_workload(sample)
    return replace(
        job,
        rollouts=rollouts,
        teacher=_assumed_teacher(job, config, rollouts, batch_size) if config.has_teacher else None,
        answers=_answers(config, config.cutoff_len) if config.eval_dataset or config.val_size else None,
        longest=sample.tokens,
        steps=[[sample] * batch_size],
        typical=[sample],
        step_count=step_count or None,
        run_in_steps=step_count * _extra_passes_factor(config, new_share=1),
    )


def _assumed_teacher(job: Job, config: Config, rollouts: RolloutJob | None, batch_size: int) -> TeacherJob:
    own_config = find_teacher(find_start(config)).config
    words = common_words(job.policy.source, assembly.open_source(own_config))
    model = TeacherModel.of(own_config, words, job.cluster.ranks)
    sample = assumed_row(own_config, model.frozen.model)
    if rollouts:
        sample = rollouts.completed_workload(sample)
    return TeacherJob(model, Demand(sample.tokens, "A row", new_tokens=0), steps=[[sample] * batch_size])


def _with_dataset(job: Job, config: Config, stores_home: Path | None) -> Job:
    policy = job.policy
    # What training would refuse is refused here too: first the setup, and then the learning rate's schedule.
    assembly.check_setup(config, policy, job.cluster.ranks)
    rows = assembly.load_rows(config, policy.source, home=stores_home)
    teacher = read_teacher(find_start(config), policy.source, home=stores_home) if config.has_teacher else None
    if teacher:
        rows = rows_to_teach(config, teacher, rows)
    sampler = assembly.make_sampler(config, policy.source, job.cluster.ranks, rows, teacher.rows if teacher else None)
    if teacher:
        model = TeacherModel.of(teacher.found.config, teacher.words, job.cluster.ranks)
        job = replace(job, teacher=TeacherJob(model, model.demand(teacher.rows, sampler), teacher.rows))
    make_schedule(config.part(OptimizerKeys), config.part(EngineKeys), max(1, sampler.steps))

    typical = assembly.typical_samples(config, policy, sampler)
    notes = list(about_frame_rate(videos_of_stores(sampler.stores), config.part(MediaKeys)))
    longest_row, longest_name = sampler.longest(config.shares)
    longest = assembly.make_method(config).longest_sample(longest_row, config.shares)
    rollouts = _rollout_job(config, longest_row, longest_name)
    job = replace(job, longest=longest, typical=typical, frame_rate_notes=notes, rollouts=rollouts)
    longest_evaluated, _ = sampler.evaluation.longest(share=True)
    job = replace(job, answers=_answers(config, longest_evaluated), rows=sampler.training)
    return _with_first_steps(job, config, sampler)


def _with_first_steps(job: Job, config: Config, sampler: Sampler) -> Job:
    """Adds the samples of the first steps, and the length of the whole run as a multiple of those."""
    trial = Trial.of(job, config)
    planner = trial.planner
    method = assembly.make_method(config)
    repeats = method.steps_per_batch
    training_batches = (records for records, _ in islice(sampler.training_rows(), 0, None, repeats) if records)
    batches = list(islice(training_batches if sampler.steps else sampler.evaluation_rows(), _SAMPLED_STEPS))
    if not batches:
        raise UserError("skip_rows and skip_media leave no row to plan for.")
    job = _with_samples(trial, batches)
    if trial.teacher:
        job = replace(job, teacher=_with_teacher_samples(trial.teacher, job.rollouts, batches))
    if not sampler.steps:
        return job

    epochs = sampler.steps / sampler.order.count_steps(1)
    run_in_steps: float = min(sampler.steps, len(batches) * repeats)
    if sampler.steps > _SAMPLED_STEPS * repeats:
        # Rows count by their cost, since the first steps may have missed the longest rows, or have had nothing else.
        sampled_lengths = np.array([sum(map(len, record.streams)) for records in batches for record in records])
        completion_tokens = method.longest_sample(0, config.shares)
        epoch_cost = _cost(planner, sampler.training.lengths + completion_tokens)
        run_in_steps *= epoch_cost * epochs / _cost(planner, sampled_lengths + completion_tokens)
    rows_per_step = len(sampler.training) * epochs / sampler.steps
    new_share = min(1, 1 / epochs)
    run_in_steps *= _extra_passes_factor(config, new_share)
    if job.teacher:
        job = replace(job, teacher=replace(job.teacher, new_share=new_share))
    return replace(job, step_count=sampler.steps, run_in_steps=run_in_steps, rows_per_step=rows_per_step)


def _with_samples(trial: Trial, batches: Sequence[Sequence[Record]]) -> Job:
    """Returns the trial's job with the samples that training would make of these batches."""
    job = trial.job
    batcher = assembly.make_batcher(trial.config, job.policy, trial.planner)
    if not trial.rollouts:
        return replace(job, steps=[list(map(workload, batcher.samples(records))) for records in batches])

    rollouts = trial.rollouts.job
    batcher = replace(batcher, group_by_media=True)
    prompt_batcher = assembly.make_prompt_batcher(trial.config, job.policy, trial.rollouts.planner)
    prompts = []
    steps = []
    for questions in batches:
        cached = [cached_part(question) for question in questions]
        prompts.append(list(map(workload, prompt_batcher.samples(cached))))
        completed = [rollouts.completed(question) for question in questions]
        steps.append(list(map(workload, batcher.samples(completed))))
    return replace(job, steps=steps, rollouts=replace(rollouts, prompts=prompts))


def _with_teacher_samples(
    trial: TeacherTrial, rollouts: RolloutJob | None, batches: Sequence[Sequence[Record]]
) -> TeacherJob:
    job = trial.job
    assert job.rows
    batcher = job.model.batcher(trial.planner)
    steps = []
    for records in batches:
        answered = [rollouts.completed(record) for record in records] if rollouts else records
        steps.append(list(map(workload, batcher.samples([job.rows.seen(record) for record in answered]))))
    return replace(job, steps=steps)


def _cost(planner: Planner, lengths: np.ndarray) -> float:
    """Returns the time of causal samples with these lengths."""
    token_local = planner.cost.token * lengths
    attention = planner.cost.pair * lengths.astype(float) ** 2 / 2
    return float((token_local + attention).sum())


def _extra_passes_factor(config: Config, new_share: float) -> float:
    """Returns how much the method's passes without gradients lengthen a step, as a factor.

    `new_share` is the share of a step's rows that the run has not met before.
    """
    return 1 + _FORWARD_SHARE * assembly.make_method(config).extra_forward_passes(new_share)
