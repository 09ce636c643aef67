"""A run's data and hardware, against which any settings can be tried."""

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
_FORWARD_SHARE = 0.3  # Of a step's time.


@dataclass(frozen=True)
class Job:
    policy: Model
    cluster: Cluster
    profile: Profile
    host_bytes: float  # A rank's share of its node's.
    longest: int
    steps: Sequence[Sequence[Workload]]  # The samples of the first few.
    typical: Sequence[Workload]
    step_count: int | None = None  # Of the whole run, where that is known,
    run_in_steps: float = 0  # and its time in those of `steps`, with the passes that give no gradient.
    reference: Model | None = None  # `ref_model`, which the parallel sizes must suit too.
    frame_rate_notes: Sequence[str] = ()


@dataclass(frozen=True)
class Trial:
    """One config's settings. Its engine is the one that training would choose."""

    job: Job
    config: Config
    planner: Planner

    @classmethod
    def of(cls, job: Job, config: Config) -> "Trial":
        arguments = job.policy, job.cluster, job.profile, job.longest
        config = assembly.with_fitting_engine(config, *arguments)
        return cls(job, config, assembly.make_planner(config, *arguments, job.typical))

    @cached_property
    def device_tokens(self) -> int:
        """The most that a rank's GPU holds."""
        return self.planner.memory.most_tokens(self.job.profile.memory_bytes)

    @cached_property
    def most_tokens(self) -> int:
        """The most that its share of the host holds too."""
        rooms = (
            (HOST_USABLE * self.job.host_bytes - own.host_fixed, own.host_per_token) for _, own in self.planner.by_stage
        )
        return max(0, min(self.device_tokens, *(int(room // max(1, size)) for room, size in rooms)))

    @property
    def needed_tokens(self) -> int:
        """A rank's part of the longest sample."""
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
        return max(device, self.host_bytes(self.held_tokens) / (HOST_USABLE * self.job.host_bytes))

    def limited(self) -> "Trial":
        """With `max_tokens_per_rank` lowered to what fits."""
        return replace(self, planner=replace(self.planner, max_tokens=min(self.planner.max_tokens, self.most_tokens)))

    @cached_property
    def first_plan(self) -> Plan:
        return self.planner(self.job.steps[0])

    @cached_property
    def plans(self) -> list[tuple[Sequence[Workload], Plan]]:
        return [(self.job.steps[0], self.first_plan), *((own, self.planner(own)) for own in self.job.steps[1:])]

    @property
    def held_tokens(self) -> int:
        """The most on one rank, in those plans or for the longest sample."""
        held = (tokens_per_rank(groups, [own.tokens for own in step]) for step, plan in self.plans for groups in plan)
        return max(self.needed_tokens, *held)

    @cached_property
    def first_seconds(self) -> float:
        return self.planner.seconds(self.job.steps[0], self.first_plan)

    @cached_property
    def seconds(self) -> float:
        return fmean(self.planner.seconds(*each) for each in self.plans)

    @property
    def sent_bytes(self) -> float:
        """By one rank in one step, apart from attention."""
        sizes, ranks = self.planner.sizes, self.planner.cluster.ranks
        return fmean(step_bytes(sizes, ranks, len(plan), sum(own.tokens for own in step)) for step, plan in self.plans)


def read_job(config: Config, stores_home: Path | None = None) -> Job:
    """`stores_home` is for the preprocessed rows, if they are not to stay."""
    least = config.parallel_sizes.least_ranks
    size = config.world_size or config.node_size * math.ceil(least / config.node_size) // least * least
    config.parallel_sizes.check_divides(size)
    policy, profile = assembly.make_policy(config), read_profile(config.cost_profile or "h100")
    profile = replace(profile, memory_bytes=config.gpu_memory_gib * 2**30) if config.gpu_memory_gib else profile
    cluster, usual_host = Cluster(size, min(size, config.node_size)), 128 if profile.memory_bytes > 2**35 else 64
    hardware = (
        cluster,
        profile,
        2**30 * (config.host_memory_gib / cluster.node_size if config.host_memory_gib else usual_host),
    )
    other = assembly.open_reference(config, policy).build(policy) if config.ref_model else None
    if not (config.dataset or config.tokenized_path):
        length, rules, count = config.cutoff_len, policy.rules, max(0, config.max_steps)
        media = (length, length * config.video_max_pixels // rules.token_side**2) if rules else (0, 0)
        sample = Workload(length, length * (length + 1) // 2, min(length, 256), *media)
        whole_run = count * _passes(config, 1)
        return Job(
            policy, *hardware, length, [[sample] * config.batch_size(size)], [sample], count or None, whole_run, other
        )
    assembly.check_setup(config, policy, size)  # What training would refuse is refused here too.
    sampler = assembly.make_sampler(
        config, policy.source, size, assembly.load_rows(config, policy.source, home=stores_home)
    )
    make_schedule(config.part(OptimizerKeys), config.part(EngineKeys), max(1, sampler.steps))
    typical = assembly.typical_samples(config, policy, sampler)
    notes = list(about_frame_rate(videos_of_stores(sampler.stores), config.part(MediaKeys)))
    longest, _ = sampler.longest(config.shares)
    job = Job(policy, *hardware, longest, [], typical, reference=other, frame_rate_notes=notes)
    return _with_steps(job, config, sampler)


def _passes(config: Config, new_share: float) -> float:
    """Returns a step's time with the method's passes without gradients, as a multiple of its own."""
    return 1 + _FORWARD_SHARE * assembly.make_method(config).extra_forward_passes(new_share)


def _with_steps(job: Job, config: Config, sampler: Sampler) -> Job:
    planner, training = Trial.of(job, config).planner, (records for records, _ in sampler.training_rows() if records)
    batches = list(islice(training if sampler.steps else sampler.evaluation_rows(), _SAMPLED_STEPS))
    if not batches:
        raise UserError("skip_rows and skip_media leave no row to plan for.")
    batcher = assembly.make_batcher(config, job.policy, planner)
    job = replace(job, steps=[list(map(workload, batcher.samples(records))) for records in batches])
    if not sampler.steps:
        return job

    def weight(lengths: np.ndarray) -> float:
        return float((planner.cost.token * lengths + planner.cost.pair * lengths.astype(float) ** 2 / 2).sum())

    # The first steps may have missed the longest rows, or have had nothing else.
    sampled = weight(np.array([sum(map(len, record.streams)) for records in batches for record in records]))
    epochs = sampler.steps / sampler.order.count_steps(1)
    steps = len(batches) * (
        1 if sampler.steps <= _SAMPLED_STEPS else weight(sampler.training.lengths) * epochs / sampled
    )
    return replace(job, step_count=sampler.steps, run_in_steps=steps * _passes(config, min(1, 1 / epochs)))
