"""Predicts the memory that a rank needs to generate: the model, the caches, and a forward pass over the prompts."""

from bisect import bisect_right
from dataclasses import dataclass

from mmsp.planning.cache_sizes import CacheSizes, PromptShare
from mmsp.planning.memory import USABLE, Memory
from mmsp.planning.types import Workload


@dataclass(frozen=True)
class GenerationMemory:
    """Holds a rank's bytes. The prefill's working set is freed before the slots are made, but both are counted."""

    prefill: Memory  # The model and the pass over the prompts, without any cache.
    cache: CacheSizes
    sp_size: int  # The size of the largest group.
    slot_bytes: int
    sampling_bytes: int  # The temporary bytes of choosing one slot's token.
    slots_per_prompt: int

    def parts(self, share: PromptShare, slots: int) -> dict[str, float]:
        """Returns the bytes of each part on the device, under the names that the user sees."""
        return self.prefill.parts(share.tokens) | {
            "prompts' cache": self.cache.prompt_bytes(share),
            "answers' cache": slots * self.slot_bytes,
            "sampling": slots * self.sampling_bytes,
        }

    def of_one_prompt(self, tokens: int) -> float:
        """Returns the bytes of the rank that owns a group's only prompt, and holds `tokens` of it."""
        prompt = Workload(tokens=tokens * self.sp_size, pairs=0, scored=1)
        share = self.cache.fullest_share([prompt], self.sp_size)
        return sum(self.parts(share, self.slots_per_prompt).values())

    def most_tokens(self, device_bytes: float) -> int:
        """Returns the most tokens of one prompt that fit in the usable share of a device."""
        return bisect_right(range(1, 2**40), USABLE * device_bytes, key=self.of_one_prompt)

    def token_bytes(self, tokens: int) -> float:
        """Returns what the last of a rank's `tokens` adds, apart from windows. No earlier token adds less."""
        cache = self.cache
        block_keys = self.sp_size * cache.block_key / cache.block
        return self.prefill.total(tokens) - self.prefill.total(tokens - 1) + cache.token + block_keys

    def further_bytes(self, sample: Workload) -> int:
        """Returns the bytes of a sample's states, slots and windows, summed over the ranks of its group.

        Every prompt counts with all its slots, since the answers of a micro-batch may be few enough to get one each.
        """
        cache = self.cache
        prompt_bytes = cache.states + self.slots_per_prompt * (self.slot_bytes + self.sampling_bytes)
        # One rank may hold all the windows, so each counts as if every rank had it.
        windowed_tokens = min(sample.tokens, sample.scored * cache.window * self.sp_size)
        return sample.scored * prompt_bytes + windowed_tokens * cache.windowed_token
