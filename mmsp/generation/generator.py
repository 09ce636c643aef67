"""Generates answers a token at a time. All ranks run every pass, until the last answer of any has ended."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from mmsp.attention.cached.cache import Continuation, PromptCache
from mmsp.distributed.world import World
from mmsp.engines.base import Engine
from mmsp.errors import UserError
from mmsp.generation.prompts import Prompt
from mmsp.generation.sampling import NOT_FINITE, Sampling
from mmsp.sharded_model.feed import Work
from mmsp.sharded_model.inputs import NextTokens, Prefill

_MOST_AT_ONCE = 256  # The most tokens after a cached prompt that one pass reads.


@dataclass(frozen=True)
class Generator:
    engine: Engine
    world: World
    sampling: Sampling
    stops: frozenset[int]
    max_new_tokens: int

    @torch.no_grad()
    def read(self, work: Work) -> tuple[PromptCache, list[int]]:
        """Prefills the prompts. Returns the cache of this rank's group, and the batch row of each of its prompts."""
        shard = work.shard
        cache = PromptCache(shard.segments, shard.layout, shard.ranks, self.world)
        self.engine.forward(Prefill(shard, work.recomputation, cache))
        return cache, [shard.segments[leaf].answer or 0 for leaf in cache.leaves]

    @torch.no_grad()
    def tokens(
        self, cache: PromptCache, rows: Sequence[int], prompts: Mapping[int, Prompt]
    ) -> Iterator[dict[int, int]]:
        """Yields the next token of each answer that goes on, by row. All ranks get the same tokens.

        `rows` are the batch rows of the cache's prompts. `prompts` are those of all groups, and their `rest` is
        equally long.
        """
        continuation = Continuation(cache)
        # For each row that goes on, these are the tokens after the cache: the prompt's rest, and the answer so far.
        texts = {row: list(prompt.rest) for row, prompt in prompts.items()}
        length = len(next(iter(texts.values())))
        longest = length + self.max_new_tokens
        while texts:
            continuation.keep([number for number, row in enumerate(rows) if row in texts])
            local_rows = [rows[number] for number in continuation.local_prompts]
            local_prompts = [prompts[row] for row in local_rows]
            local_texts = [texts[row] for row in local_rows]
            logits = self._read_new_tokens(continuation, local_prompts, local_texts, length)
            tokens = self.sampling.choose(logits, local_prompts, local_texts)
            chosen = self._gather(dict(zip(local_rows, tokens, strict=True)))
            yield chosen
            length += 1
            if length >= longest:
                return
            texts = {row: [*texts[row], token] for row, token in chosen.items() if token not in self.stops}

    def _read_new_tokens(
        self, continuation: Continuation, prompts: Sequence[Prompt], texts: Sequence[list[int]], length: int
    ) -> torch.Tensor:
        """Runs the model on the unread tokens of this rank's texts, which all have this `length`.

        Returns the logits after the last token, with the shape (texts, vocabulary).
        """
        first_positions = np.array([prompt.position for prompt in prompts], dtype=np.int64)
        for start in range(continuation.tokens, length, _MOST_AT_ONCE):
            stop = min(length, start + _MOST_AT_ONCE)
            ids = np.array([text[start:stop] for text in texts], dtype=np.int64).reshape(-1, stop - start)
            positions = first_positions[:, None] + np.arange(start, stop)
            logits = self.engine.forward(NextTokens(continuation, ids, positions))
            continuation.tokens = stop
        return logits

    def _gather(self, local_tokens: dict[int, int]) -> dict[int, int]:
        """Returns the tokens that all ranks have chosen, by row."""
        chosen = {}
        for tokens in self.world.all_gather(local_tokens):
            chosen.update(tokens)
        if NOT_FINITE in chosen.values():
            raise UserError("The model's logits are not finite. If it computes in fp16, use bf16.")
        return chosen
