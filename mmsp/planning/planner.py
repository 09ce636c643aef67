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
from mmsp.planning.keeping import Keeper
from mmsp.planning.memory import Memory, memory_model
from mmsp.planning.types import Cluster, Plan, Workload, tokens_per_rank

_LEAST_DEFAULT_TOKENS = 1024


@dataclass(frozen=True)
class Planner:
    cluster: Cluster
    profile: Profile
    sizes: Sizes
    cost: CostModel
    memory: Memory
    keeper: Keeper
    max_tokens: int  # On one rank in one micro-batch.
    usual_tokens: int  # The same by default, if no sample needs more.
    sp_size: int | None  # None for `auto`.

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
        prices, roomy = self.prices(samples), self.keeper.roomy_tokens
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
        held = ((tokens_per_rank(group, prices.tokens), tokens_per_rank(group, media)) for group in slowest)
        return prices.of_plan(plan) - sum(starmap(self.keeper.spared_seconds, held))


def make_planner(
    sizes: Sizes,
    mode: ModeCosts,
    cluster: Cluster,
    profile: Profile,
    sp_size: int | None,
    limit: int | None,
    longest: int,
) -> Planner:
    """By default a rank holds what `longest` needs, or more if that fits without offloading, which fills the host."""
    group = sp_size or cluster.ranks
    memory = memory_model(sizes, mode, group, cluster.ranks, on_cpu := profile.name == "cpu")
    plain = replace(sizes, offload_activations=False, input_stride=1)
    kept_on_device = memory_model(plain, mode, group, cluster.ranks, on_cpu)
    usual = max(kept_on_device.most_tokens(profile.memory_bytes), _LEAST_DEFAULT_TOKENS)
    limit = limit or max(usual, math.ceil(longest / group))
    cost = cost_model(sizes, profile, cluster, mode, limit)
    return Planner(cluster, profile, sizes, cost, memory, Keeper(sizes, memory, profile), limit, usual, sp_size)
