"""Chooses the next token of each answer, with the logits processors of `transformers`."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from mmsp.config.keys import GenerationKeys
from mmsp.distributed.device import to_device
from mmsp.generation.prompts import Prompt

NOT_FINITE = -1


class Sampling:
    def __init__(self, keys: GenerationKeys) -> None:
        self._samples, self._penalises = keys.samples, keys.repetition_penalty != 1
        self._processors = LogitsProcessorList()
        if self._penalises:
            self._processors.append(RepetitionPenaltyLogitsProcessor(keys.repetition_penalty))
        if keys.samples:
            self._processors.append(TemperatureLogitsWarper(keys.temperature))
            self._processors += [TopKLogitsWarper(keys.top_k)] if keys.top_k else []
            self._processors += [TopPLogitsWarper(keys.top_p)] if keys.top_p < 1 else []

    def choose(self, logits: Tensor, prompts: Sequence[Prompt], answers: Sequence[list[int]]) -> list[int]:
        """A token for each row of the logits, or `NOT_FINITE`. Each draw comes from its own prompt's random numbers."""
        if not prompts:
            return []
        seen = None
        if self._penalises:
            listed = [
                np.append(prompt.seen, answer).astype(np.int64) for prompt, answer in zip(prompts, answers, strict=True)
            ]
            width = max(map(len, listed))
            seen = to_device(torch.from_numpy(np.stack([np.resize(ids, width) for ids in listed])), logits.device)
        scores = self._processors(seen, logits)
        if self._samples:
            draws = torch.tensor([[prompt.random.random_sample()] for prompt in prompts], dtype=torch.float64)
            totals = scores.double().softmax(1).cumsum(1)
            tokens = (totals <= to_device(draws, logits.device) * totals[:, -1:]).sum(1)
        else:
            tokens = scores.argmax(1)
        return torch.where(logits.isfinite().all(1), tokens, NOT_FINITE).tolist()
