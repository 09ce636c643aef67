"""Describes a run's data and hardware as a `Job`, and tries settings against it as a `Trial`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from mmsp.commands import assembly
from mmsp.commands.frozen.model import FrozenModel
from mmsp.commands.plan.rollouts import RolloutJob, RolloutTrial, StepSeconds
from mmsp.commands.plan.teacher import TeacherJob, TeacherTrial
from mmsp.config import Config
from mmsp.data.datasets import Rows
from mmsp.planning.generation_planner import Demand, GenerationPlanner
from mmsp.planning.hardware import Profile
from mmsp.planning.memory import HOST_USABLE, USABLE
from mmsp.planning.planner import Planner
from mmsp.planning.types import Cluster, Plan, Workload, tokens_per_rank
from mmsp.planning.weight_traffic import step_bytes
from mmsp.sharded_model.building import Model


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
    rows_per_step: float | None = None  # Their mean over an epoch, if there is a dataset to train on.
    # The whole run's time as a multiple of the mean of `steps`. It includes the passes that give no gradient.
    run_in_steps: float = 0
    reference: Model | None = None  # `ref_model` or one that stays loaded. The parallel sizes must suit it too.
    frame_rate_notes: Sequence[str] = ()
    rollouts: RolloutJob | None = None  # With it, `longest` and `steps` include the completions.
    reward_model: FrozenModel | None = None  # It stays loaded to reward them.
    teacher: TeacherJob | None = None
    answers: Demand | None = None  # What its evaluations generate.
    rows: Rows | None = None  # The rows to train on, unless they are assumed.

    @property
    def resident_reference(self) -> Model | None:
        return self.reference if self.rollouts and self.rollouts.method.needs_reference else None


@dataclass(frozen=True)
class Trial:
    """A job under one config's settings. Its engine is the one that training would choose."""

    job: Job
    config: Config
    planner: Planner  # Its profile has the memory that the resident frozen models leave.
    rollouts: RolloutTrial | None = None
    teacher: TeacherTrial | None = None
    answering: GenerationPlanner | None = None  # It plans the evaluations' answers.

    @classmethod
    def of(cls, job: Job, config: Config) -> "Trial":
        profile = job.profile
        reference = job.resident_reference
        if reference:
            profile = assembly.beside_frozen(config, reference, profile, job.cluster.ranks)
        if job.reward_model:
            profile = job.reward_model.leaves(profile, job.cluster.ranks)
        for_teacher = profile
        if job.teacher:
            profile = job.teacher.model.leaves(profile, job.cluster.ranks)
        config = assembly.with_fitting_engine(config, job.policy, job.cluster, profile, job.longest)
        planner = assembly.make_planner(config, job.policy, job.cluster, profile, job.longest, job.typical)
        teacher = TeacherTrial.of(job.teacher, config, planner, for_teacher) if job.teacher else None
        rollouts = None
        if job.rollouts:
            rollouts = RolloutTrial.of(job.rollouts, config, job.policy, reference, job.cluster, profile)
            host_bytes = job.host_bytes - (teacher.host_bytes if teacher else 0)
            reuse = assembly.plan_reuse(config, job.policy, planner, job.longest, host_bytes)
            rollouts = replace(rollouts, reuse=reuse)
        answering = None
        if job.answers:
            answering = assembly.plan_generation(config, job.policy, job.cluster, profile, job.answers)
        return cls(job, config, planner, rollouts, teacher, answering)

    @property
    def resident_bytes(self) -> float:
        """The device memory of the frozen models that stay beside the policy."""
        return self.job.profile.memory_bytes - self.planner.profile.memory_bytes

    @property
    def usable_bytes(self) -> float:
        """The device memory that the policy may fill."""
        return USABLE * self.planner.profile.memory_bytes

    @property
    def kept_bytes(self) -> float:
        """The host memory in which a rank keeps a step's frames between its passes."""
        return self.rollouts.kept_bytes if self.rollouts else 0

    @property
    def offloaded_bytes(self) -> float:
        """The host memory in which a rank keeps its share of a teacher."""
        return self.teacher.host_bytes if self.teacher else 0

    @cached_property
    def device_tokens(self) -> int:
        """The most tokens that a rank's GPU holds."""
        return self.planner.memory.most_tokens(self.planner.profile.memory_bytes)

    @cached_property
    def most_tokens(self) -> int:
        """The most tokens that both a rank's GPU and its share of the host's memory hold."""
        return self._fitting_tokens(host_fixed=self.kept_bytes)

    def _fitting_tokens(self, host_fixed: float = 0, host_per_token: float = 0) -> int:
        """Returns the most tokens that a rank holds, if the host needs these bytes besides the update's."""
        tokens = self.device_tokens
        for _, memory in self.planner.by_stage:
            free_bytes = HOST_USABLE * self.job.host_bytes - self.offloaded_bytes - memory.host_fixed - host_fixed
            tokens = min(tokens, int(free_bytes // max(1, memory.host_per_token + host_per_token)))
        return max(0, tokens)

    @property
    def reach(self) -> int:
        """A rank's tokens of the longest sample that would fit, in the passes without gradients too."""
        reach = self._reach_of_policy
        if self.teacher:
            reach = min(reach, int(self.needed_tokens * self.teacher.headroom))
        if self.answering:
            reach = min(reach, self.answering.utmost_tokens)
        return reach

    @property
    def _reach_of_policy(self) -> int:
        rollouts = self.rollouts
        if not rollouts:
            return self.most_tokens
        group = self.planner.largest_group
        in_update = self._fitting_tokens(host_per_token=self.kept_bytes / self.needed_tokens)
        prompt_tokens = min(rollouts.job.prompt_tokens(in_update * group), rollouts.planner.utmost_tokens * group)
        return rollouts.job.sample_tokens(prompt_tokens) // group if prompt_tokens else 0

    @property
    def needed_tokens(self) -> int:
        """The tokens that a rank holds of the longest sample."""
        return math.ceil(self.job.longest / self.planner.largest_group)

    @property
    def fits(self) -> bool:
        if not all(passes.fits for passes in (self.rollouts, self.teacher, self.answering) if passes):
            return False
        return self.needed_tokens <= min(self.most_tokens, self.planner.max_tokens)

    def host_bytes(self, tokens: int) -> float:
        of_update = max(memory.on_host(tokens) for _, memory in self.planner.by_stage)
        return self.kept_bytes + self.offloaded_bytes + of_update

    @property
    def fullness(self) -> float:
        """The share of the GPU that the longest sample needs, or of the host that the plans do, if that is larger."""
        needed_bytes = self.planner.memory.total(self.needed_tokens)
        if self.rollouts:
            needed_bytes = max(needed_bytes, self.rollouts.needed_bytes)
        device = needed_bytes / self.usable_bytes
        host = self.host_bytes(self.held_tokens) / (HOST_USABLE * self.job.host_bytes)
        return max(device, host)

    def with_max_tokens(self, max_tokens: int) -> "Trial":
        rollouts = self.rollouts
        if rollouts and max_tokens < self.planner.max_tokens:  # Only then is the limit stated, for both phases.
            rollouts = rollouts.within(max_tokens)
        return replace(self, planner=replace(self.planner, max_tokens=max_tokens), rollouts=rollouts)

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

    def seconds_of(self, step: int, plan: Plan) -> StepSeconds:
        samples = self.job.steps[step]
        teacher = self.teacher.seconds(step) if self.teacher else 0
        if not self.rollouts:
            return StepSeconds(update=self.planner.seconds(samples, plan), teacher=teacher)
        update = self.planner.seconds(self.rollouts.as_updated(samples), plan)
        return self.rollouts.seconds(step, samples, plan, update)._replace(teacher=teacher)

    @cached_property
    def first_seconds(self) -> float:
        return sum(self.seconds_of(0, self.first_plan))

    @cached_property
    def seconds_by_part(self) -> StepSeconds:
        """The mean time of each part of the first steps."""
        by_step = [self.seconds_of(step, plan) for step, (_, plan) in enumerate(self.plans)]
        return StepSeconds(*(fmean(part) for part in zip(*by_step, strict=True)))

    @property
    def seconds(self) -> float:
        """The mean time of the first steps."""
        return sum(self.seconds_by_part)

    @property
    def sent_bytes(self) -> float:
        """The bytes that one rank sends in one step, apart from attention."""
        by_step = []
        for samples, plan in self.plans:
            tokens = sum(sample.tokens for sample in samples)
            by_step.append(step_bytes(self.planner.sizes, self.planner.cluster.ranks, len(plan), tokens))
        return fmean(by_step)
