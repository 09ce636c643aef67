"""The loop that makes answers, a token at a time. All ranks run every pass, until the last answer of any has ended."""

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

_MOST_AT_ONCE = 256  # Of the tokens that follow a cached prompt.


@dataclass(frozen=True)
class Generator:
    engine: Engine
    world: World
    sampling: Sampling
    stops: frozenset[int]
    max_new_tokens: int

    @torch.no_grad()
    def read(self, work: Work) -> tuple[PromptCache, list[int]]:
        """Returns the cache of this rank's group, and the row of the batch that each of its prompts is."""
        shard = work.shard
        cache = PromptCache(shard.segments, shard.layout, shard.ranks, self.world)
        self.engine.forward(Prefill(shard, work.recomputation, cache))
        return cache, [shard.segments[leaf].answer or 0 for leaf in cache.leaves]

    @torch.no_grad()
    def tokens(
        self, cache: PromptCache, rows: Sequence[int], prompts: Mapping[int, Prompt]
    ) -> Iterator[dict[int, int]]:
        """Yields the next token of each answer that goes on, by row, and the same on all ranks.

        `prompts` are those of all groups, and their `rest` is equally long.
        """
        texts, answers = {row: list(prompt.rest) for row, prompt in prompts.items()}, Continuation(cache)
        known = first = len(next(iter(texts.values())))
        while texts:
            answers.keep([number for number, row in enumerate(rows) if row in texts])
            own, fed = (
                [rows[n] for n in answers.local_prompts],
                range(answers.tokens, min(known, answers.tokens + _MOST_AT_ONCE)),
            )
            ids = np.array([texts[row][fed.start : fed.stop] for row in own], dtype=np.int64).reshape(-1, len(fed))
            positions = np.array([prompts[row].position for row in own], dtype=np.int64)[:, None] + np.array(fed)
            logits = self.engine.forward(NextTokens(answers, ids, positions))
            answers.tokens = fed.stop
            if fed.stop < known:
                continue
            tokens = self.sampling.choose(logits, [prompts[row] for row in own], [texts[row] for row in own])
            chosen = dict(pair for part in self.world.all_gather(list(zip(own, tokens, strict=True))) for pair in part)
            if NOT_FINITE in chosen.values():
                raise UserError("The model's logits are not finite. If it computes in fp16, use bf16.")
            yield chosen
            known += 1
            goes_on = known - first < self.max_new_tokens
            texts = {row: [*texts[row], token] for row, token in chosen.items() if goes_on and token not in self.stops}
