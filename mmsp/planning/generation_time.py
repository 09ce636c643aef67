"""Predicts how long a micro-batch of prompts takes: its prefill, and then one pass for each new token."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mmsp.planning.cache_sizes import PromptShare
from mmsp.planning.cost import FORWARD_LAUNCH_SHARE, gathering_seconds
from mmsp.planning.generation_planner import GenerationPlanner
from mmsp.planning.inputs import Sizes
from mmsp.planning.types import MicroBatch, Workload


class Load(NamedTuple):
    """Describes what the fullest rank of one group holds."""

    share: PromptShare
    slots: int


class NewToken(NamedTuple):
    """Describes one pass, which gives every answer under way its next token."""

    read_bytes: float  # The weights and the caches that the busiest rank reads.
    device_seconds: float
    launch_seconds: float  # The host launches the kernels while the device works.
    gather_seconds: float

    @property
    def seconds(self) -> float:
        return max(self.device_seconds, self.launch_seconds) + self.gather_seconds


class MicroBatchForecast(NamedTuple):
    loads: list[Load]  # There is one for each group that has prompts.
    prefill_seconds: float
    new_token: NewToken
    passes: int  # The passes over new tokens, if every answer is as long as it may be.

    @property
    def decoding_seconds(self) -> float:
        return self.passes * self.new_token.seconds


def forecast_micro_batch(
    planner: GenerationPlanner, samples: Sequence[Workload], groups: MicroBatch
) -> MicroBatchForecast:
    demand = planner.demand
    cache = planner.memory.cache
    prompts = sum(samples[number].scored for group in groups for number in group.samples)
    answers = prompts * demand.answers_per_prompt
    share_at_once = min(1, planner.answers_at_once / answers)

    loads = []
    new_tokens = []
    turns = 1  # A slot takes this many answers, one after another.
    for group in groups:
        if not group.samples:
            continue
        own_samples = [samples[number] for number in group.samples]
        own_prompts = sum(sample.scored for sample in own_samples)
        share = cache.fullest_share(own_samples, len(group.ranks))
        owned_answers = share.owned_prompts * demand.answers_per_prompt
        slots = math.ceil(share_at_once * owned_answers)
        loads.append(Load(share, slots))
        turns = max(turns, math.ceil(owned_answers / slots))

        # A pass reads only the samples that an answer under way continues.
        read_count = math.ceil(share_at_once * len(own_samples))
        mean_tokens = sum(sample.tokens for sample in own_samples) / len(own_samples)
        read = Workload(math.ceil(read_count * mean_tokens), pairs=0, scored=math.ceil(share_at_once * own_prompts))
        new_tokens.append(_new_token(planner, Load(cache.fullest_share([read], len(group.ranks)), slots)))

    return MicroBatchForecast(
        loads=loads,
        prefill_seconds=planner.prices(samples).of_micro_batch(groups),
        new_token=max(new_tokens, key=lambda new_token: new_token.device_seconds),
        passes=turns * demand.new_tokens,
    )


def fullest_load(planner: GenerationPlanner, micro_batches: Sequence[MicroBatchForecast]) -> Load:
    """Returns the fullest rank's load in these micro-batches, or under the longest prompt if that needs more."""
    memory = planner.memory
    longest = Workload(tokens=planner.demand.longest, pairs=0, scored=1)
    loads = [Load(memory.cache.fullest_share([longest], planner.largest_group), memory.slots_per_prompt)]
    for micro_batch in micro_batches:
        loads += micro_batch.loads
    return max(loads, key=lambda load: sum(memory.parts(*load).values()))


def _new_token(planner: GenerationPlanner, load: Load) -> NewToken:
    """Returns the pass in the middle of the answers."""
    sizes = planner.sizes
    profile = planner.profile
    read_bytes = read_weight_bytes(sizes, load.slots) + _read_cache_bytes(planner, load)
    flops = 2 * load.slots * (sizes.layers * sizes.used_layer_weights + sizes.head_weights)
    return NewToken(
        read_bytes=read_bytes,
        device_seconds=max(read_bytes / profile.memory_bandwidth, flops / profile.linear_flops),
        launch_seconds=FORWARD_LAUNCH_SHARE * sizes.layers * profile.layer_seconds,
        gather_seconds=0.0 if planner.holds_weights else gathering_seconds(sizes, profile, planner.cluster),
    )


def read_weight_bytes(sizes: Sizes, tokens: int) -> float:
    """Returns the bytes of the weights that a rank reads for a pass over `tokens`, if the routers choose evenly."""
    local_experts = (1 - sizes.remote_expert_share) * sizes.expert_weights
    chance_of_being_skipped = (1 - sizes.top_k / max(1, sizes.experts)) ** (tokens * sizes.ep_size)
    layer_weights = sizes.local_layer_weights - chance_of_being_skipped * local_experts
    return sizes.layers * layer_weights * sizes.layer_bytes + sizes.head_weights * sizes.value_bytes


def _read_cache_bytes(planner: GenerationPlanner, load: Load) -> float:
    sizes = planner.sizes
    cache = planner.memory.cache
    share = load.share._replace(owned_prompts=0)  # A slot has its own copy of its prompt's states.
    if sizes.index.heads:
        # The group's answers each read their selection, which is spread over the group.
        share = share._replace(tokens=min(share.tokens, load.slots * sizes.window))
    written_states = cache.states
    slot_bytes = cache.slot_bytes(planner.demand.new_tokens // 2) + written_states
    return cache.prompt_bytes(share) + load.slots * slot_bytes
