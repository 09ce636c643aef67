"""Plans the micro-batches of prompts, by the memory of their forward pass and of the caches."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mmsp.console import counted
from mmsp.errors import UserError
from mmsp.planning.adaptive_groups import plan_auto
from mmsp.planning.cache_sizes import CacheSizes
from mmsp.planning.cost import CostModel, prefill_cost_model
from mmsp.planning.fixed_groups import plan_fixed
from mmsp.planning.generation_memory import GenerationMemory
from mmsp.planning.hardware import Profile
from mmsp.planning.inputs import ModeCosts, Sizes
from mmsp.planning.memory import USABLE, prefill_memory
from mmsp.planning.pipeline_stages import tensor_share
from mmsp.planning.planner import LEAST_DEFAULT_TOKENS
from mmsp.planning.prices import Prices
from mmsp.planning.recomputation import RecomputationPolicy
from mmsp.planning.types import Cluster, Plan, Workload

_ANSWERS_PER_GROUP = 32
_SAMPLING_BYTES_PER_WORD = 40  # The logits, their sorted copy with its indices, and the sums of the probabilities.


class Demand(NamedTuple):
    """Says what is to be generated."""

    longest: int  # The tokens of the longest prompt.
    longest_name: str
    new_tokens: int  # The most tokens in an answer. It is 0 for a reward model, which only reads and keeps no cache.
    answers_per_prompt: int = 1
    answers_at_once: int | None = None  # It counts all ranks together. None stands for the default.


@dataclass(frozen=True)
class GenerationPlanner:
    """Makes a batch's plan when it is called with its samples, in which each prompt has one scored token."""

    cluster: Cluster  # The ranks that hold the same part of the model.
    profile: Profile
    sizes: Sizes  # A rank's share in its tensor group.
    cost: CostModel  # It prices the prefill.
    memory: GenerationMemory
    demand: Demand
    sp_size: int | None  # None stands for `auto`.
    limit: int | None  # The user's `max_tokens_per_rank`.
    fitting_tokens: int  # The most tokens of one prompt that a rank has memory for.
    utmost_tokens: int  # The same if no weights stay gathered, and only one answer is under way.
    max_tokens: int  # The most tokens on one rank in one micro-batch.
    answers_at_once: int  # The slots of all ranks together.
    holds_weights: bool  # Whether sharded weights stay gathered for a whole round of generation.

    @property
    def largest_group(self) -> int:
        return self.memory.sp_size

    @property
    def room(self) -> int:
        """Returns the most tokens that a group holds in a micro-batch."""
        return self.max_tokens * self.largest_group

    @property
    def fits(self) -> bool:
        """Returns whether the group has memory for the longest prompt and its answers."""
        return self.demand.longest <= self.fitting_tokens * self.largest_group

    def recomputation_policy_of(self, stage: int) -> RecomputationPolicy:
        """Returns a policy that spends no memory, since no backward pass follows."""
        return RecomputationPolicy(replace(self.sizes, keeps_more=False), self.memory.prefill, self.profile)

    def room_taken(self, sample: Workload) -> int:
        """Returns the tokens that a sample counts as: its own, and as many as its states and slots displace."""
        # Under a limit that is lower than what fits, they take the same share of the limit as of the memory.
        share_allowed = min(1, self.max_tokens / max(1, self.fitting_tokens))
        displaced = self.memory.further_bytes(sample) / self.memory.token_bytes(max(1, self.fitting_tokens))
        return sample.tokens + round(share_allowed * displaced)

    def prices(self, samples: Sequence[Workload]) -> Prices:
        return Prices(self.cost, samples, self.cluster, [self.room_taken(sample) for sample in samples])

    def __call__(self, samples: Sequence[Workload]) -> Plan:
        if self.sp_size:
            return plan_fixed(self.prices(samples), self.sp_size, self.max_tokens)
        return plan_auto(self.prices(samples), self.max_tokens)

    def require_room(self) -> None:
        """Refuses the longest prompt if no micro-batch can hold it."""
        name = self.demand.longest_name
        tokens = self.demand.longest
        if tokens <= self.room:
            return
        group = counted(self.largest_group, "rank")
        problem = f"{name} has {tokens} tokens, but a group of {group} holds at most {self.room}"
        more_ranks = f"Use {math.ceil(tokens / self.max_tokens)} ranks in a group (sequence_parallel_size)"
        higher_limit = f"max_tokens_per_rank to {math.ceil(tokens / self.largest_group)}"
        shorter = f"lower cutoff_len below {self.room}"
        if self.limit:
            raise UserError(f"{problem}. {more_ranks}, raise {higher_limit}, or {shorter}.")
        if self.demand.new_tokens:
            problem += f" beside the cache of an answer of {self.demand.new_tokens} tokens"
            shorter += ", or lower max_new_tokens"
        override = f"The memory is predicted, so to try all the same, set {higher_limit}"
        raise UserError(f"{problem}. {more_ranks}, or {shorter}. {override}.")


def make_generation_planner(
    sizes: Sizes,
    mode: ModeCosts,
    cluster: Cluster,
    profile: Profile,
    sp_size: int | None,
    limit: int | None,
    demand: Demand,
) -> GenerationPlanner:
    """Returns the planner of generation on the whole `cluster`, with at most `limit` tokens on a rank.

    The longest prompt with one answer has the first claim on memory. Gathered weights come next, since every new token
    would have to gather them otherwise, and then the prompt's other answers.
    """
    local_sizes = tensor_share(sizes)
    part = cluster.of_one_part(sizes.tp_size, sizes.pp_size)
    largest_group = sp_size or part.ranks
    needed_tokens = math.ceil(demand.longest / largest_group)
    generates = demand.new_tokens > 0
    cache = CacheSizes.of(local_sizes, demand.longest) if generates else CacheSizes()

    def memory_with(holds_weights: bool, slots_per_prompt: int) -> GenerationMemory:
        on_cpu = profile.name == "cpu"
        return GenerationMemory(
            prefill=prefill_memory(local_sizes, mode, largest_group, part.ranks, on_cpu, holds_weights),
            cache=cache,
            sp_size=largest_group,
            slot_bytes=cache.slot_bytes(demand.new_tokens),
            sampling_bytes=_SAMPLING_BYTES_PER_WORD * sizes.vocabulary,
            slots_per_prompt=slots_per_prompt,
        )

    def overflows(holds_weights: bool, slots_per_prompt: int) -> bool:
        needed_bytes = memory_with(holds_weights, slots_per_prompt).of_one_prompt(needed_tokens)
        return needed_bytes > USABLE * profile.memory_bytes

    holds_weights = generates and sizes.zero_stage == 3 and not overflows(holds_weights=True, slots_per_prompt=1)

    answers_at_once = demand.answers_at_once or _ANSWERS_PER_GROUP * part.ranks // (sp_size or 1)
    wanted_slots = min(demand.answers_per_prompt, answers_at_once)
    fitting_slots = bisect_left(range(1, wanted_slots + 1), True, key=lambda slots: overflows(holds_weights, slots))
    slots_per_prompt = max(1, fitting_slots)
    if slots_per_prompt < wanted_slots:
        answers_at_once = slots_per_prompt  # All answers of a prompt are on one rank, which may get every slot.

    memory = memory_with(holds_weights, slots_per_prompt)
    fitting_tokens = memory.most_tokens(profile.memory_bytes)
    max_tokens = max(fitting_tokens, LEAST_DEFAULT_TOKENS)
    if limit:  # The user's limit admits a prompt that is predicted not to fit, but packs no others beyond the memory.
        max_tokens = min(limit, max(max_tokens, needed_tokens))
    return GenerationPlanner(
        cluster=part,
        profile=profile,
        sizes=local_sizes,
        cost=prefill_cost_model(local_sizes, profile, cluster, mode, max_tokens, holds_weights),
        memory=memory,
        demand=demand,
        sp_size=sp_size,
        limit=limit,
        fitting_tokens=fitting_tokens,
        utmost_tokens=memory_with(holds_weights=False, slots_per_prompt=1).most_tokens(profile.memory_bytes),
        max_tokens=max_tokens,
        answers_at_once=answers_at_once,
        holds_weights=holds_weights,
    )
