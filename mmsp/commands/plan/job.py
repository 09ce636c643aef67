"""Describes a run's data and hardware as a `Job`, and tries settings against it as a `Trial`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from statistics import fmean

import numpy as np

from mmsp.commands import assembly
from mmsp.config import Config
from mmsp.config.keys import EngineKeys, MediaKeys, OptimizerKeys
from mmsp.data.batch import workload
from mmsp.data.sampler import Sampler
from mmsp.engines.schedule import make_schedule
from mmsp.errors import UserError
from mmsp.planning.hardware import Profile, read_profile
from mmsp.planning.memory import HOST_USABLE, USABLE
from mmsp.planning.planner import Planner
from mmsp.planning.types import Cluster, Plan, Workload, tokens_per_rank
from mmsp.planning.weight_traffic import step_bytes
from mmsp.reporting.frame_rate import about_frame_rate, videos_of_stores
from mmsp.sharded_model.building import Model

_SAMPLED_STEPS = 8
_FORWARD_SHARE = 0.3  # The share of a step's time that its forward pass takes.
_ASSUMED_ANSWER_TOKENS = 256
_GIB = 2**30


@dataclass(frozen=True)
class Job:
    """The model, data and hardware of a run, which no setting changes."""

    policy: Model
    cluster: Cluster
    profile: Profile
    host_bytes: float  # A rank's share of its node's memory.
    longest: int  # The tokens of the longest sample.
    steps: Sequence[Sequence[Workload]]  # The samples of each of the first few steps.
    typical: Sequence[Workload]
    step_count: int | None = None  # The steps of the whole run, where that is known.
    # The whole run's time as a multiple of the mean of `steps`. It includes the passes that give no gradient.
    run_in_steps: float = 0
    reference: Model | None = None  # `ref_model`, which the parallel sizes must suit too.
    frame_rate_notes: Sequence[str] = ()


@dataclass(frozen=True)
class Trial:
    """A job under one config's settings. Its engine is the one that training would choose."""

    job: Job
    config: Config
    planner: Planner

    @classmethod
    def of(cls, job: Job, config: Config) -> "Trial":
        config = assembly.with_fitting_engine(config, job.policy, job.cluster, job.profile, job.longest)
        planner = assembly.make_planner(config, job.policy, job.cluster, job.profile, job.longest, job.typical)
        return cls(job, config, planner)

    @cached_property
    def device_tokens(self) -> int:
        """The most tokens that a rank's GPU holds."""
        return self.planner.memory.most_tokens(self.job.profile.memory_bytes)

    @cached_property
    def most_tokens(self) -> int:
        """The most tokens that both a rank's GPU and its share of the host's memory hold."""
        tokens = self.device_tokens
        for _, memory in self.planner.by_stage:
            free_bytes = HOST_USABLE * self.job.host_bytes - memory.host_fixed
            tokens = min(tokens, int(free_bytes // max(1, memory.host_per_token)))
        return max(0, tokens)

    @property
    def needed_tokens(self) -> int:
        """The tokens that a rank holds of the longest sample."""
        return math.ceil(self.job.longest / self.planner.largest_group)

    @property
    def fits(self) -> bool:
        return self.needed_tokens <= min(self.most_tokens, self.planner.max_tokens)

    def host_bytes(self, tokens: int) -> float:
        return max(memory.on_host(tokens) for _, memory in self.planner.by_stage)

    @property
    def fullness(self) -> float:
        """The share of the GPU that the longest sample needs, or of the host that the plans do, if that is larger."""
        device = self.planner.memory.total(self.needed_tokens) / (USABLE * self.job.profile.memory_bytes)
        host = self.host_bytes(self.held_tokens) / (HOST_USABLE * self.job.host_bytes)
        return max(device, host)

    def with_max_tokens(self, max_tokens: int) -> "Trial":
        return replace(self, planner=replace(self.planner, max_tokens=max_tokens))

    def limited(self) -> "Trial":
        """Returns the trial with `max_tokens_per_rank` lowered to what fits."""
        return self.with_max_tokens(min(self.planner.max_tokens, self.most_tokens))

    @cached_property
    def first_plan(self) -> Plan:
        return self.planner(self.job.steps[0])

    @cached_property
    def plans(self) -> list[tuple[Sequence[Workload], Plan]]:
        """The samples and the plan of each of the job's first steps."""
        first, *later = self.job.steps
        return [(first, self.first_plan)] + [(samples, self.planner(samples)) for samples in later]

    @property
    def held_tokens(self) -> int:
        """The most tokens on one rank, in the first steps' plans or for the longest sample."""
        most = self.needed_tokens
        for samples, plan in self.plans:
            lengths = [sample.tokens for sample in samples]
            for groups in plan:
                most = max(most, tokens_per_rank(groups, lengths))
        return most

    @cached_property
    def first_seconds(self) -> float:
        return self.planner.seconds(self.job.steps[0], self.first_plan)

    @cached_property
    def seconds(self) -> float:
        """The mean time of the first steps."""
        return fmean(self.planner.seconds(samples, plan) for samples, plan in self.plans)

    @property
    def sent_bytes(self) -> float:
        """The bytes that one rank sends in one step, apart from attention."""
        by_step = []
        for samples, plan in self.plans:
            tokens = sum(sample.tokens for sample in samples)
            by_step.append(step_bytes(self.planner.sizes, self.planner.cluster.ranks, len(plan), tokens))
        return fmean(by_step)


def read_job(config: Config, stores_home: Path | None = None) -> Job:
    """Reads the model's sizes and the data. `stores_home` takes preprocessed rows that are not to stay."""
    cluster = _cluster(config)
    policy = assembly.make_policy(config)
    profile = read_profile(config.cost_profile or "h100")
    if config.gpu_memory_gib:
        profile = replace(profile, memory_bytes=config.gpu_memory_gib * _GIB)
    without_data = Job(
        policy=policy,
        cluster=cluster,
        profile=profile,
        host_bytes=_host_bytes_per_rank(config, cluster, profile),
        longest=0,
        steps=[],
        typical=[],
        reference=assembly.open_reference(config, policy).build(policy) if config.ref_model else None,
    )
    if config.dataset or config.tokenized_path:
        return _with_dataset(without_data, config, stores_home)
    return _with_assumed_rows(without_data, config)


def _cluster(config: Config) -> Cluster:
    """Returns `world_size` ranks, or else as many as the parallel sizes can use in the fewest nodes."""
    ranks = config.world_size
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


def _with_assumed_rows(job: Job, config: Config) -> Job:
    """Assumes that every row has `cutoff_len` tokens, all of them video if the model has a tower."""
    length = config.cutoff_len
    sample = Workload(tokens=length, pairs=length * (length + 1) // 2, scored=min(length, _ASSUMED_ANSWER_TOKENS))
    if rules := job.policy.rules:
        sample = sample._replace(media=length, media_pairs=length * config.video_max_pixels // rules.token_side**2)
    step_count = max(0, config.max_steps)
    return replace(
        job,
        longest=length,
        steps=[[sample] * config.batch_size(job.cluster.ranks)],
        typical=[sample],
        step_count=step_count or None,
        run_in_steps=step_count * _extra_passes_factor(config, new_share=1),
    )


def _with_dataset(job: Job, config: Config, stores_home: Path | None) -> Job:
    policy = job.policy
    # What training would refuse is refused here too: first the setup, and then the learning rate's schedule.
    assembly.check_setup(config, policy, job.cluster.ranks)
    rows = assembly.load_rows(config, policy.source, home=stores_home)
    sampler = assembly.make_sampler(config, policy.source, job.cluster.ranks, rows)
    make_schedule(config.part(OptimizerKeys), config.part(EngineKeys), max(1, sampler.steps))

    typical = assembly.typical_samples(config, policy, sampler)
    notes = list(about_frame_rate(videos_of_stores(sampler.stores), config.part(MediaKeys)))
    longest, _ = sampler.longest(config.shares)
    job = replace(job, longest=longest, typical=typical, frame_rate_notes=notes)
    return _with_first_steps(job, config, sampler)


def _with_first_steps(job: Job, config: Config, sampler: Sampler) -> Job:
    """Adds the samples of the first steps, and the length of the whole run as a multiple of those."""
    planner = Trial.of(job, config).planner
    training_batches = (records for records, _ in sampler.training_rows() if records)
    batches = list(islice(training_batches if sampler.steps else sampler.evaluation_rows(), _SAMPLED_STEPS))
    if not batches:
        raise UserError("skip_rows and skip_media leave no row to plan for.")
    batcher = assembly.make_batcher(config, job.policy, planner)
    job = replace(job, steps=[list(map(workload, batcher.samples(records))) for records in batches])
    if not sampler.steps:
        return job

    epochs = sampler.steps / sampler.order.count_steps(1)
    run_in_steps: float = len(batches)
    if sampler.steps > _SAMPLED_STEPS:
        # Rows count by their cost, since the first steps may have missed the longest rows, or have had nothing else.
        sampled_lengths = np.array([sum(map(len, record.streams)) for records in batches for record in records])
        run_in_steps *= _cost(planner, sampler.training.lengths) * epochs / _cost(planner, sampled_lengths)
    run_in_steps *= _extra_passes_factor(config, new_share=min(1, 1 / epochs))
    return replace(job, step_count=sampler.steps, run_in_steps=run_in_steps)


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
