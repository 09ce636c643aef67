"""Counts the bytes that generation keeps on a rank: the cache of the prompts, and the slots of the answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mmsp.planning.inputs import FP32_BYTES, Sizes
from mmsp.planning.types import Workload

_INDEX_BYTES = 8  # A prompt's table lists the rows of its blocks' keys in int64.


class PromptShare(NamedTuple):
    """Describes a rank's part of its group's prompts."""

    tokens: int
    windowed_tokens: int  # Those of its tokens that lie in the last window of a prompt.
    owned_prompts: int  # The prompts whose answers this rank generates.
    owned_tokens: int  # All tokens of those prompts, wherever they lie.


@dataclass(frozen=True)
class CacheSizes:
    """Holds bytes that are summed over all layers of their kind."""

    token: int = 0  # A token's keys and values in the layers that keep every token.
    windowed_token: int = 0  # A token's keys and values in the layers that keep only the last `window` tokens.
    window: int = 0
    block_key: int = 0  # The indexers' keys of one block of `block` tokens.
    block: int = 1
    states: int = 0  # What each prompt and each slot has once, such as recurrent states and convolutions' tails.

    @classmethod
    def of(cls, sizes: Sizes, longest: int) -> "CacheSizes":
        """`sizes` are a rank's share in its tensor group, and `longest` are the tokens of the longest prompt."""
        value_bytes = sizes.value_bytes
        key_and_value = 2 * sizes.kv_width * value_bytes
        # An indexer may select any earlier token, so its layer keeps them all.
        indexed_layers = sizes.sparse_layers if sizes.index.heads else 0
        windowed_layers = sizes.sparse_layers - indexed_layers
        index_key = indexed_layers * sizes.index.head_size * value_bytes

        heads = sizes.delta_heads
        convolution_tail = (heads.convolution_width - 1) * heads.qkv_width * value_bytes
        linear_states = sizes.delta_layers * (heads.state_values * FP32_BYTES + convolution_tail)
        unfinished_block = (sizes.index.block - 1) * index_key
        block_table = _INDEX_BYTES * (longest // sizes.index.block) if indexed_layers else 0
        ngram_tails = sizes.ngram_tail_tokens * sizes.streams * sizes.hidden * value_bytes
        return cls(
            token=(sizes.attention_layers - windowed_layers) * key_and_value,
            windowed_token=windowed_layers * key_and_value,
            window=sizes.window if windowed_layers else 0,
            block_key=index_key,
            block=sizes.index.block,
            states=linear_states + unfinished_block + block_table + ngram_tails,
        )

    def fullest_share(self, samples: Sequence[Workload], ranks: int) -> PromptShare:
        """Returns the most that one of a group's `ranks` holds of these samples. Each prompt has one scored token."""
        group_tokens = sum(sample.tokens for sample in samples)
        prompts = sum(sample.scored for sample in samples)
        tokens = math.ceil(group_tokens / ranks)
        return PromptShare(
            tokens=tokens,
            windowed_tokens=min(tokens, prompts * self.window),  # The zigzag gives every prompt's end to one rank.
            owned_prompts=math.ceil(prompts / ranks),
            owned_tokens=group_tokens,
        )

    def prompt_bytes(self, share: PromptShare) -> int:
        keys = share.tokens * self.token + share.windowed_tokens * self.windowed_token
        block_keys = share.owned_tokens // self.block * self.block_key
        return keys + block_keys + share.owned_prompts * self.states

    def slot_bytes(self, new_tokens: int) -> int:
        """Returns the bytes of a slot, which has room for one answer of `new_tokens`."""
        keys = new_tokens * self.token + min(new_tokens, self.window) * self.windowed_token
        block_keys = (new_tokens // self.block + 2) * self.block_key  # One block began in the prompt, and one is spare.
        return keys + block_keys + self.states
