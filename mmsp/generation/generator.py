"""Generates answers a token at a time. All ranks run every pass, until the last answer of any has ended."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from mmsp.attention.cached.cache import PromptCache
from mmsp.attention.cached.slots import Slots
from mmsp.distributed.world import World
from mmsp.engines.base import Engine
from mmsp.errors import UserError
from mmsp.generation.prompts import Prompt
from mmsp.generation.sampling import CHOICE_VALUES, NOT_FINITE, Sampling
from mmsp.generation.schedule import Running, Schedule
from mmsp.generation.settings import ends_at_stop_string
from mmsp.sharded_model.feed import Work
from mmsp.sharded_model.inputs import NextTokens, Prefill
from mmsp.sharded_model.vision import KeepFeatures

_MOST_AT_ONCE = 64  # The most tokens after a cached prompt that one pass reads.


class NewToken(NamedTuple):
    answer: int  # The answer's place in the list of prompts.
    token: int
    log_probability: float
    entropy: float  # That of the distribution after the temperature, without any penalty or truncation.
    is_last: bool


@dataclass(frozen=True)
class Generator:
    engine: Engine
    world: World
    tokenizer: Any
    stops: frozenset[int]

    @torch.no_grad()
    def read(self, work: Work, keep_features: KeepFeatures | None = None) -> PromptCache:
        """Prefills the prompts, and returns the cache of this rank's group."""
        shard = work.shard
        cache = PromptCache(shard.segments, shard.layout, shard.ranks, self.world)
        self.engine.forward(Prefill(shard, work.recomputation, cache, keep_features))
        return cache

    @torch.no_grad()
    def tokens(self, cache: PromptCache, prompts: Sequence[Prompt], at_once: int) -> Iterator[list[NewToken]]:
        """Generates one answer for each of the prompts, which are those of all groups, and `at_once` at a time.

        It yields the tokens that each pass has chosen. All ranks get the same.
        """
        round_ = _Round(self.engine, cache, prompts, at_once)
        while not round_.schedule.is_done:
            new_tokens = []
            for slot, answer, (token, log_probability, entropy) in round_.run_pass():
                answer.append(int(token))
                is_last = self._has_ended(answer)
                if is_last:
                    round_.end(slot)
                new_tokens.append(NewToken(answer.number, int(token), log_probability, entropy, is_last))
            yield new_tokens

    def _has_ended(self, answer: Running) -> bool:
        settings = answer.prompt.settings
        if answer.tokens[-1] in self.stops or len(answer.tokens) >= settings.max_new_tokens:
            return True
        return ends_at_stop_string(answer.tokens, settings.stop_strings, self.tokenizer)


class _Round:
    """Runs the passes over one cache, and keeps this group's slots in step with the schedule of all groups."""

    def __init__(self, engine: Engine, cache: PromptCache, prompts: Sequence[Prompt], at_once: int) -> None:
        world = cache.world
        self._engine = engine
        self._world = world
        members = [world.ranks.index(rank) for rank in cache.ranks]
        own_owners = {row: members[owner] for row, owner in zip(cache.rows, cache.owners, strict=True)}
        owners = {row: owner for of_group in world.all_gather(own_owners) for row, owner in of_group.items()}
        self.schedule = Schedule(prompts, owners, len(world.ranks), at_once)

        by_member = [self.schedule.slots[member] for member in members]
        self._local = by_member[cache.place]
        of_group_slots = [slot for slots in by_member for slot in slots]
        self._in_group = {slot: number for number, slot in enumerate(of_group_slots)}
        self._prompt_numbers = {row: number for number, row in enumerate(cache.rows)}

        # An answer's last token is never read.
        capacity = max(len(prompt.rest) + prompt.settings.max_new_tokens - 1 for prompt in prompts)
        self._most_at_once = min(_MOST_AT_ONCE, max(len(prompt.rest) for prompt in prompts))
        self._slots = Slots(cache, [len(slots) for slots in by_member], capacity, self._most_at_once)
        self._sampling = Sampling(prompt.settings for prompt in prompts)

    def end(self, slot: int) -> None:
        self.schedule.running[slot] = None
        if slot in self._in_group:
            self._slots.end(self._in_group[slot])

    def run_pass(self) -> list[tuple[int, Running, list[float]]]:
        """Returns the slot, the answer and what `Sampling.choose` says of its new token, for each that has got one."""
        schedule = self.schedule
        for slot, started in schedule.fill():
            if slot in self._in_group:
                self._slots.start(self._in_group[slot], self._prompt_numbers[started.prompt.row])

        count = min(self._most_at_once, schedule.fewest_unread)
        ids = np.zeros((len(schedule.running), count), dtype=np.int64)
        positions = np.zeros_like(ids)
        for slot, answer in enumerate(schedule.running):
            if answer:
                positions[slot] = answer.position + np.arange(count)
                ids[slot] = answer.read(count)
        local = slice(self._local.start, self._local.stop)
        most_slots = max(map(len, schedule.slots))
        logits = self._engine.forward(NextTokens(self._slots, ids[local], positions[local], most_slots))
        self._slots.advance(count)

        ready = {slot: answer for slot, answer in enumerate(schedule.running) if answer and not answer.unread}
        if not ready:
            return []
        # Each slot has one rank that chooses for it, so the sum over the ranks holds all choices.
        choices = torch.zeros(len(schedule.running), CHOICE_VALUES, dtype=torch.float64, device=logits.device)
        if self._local and self._world.tensor_group.place == 0:
            prompts = [ready[slot].prompt if slot in ready else None for slot in self._local]
            choices[local] = self._sampling.choose(logits, prompts, ids[local, -1].tolist())
        by_slot = self._world.sum_over_ranks(choices).tolist()  # Only here does the host wait.
        if any(by_slot[slot][0] == NOT_FINITE for slot in ready):
            raise UserError("The model's logits are not finite. If it computes in fp16, use bf16.")
        return [(slot, answer, by_slot[slot]) for slot, answer in ready.items()]
