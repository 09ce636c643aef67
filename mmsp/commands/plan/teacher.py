"""Predicts the memory and the time of a teacher's passes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mmsp.commands import assembly
from mmsp.commands.frozen.teacher import TeacherModel
from mmsp.commands.plan.rollouts import scoring_cost
from mmsp.config import Config
from mmsp.data.teacher_rows import TeacherRows
from mmsp.planning.cost import CostModel
from mmsp.planning.generation_planner import Demand, GenerationPlanner
from mmsp.planning.hardware import Profile
from mmsp.planning.planner import Planner
from mmsp.planning.prices import Prices
from mmsp.planning.types import Workload


@dataclass(frozen=True)
class TeacherJob:
    """Says what a teacher reads, which no setting changes."""

    model: TeacherModel
    demand: Demand
    rows: TeacherRows | None = None  # Without a dataset, the samples are assumed.
    steps: Sequence[Sequence[Workload]] = ()  # The teacher's samples in each of the first few steps.
    new_share: float = 1  # The share of the run's rows that it has not met before.


@dataclass(frozen=True)
class TeacherTrial:
    job: TeacherJob
    planner: GenerationPlanner
    cost: CostModel
    host_bytes: float  # The weights that a rank keeps in host memory.

    @classmethod
    def of(cls, job: TeacherJob, config: Config, of_policy: Planner, profile: Profile) -> "TeacherTrial":
        """`profile` has the memory that the policy and the teacher have together."""
        frozen = job.model.frozen.under(config)
        cluster = of_policy.cluster
        planner = replace(job.model, frozen=frozen).planner(of_policy, profile, job.demand)
        cost = scoring_cost(frozen.config, frozen.model, cluster, profile, runs_tower=True)
        is_on_host = frozen.config.fsdp_offload and job.model.stays
        host_bytes = assembly.sharded_bytes(frozen.config, frozen.model, cluster.ranks) if is_on_host else 0
        return cls(job, planner, cost, host_bytes)

    @property
    def fits(self) -> bool:
        return self.planner.fits and self.job.demand.longest <= self.planner.room

    @property
    def needed_tokens(self) -> int:
        return math.ceil(self.job.demand.longest / self.planner.largest_group)

    @property
    def headroom(self) -> float:
        """How many times as long the longest row could be."""
        return self.planner.fitting_tokens / self.needed_tokens

    def seconds(self, step: int) -> float:
        """Returns a step's share of the teacher's time. One that runs before training reads each row only once."""
        samples = self.job.steps[step]
        if not self.fits:
            return 0
        seconds = Prices(self.cost, samples, self.planner.cluster).of_plan(self.planner(samples))
        return seconds if self.job.model.stays else seconds * self.job.new_share
