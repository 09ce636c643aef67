"""Plans each step of one run on one cluster."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap

from mmsp.errors import UserError
from mmsp.planning.adaptive_groups import plan_auto
from mmsp.planning.cost import CostModel, Prices, cost_model
from mmsp.planning.fixed_groups import plan_fixed
from mmsp.planning.hardware import Profile
from mmsp.planning.inputs import ModeCosts, Sizes
from mmsp.planning.memory import Memory, memory_model
from mmsp.planning.pipeline_stages import balance_stages, stage_share, tensor_share
from mmsp.planning.recomputation import RecomputationPolicy
from mmsp.planning.types import Cluster, Plan, Workload, tokens_per_rank

_LEAST_DEFAULT_TOKENS = 1024


@dataclass(frozen=True)
class Planner:
    cluster: Cluster  # Of the ranks that hold the same part of the model.
    profile: Profile
    sizes: Sizes  # Of the whole model.
    cost: CostModel
    memory: Memory  # Of the fullest stage, as `recomputation_policy` is.
    recomputation_policy: RecomputationPolicy
    max_tokens: int  # On one rank in one micro-batch.
    usual_tokens: int  # The same by default, if no sample needs more.
    sp_size: int | None  # None for `auto`.
    by_stage: Sequence[tuple[Sizes, Memory]]  # A rank's share of the model, and its memory.

    def recomputation_policy_of(self, stage: int) -> RecomputationPolicy:
        return replace(self.recomputation_policy, sizes=self.by_stage[stage][0], memory=self.by_stage[stage][1])

    @property
    def largest_group(self) -> int:
        return self.sp_size or self.cluster.ranks

    @property
    def room(self) -> int:
        """The most tokens that a group holds in a micro-batch."""
        return self.max_tokens * self.largest_group

    def require_room(self, tokens: int, name: str) -> None:
        if tokens > self.room:
            raise UserError(
                f"{name} has {tokens} tokens, but a group of {self.largest_group} ranks holds at most {self.room}. Use "
                f"{math.ceil(tokens / self.max_tokens)} ranks in a group, raise max_tokens_per_rank "
                f"to {math.ceil(tokens / self.largest_group)}, or lower cutoff_len below {self.room}."
            )

    def prices(self, samples: Sequence[Workload]) -> Prices:
        return Prices(self.cost, samples, self.cluster)

    def __call__(self, samples: Sequence[Workload]) -> Plan:
        """Smaller micro-batches leave room to recompute less, so they are tried too."""
        prices, roomy = self.prices(samples), self.recomputation_policy.roomy_tokens
        if (stages := self.sizes.pp_size) > 1:  # They also keep a pipeline busier.
            each = sum(prices.tokens) / self.cluster.ranks / stages
            limits = {self.max_tokens, max(1, roomy), *(math.ceil(each / count) for count in (1, 2, 4, 8))}
            plans = [self._within(prices, limit) for limit in sorted(limits, reverse=True) if limit <= self.max_tokens]
            return plans[-1] if self.recomputation_policy.mixes else min(plans, key=partial(self.seconds, samples))
        plan = self._within(prices, self.max_tokens)
        is_crowded = self.sizes.keeps_more and any(tokens_per_rank(groups, prices.tokens) > roomy for groups in plan)
        if not is_crowded or max(prices.tokens) > roomy * self.largest_group:
            return plan
        return min(plan, self._within(prices, roomy), key=partial(self.seconds, samples))

    def _within(self, prices: Prices, limit: int) -> Plan:
        return plan_fixed(prices, self.sp_size, limit) if self.sp_size else plan_auto(prices, limit)

    def seconds(self, samples: Sequence[Workload], plan: Plan) -> float:
        """Of a step. The group that takes longest is taken to stay so, with what it keeps."""
        prices, media = self.prices(samples), [sample.media for sample in samples]
        slowest = [(max(groups, key=lambda group: prices.of_group(group).sum()),) for groups in plan]
        held = [
            (tokens_per_rank(group, prices.tokens), tokens_per_rank(group, media) // self.sizes.tp_size)
            for group in slowest
        ]
        spared = sum(starmap(self.recomputation_policy.spared_seconds, held))
        return prices.of_plan(plan) - spared * (1 + (self.sizes.pp_size - 1) / len(plan))


def make_planner(
    sizes: Sizes,
    mode: ModeCosts,
    cluster: Cluster,
    profile: Profile,
    sp_size: int | None,
    limit: int | None,
    longest: int,
    typical: Sequence[Workload] = (),
) -> Planner:
    """By default a rank holds what `longest` needs, or more if that fits without offloading, which fills the host.

    A pipeline's stages are balanced for the `typical` samples.
    """
    own, part = tensor_share(sizes), cluster.of_one_part(sizes.tp_size, sizes.pp_size)
    group, stages = sp_size or part.ranks, balance_stages(sizes.layers, sizes.pp_size)
    if typical and stages[1:]:
        seconds = Prices(cost_model(own, profile, cluster, mode, 0), typical, part).phases(group, False).sum(1)
        stages = balance_stages(sizes.layers, sizes.pp_size, seconds.tolist())

    def by_stage(sizes: Sizes) -> list[tuple[Sizes, Memory]]:
        shares = (stage_share(sizes, stages, stage) for stage in range(len(stages)))
        return [(share, memory_model(share, mode, group, part.ranks, profile.name == "cpu")) for share in shares]

    kept_on_device = by_stage(replace(own, offload_activations=False, input_stride=1))
    usual = max(min(memory.most_tokens(profile.memory_bytes) for _, memory in kept_on_device), _LEAST_DEFAULT_TOKENS)
    limit = limit or max(usual, math.ceil(longest / group))
    cost = replace(cost_model(own, profile, cluster, mode, limit), stages=stages)
    share, memory = max(shares := by_stage(own), key=lambda each: each[1].total(limit))
    return Planner(
        part, profile, sizes, cost, memory, RecomputationPolicy(share, memory, profile), limit, usual, sp_size, shares
    )
