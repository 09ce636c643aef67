"""Plans each step of one run on one cluster."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from mmsp.errors import UserError
from mmsp.planning.adaptive_groups import plan_auto
from mmsp.planning.cost import CostModel, cost_model
from mmsp.planning.fixed_groups import plan_fixed
from mmsp.planning.hardware import Profile
from mmsp.planning.inputs import ModeCosts, Sizes
from mmsp.planning.memory import Memory, memory_model
from mmsp.planning.pipeline_stages import balance_stages, stage_share, tensor_share
from mmsp.planning.prices import Prices
from mmsp.planning.recomputation import RecomputationPolicy
from mmsp.planning.types import Cluster, Plan, Workload, tokens_per_rank

LEAST_DEFAULT_TOKENS = 1024


@dataclass(frozen=True)
class Planner:
    """Makes a step's plan when it is called with the step's samples."""

    cluster: Cluster  # The ranks that hold the same part of the model.
    profile: Profile
    sizes: Sizes  # The sizes of the whole model.
    cost: CostModel
    memory: Memory  # This and `recomputation_policy` describe the fullest pipeline stage.
    recomputation_policy: RecomputationPolicy
    max_tokens: int  # The most tokens on one rank in one micro-batch.
    usual_tokens: int  # The default of `max_tokens`, if no sample needs more.
    sp_size: int | None  # None stands for `auto`.
    by_stage: Sequence[tuple[Sizes, Memory]]  # A rank's share of the model in each stage, and its memory.

    def recomputation_policy_of(self, stage: int) -> RecomputationPolicy:
        sizes, memory = self.by_stage[stage]
        return replace(self.recomputation_policy, sizes=sizes, memory=memory)

    @property
    def largest_group(self) -> int:
        return self.sp_size or self.cluster.ranks

    @property
    def room(self) -> int:
        """Returns the most tokens that a group holds in a micro-batch."""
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
        """Returns the quickest plan found. Smaller micro-batches can recompute less, so they are tried too."""
        if self.sizes.pp_size > 1:
            return self._plan_for_pipeline(samples)
        prices = self.prices(samples)
        plan = self._plan_within(prices, self.max_tokens)
        if not self.sizes.keeps_more:
            return plan

        roomy_tokens = self.recomputation_policy.roomy_tokens
        recomputes_matmuls = any(tokens_per_rank(groups, prices.tokens) > roomy_tokens for groups in plan)
        if not recomputes_matmuls or max(prices.tokens) > roomy_tokens * self.largest_group:
            return plan
        roomy_plan = self._plan_within(prices, roomy_tokens)
        return min(plan, roomy_plan, key=partial(self.seconds, samples))

    def _plan_for_pipeline(self, samples: Sequence[Workload]) -> Plan:
        """Tries several sizes of micro-batch, since more of them also keep a pipeline busier."""
        prices = self.prices(samples)
        limits = {self.max_tokens, max(1, self.recomputation_policy.roomy_tokens)}
        tokens_per_stage = sum(prices.tokens) / self.cluster.ranks / self.sizes.pp_size
        for micro_batches_per_stage in (1, 2, 4, 8):
            limits.add(math.ceil(tokens_per_stage / micro_batches_per_stage))
        allowed_limits = sorted((limit for limit in limits if limit <= self.max_tokens), reverse=True)
        plans = [self._plan_within(prices, limit) for limit in allowed_limits]
        if self.recomputation_policy.mixes:
            return plans[-1]  # A check should meet as many micro-batches in flight as can be.
        return min(plans, key=partial(self.seconds, samples))

    def _plan_within(self, prices: Prices, max_tokens: int) -> Plan:
        if self.sp_size:
            return plan_fixed(prices, self.sp_size, max_tokens)
        return plan_auto(prices, max_tokens)

    def seconds(self, samples: Sequence[Workload], plan: Plan) -> float:
        """Returns the seconds of a step, less what saving activations spares.

        In each micro-batch, the group that is slowest with everything recomputed is taken to stay the slowest.
        """
        prices = self.prices(samples)
        media = [sample.media for sample in samples]
        spared = []
        for groups in plan:
            slowest = max(groups, key=lambda group: prices.of_group(group).sum())
            tokens = tokens_per_rank((slowest,), prices.tokens)
            media_tokens = tokens_per_rank((slowest,), media) // self.sizes.tp_size
            spared.append(self.recomputation_policy.spared_seconds(tokens, media_tokens))
        bubble_share = (self.sizes.pp_size - 1) / len(plan)  # A pipeline's bubble shrinks with its micro-batches.
        return prices.of_plan(plan) - sum(spared) * (1 + bubble_share)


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
    """Returns the planner of a run on the whole `cluster`, with at most `limit` tokens on a rank.

    Without a limit, a rank holds its share of the `longest` sample, or more if that fits without offloading, which
    fills the host. A pipeline's stages are balanced for the `typical` samples.
    """
    local_sizes = tensor_share(sizes)
    part = cluster.of_one_part(sizes.tp_size, sizes.pp_size)
    largest_group = sp_size or part.ranks

    stages = balance_stages(sizes.layers, sizes.pp_size)
    if typical and sizes.pp_size > 1:
        prices = Prices(cost_model(local_sizes, profile, cluster, mode, max_tokens=0), typical, part)
        phase_seconds = prices.phases(largest_group, spans_nodes=False).sum(1)
        stages = balance_stages(sizes.layers, sizes.pp_size, phase_seconds.tolist())

    def stage_memories(sizes: Sizes) -> list[tuple[Sizes, Memory]]:
        shares = [stage_share(sizes, stages, stage) for stage in range(len(stages))]
        on_cpu = profile.name == "cpu"
        return [(share, memory_model(share, mode, largest_group, part.ranks, on_cpu)) for share in shares]

    without_offloading = stage_memories(replace(local_sizes, offload_activations=False, input_stride=1))
    fitting_tokens = min(memory.most_tokens(profile.memory_bytes) for _, memory in without_offloading)
    usual_tokens = max(fitting_tokens, LEAST_DEFAULT_TOKENS)
    max_tokens = limit or max(usual_tokens, math.ceil(longest / largest_group))

    by_stage = stage_memories(local_sizes)
    totals = [memory.total(max_tokens) for _, memory in by_stage]
    fullest_sizes, fullest_memory = by_stage[totals.index(max(totals))]
    return Planner(
        cluster=part,
        profile=profile,
        sizes=sizes,
        cost=replace(cost_model(local_sizes, profile, cluster, mode, max_tokens), stages=stages),
        memory=fullest_memory,
        recomputation_policy=RecomputationPolicy(fullest_sizes, fullest_memory, profile),
        max_tokens=max_tokens,
        usual_tokens=usual_tokens,
        sp_size=sp_size,
        by_stage=by_stage,
    )
