"""Predicts what a step costs before its update, in a stage that samples its own completions."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from mmsp.commands import assembly
from mmsp.config import Config
from mmsp.methods.base import Method
from mmsp.planning.cost import CostModel
from mmsp.planning.generation_planner import Demand, GenerationPlanner
from mmsp.planning.generation_time import MicroBatchForecast, forecast_micro_batch
from mmsp.planning.hardware import Profile
from mmsp.planning.prices import Prices
from mmsp.planning.reuse import Reuse
from mmsp.planning.types import Cluster, Plan, Workload
from mmsp.sharded_model.building import Model
from mmsp_processors.samples.stream import Record


class StepSeconds(NamedTuple):
    """Holds the parts of a step. Steps that share their completions also share the time of all but the update."""

    update: float
    prefill: float = 0.0
    decoding: float = 0.0
    scoring: float = 0.0
    teacher: float = 0.0


@dataclass(frozen=True)
class RolloutJob:
    """Says what a run samples, which no setting changes."""

    method: Method
    shares_prefix: bool
    demand: Demand
    prompts: Sequence[Sequence[Workload]] = ()  # The samples that each of the first few steps prefills.

    def sample_tokens(self, prompt_tokens: int) -> int:
        """Returns the tokens of a prompt with its completions."""
        return self.method.longest_sample(prompt_tokens, self.shares_prefix)

    def prompt_tokens(self, sample_tokens: int) -> int:
        """Returns the longest prompt that has at most so many tokens with its completions."""
        return bisect_right(range(1, sample_tokens), sample_tokens, key=self.sample_tokens)

    def completed(self, question: Record) -> Record:
        """Returns the row with the longest completions there can be, which have no token in common."""
        completions = [[number] * self.demand.new_tokens for number in range(self.demand.answers_per_prompt)]
        return question.with_answers(completions)

    def completed_workload(self, prompt: Workload) -> Workload:
        """Returns the sizes of an assumed prompt with the longest completions there can be."""
        count = self.demand.answers_per_prompt
        length = self.demand.new_tokens
        copies = 1 if self.shares_prefix else count
        completion_pairs = length * prompt.tokens + length * (length + 1) // 2
        return Workload(
            tokens=self.sample_tokens(prompt.tokens),
            pairs=copies * prompt.pairs + count * completion_pairs,
            scored=count * length,
            media=copies * prompt.media,
            media_pairs=copies * prompt.media_pairs,
        )


@dataclass(frozen=True)
class RolloutTrial:
    """The sampling and the scoring of a job's completions under one config's settings."""

    job: RolloutJob
    planner: GenerationPlanner
    scoring_costs: Sequence[CostModel]  # There is one for each pass without gradients over the completions.
    keeps_features: bool  # Whether the update takes a frozen tower's features from the prefill.
    kept_bytes: float  # The host memory in which a rank keeps a step's frames.
    reuse: Reuse = Reuse()  # noqa: RUF009

    @classmethod
    def of(
        cls, job: RolloutJob, config: Config, policy: Model, reference: Model | None, cluster: Cluster, profile: Profile
    ) -> "RolloutTrial":
        """`reference` is the one that stays loaded, and `profile` has the memory that it leaves."""
        keeps_features = not policy.sizes.tower_trains
        # Without its weights nobody knows whether `ref_model` has the policy's tower, so it is taken to have its own.
        shares_tower = keeps_features and not (reference and config.ref_model)
        scoring_costs = []
        if job.method.steps_per_batch > 1:
            scoring_costs.append(scoring_cost(config, policy, cluster, profile, runs_tower=not keeps_features))
        if reference:
            sharded = config.with_values({"engine": "fsdp" if cluster.ranks > 1 else "replicated"})
            scoring_costs.append(scoring_cost(sharded, reference, cluster, profile, runs_tower=not shares_tower))

        planner = assembly.plan_generation(config, policy, cluster, profile, job.demand)
        sizes = planner.sizes
        token_bytes = 0 if shares_tower and not config.has_teacher else sizes.pixel_bytes
        if keeps_features:
            token_bytes += sizes.feature_width * sizes.value_bytes
        kept_bytes = token_bytes * _kept_media_tokens(job, config) / cluster.ranks
        return cls(job, planner, scoring_costs, keeps_features, kept_bytes)

    @property
    def fits(self) -> bool:
        return self.planner.fits and self.job.demand.longest <= self.planner.room

    @property
    def needed_bytes(self) -> float:
        """The device memory that the longest prompt and its completions need."""
        tokens = math.ceil(self.job.demand.longest / self.planner.largest_group)
        return self.planner.memory.of_one_prompt(tokens)

    def within(self, max_tokens: int) -> "RolloutTrial":
        return replace(self, planner=replace(self.planner, max_tokens=min(self.planner.max_tokens, max_tokens)))

    @cached_property
    def _prefill_plans(self) -> dict[int, Plan]:
        return {}

    def _prefill_plan(self, step: int) -> Plan:
        """Plans a step's prompts once, when they are first asked for."""
        if step not in self._prefill_plans:
            self._prefill_plans[step] = self.planner(self.job.prompts[step])
        return self._prefill_plans[step]

    def micro_batches(self, step: int) -> list[MicroBatchForecast]:
        prompts = self.job.prompts[step]
        return [forecast_micro_batch(self.planner, prompts, groups) for groups in self._prefill_plan(step)]

    def as_updated(self, samples: Sequence[Workload]) -> Sequence[Workload]:
        """Returns the samples without the tower's work, if the update has none."""
        if not self.keeps_features or self.job.method.sampled_share < 1:
            return samples
        return [sample._replace(media=0, media_pairs=0) for sample in samples]

    def reused_prompts(self, step: int) -> list[Workload]:
        """Returns the prompts whose attention the update takes from the prefill."""
        prompts = self.job.prompts[step]
        ranks = self.planner.cluster.ranks
        room = self.reuse.tokens_per_rank * ranks
        on_all_ranks = [groups[0] for groups in self._prefill_plan(step) if len(groups) == 1]
        # With a prompt for each rank, they may stay whole.
        cutting = [group for group in on_all_ranks if len(group.samples) < ranks or ranks == 1]
        reused = []
        for prompt in (prompts[number] for group in cutting for number in group.samples):
            if self.reuse.least_tokens <= prompt.tokens <= room:
                reused.append(prompt)
                room -= prompt.tokens
        return reused

    def _saved_seconds(self, step: int) -> float:
        """Returns what one forward pass gains by taking attention from the prefill."""
        prompts = self.reused_prompts(step)
        attending = sum(prompt.pairs for prompt in prompts) * self.planner.cost.pair
        copying = sum(prompt.tokens for prompt in prompts) * self.reuse.copying_seconds
        return (attending - copying) / self.planner.cluster.ranks

    def seconds(self, step: int, samples: Sequence[Workload], plan: Plan, update: float) -> StepSeconds:
        """Returns the parts of a step whose update takes `update` seconds for this plan of the completed `samples`."""
        micro_batches = self.micro_batches(step)
        prefill = sum(micro_batch.prefill_seconds for micro_batch in micro_batches)
        decoding = sum(micro_batch.decoding_seconds for micro_batch in micro_batches)
        scoring = sum(Prices(cost, samples, self.planner.cluster).of_plan(plan) for cost in self.scoring_costs)
        steps = self.job.method.steps_per_batch
        share = self.job.method.sampled_share / steps
        saved = self._saved_seconds(step)
        update -= share * saved
        if steps > 1:  # The policy scores its completions before the first of those steps.
            scoring -= saved
        return StepSeconds(update=update, prefill=prefill * share, decoding=decoding * share, scoring=scoring * share)


def scoring_cost(config: Config, model: Model, cluster: Cluster, profile: Profile, runs_tower: bool) -> CostModel:
    """Returns the cost model of a forward pass that also gives the scored tokens' log-probabilities."""
    reader = assembly.plan_generation(config, model, cluster, profile, Demand(1, "A token", new_tokens=0))
    cost = replace(reader.cost, scored=2 * reader.sizes.head_weights / profile.linear_flops)
    return cost if runs_tower else replace(cost, media=0.0, media_pair=0.0)


def _kept_media_tokens(job: RolloutJob, config: Config) -> int:
    """Returns the most tokens of frames that all ranks together keep in one of the first steps."""
    batch_tokens = max((sum(sample.media for sample in prompts) for prompts in job.prompts), default=0)
    return assembly.kept_batches(config) * batch_tokens
