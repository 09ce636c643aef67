"""Samples several completions for each row of a step, and keeps the rows' frames for the passes that follow."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmsp.attention.cached.cache import PromptCache
from mmsp.data.batch import Batch
from mmsp.data.kept_frames import KeptFrames
from mmsp.generation.answering import Answerer
from mmsp.generation.answers import Answer
from mmsp.generation.prompts import cached_part, make_prompts
from mmsp.generation.settings import AnswerSettings, ends_at_stop_string
from mmsp.sharded_model.feed import Feed, Work
from mmsp_processors.samples.stream import Record


class Rollouts(NamedTuple):
    completions: list[list[Answer]]  # By row.
    entropies: np.ndarray  # [rows, completions]: the sum over a completion's tokens, after the temperature.
    prefill_seconds: float
    decoding_seconds: float


@dataclass(frozen=True)
class RolloutSampler:
    answerer: Answerer
    settings: AnswerSettings
    count: int  # The completions of a row.
    kept: Sequence[KeptFrames]

    def batch(self, questions: Sequence[Record]) -> Batch:
        """Returns the batch of the prompts, whose `records` are the whole questions."""
        prompts = self.answerer.batcher.batch([cached_part(question) for question in questions])
        return replace(prompts, records=questions)

    def is_truncated(self, tokens: Sequence[int]) -> bool:
        generator = self.answerer.generator
        if tokens[-1] in generator.stops:
            return False
        return not ends_at_stop_string(tokens, self.settings.stop_strings, generator.tokenizer)

    def text_of(self, tokens: Sequence[int]) -> str:
        return self.answerer.generator.tokenizer.decode(tokens, skip_special_tokens=True)

    def sample_rows(self, questions: Sequence[Record], seed: int) -> Rollouts:
        """Samples for rows whose frames nobody has decoded ahead."""
        with self.answerer.feeder.feeding([self.batch(questions)]) as feed:
            return self.sample(next(iter(feed)), feed, seed)

    @torch.no_grad()
    def sample(self, batch: Batch, feed: Feed, seed: int) -> Rollouts:
        """All ranks call it and get the same, which depends on the weights, the rows and the seed alone."""
        answerer = self.answerer
        samples = range(self.count)
        completions = [[Answer() for _ in samples] for _ in batch.records]
        entropies = np.zeros((len(batch.records), self.count))
        started = time.perf_counter()
        decoding_seconds = 0.0
        with answerer.holding_weights():
            for work in feed.micro_batches(batch):
                prompts = []
                for row in work.rows:
                    question = batch.records[row]
                    (cached,) = cached_part(question).streams
                    prompts += make_prompts(question, row, cached, answerer.batcher.rules, seed, self.settings, samples)
                cache = self._read(work)
                decoding_started = time.perf_counter()
                for new_tokens in answerer.generator.tokens(cache, prompts, answerer.at_once):
                    for new in new_tokens:
                        row = prompts[new.answer].row
                        sample = new.answer % self.count
                        completions[row][sample].tokens.append(new.token)
                        completions[row][sample].log_probabilities.append(new.log_probability)
                        entropies[row, sample] += new.entropy
                decoding_seconds += time.perf_counter() - decoding_started
                del cache  # It would hold memory through the next prefill.
        prefill_seconds = time.perf_counter() - started - decoding_seconds
        return Rollouts(completions, entropies, prefill_seconds, decoding_seconds)

    def _read(self, work: Work) -> PromptCache:
        """Prefills the prompts, and keeps their frames."""
        frames = work.host.frames
        features: list[Tensor] = []
        wants_features = any(kept.are_features for kept in self.kept)
        cache = self.answerer.generator.read(work, features.append if wants_features else None)
        for kept in self.kept:
            if not kept.are_features:
                kept.keep(frames.fresh, frames.patches)
            elif features:
                kept.keep(work.host.selection.frame_pairs, features[0].cpu()[frames.rows])
        device = cache.world.device
        torch.get_device_module(device).synchronize(device)  # So that the prefill's time is its own.
        return cache
