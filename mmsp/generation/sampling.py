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

NOT_FINITE = -1  # It stands in place of a token whose logits hold an infinity or a NaN.


class Sampling:
    def __init__(self, keys: GenerationKeys) -> None:
        self._samples = keys.samples
        self._penalises = keys.repetition_penalty != 1
        self._processors = LogitsProcessorList()
        if self._penalises:
            self._processors.append(RepetitionPenaltyLogitsProcessor(keys.repetition_penalty))
        if keys.samples:
            self._processors.append(TemperatureLogitsWarper(keys.temperature))
            if keys.top_k:
                self._processors.append(TopKLogitsWarper(keys.top_k))
            if keys.top_p < 1:
                self._processors.append(TopPLogitsWarper(keys.top_p))

    def choose(self, logits: Tensor, prompts: Sequence[Prompt], answers: Sequence[list[int]]) -> list[int]:
        """Returns a token, or `NOT_FINITE`, for each row of the logits, which have the shape (prompts, vocabulary)."""
        if not prompts:
            return []
        seen = _seen_tokens(prompts, answers, logits.device) if self._penalises else None
        scores = self._processors(seen, logits)
        tokens = _draw(scores, prompts) if self._samples else scores.argmax(1)
        return torch.where(logits.isfinite().all(1), tokens, NOT_FINITE).tolist()


def _seen_tokens(prompts: Sequence[Prompt], answers: Sequence[list[int]], device: torch.device) -> Tensor:
    """Returns a row with the tokens of each prompt and its answer. A short row is padded with repeats of its own."""
    rows = [np.append(prompt.seen, answer).astype(np.int64) for prompt, answer in zip(prompts, answers, strict=True)]
    width = max(map(len, rows))
    padded = np.stack([np.resize(row, width) for row in rows])
    return to_device(torch.from_numpy(padded), device)


def _draw(scores: Tensor, prompts: Sequence[Prompt]) -> Tensor:
    """Draws a token from each row's softmax, with a random number of that row's own prompt."""
    uniform = torch.tensor([[prompt.random.random_sample()] for prompt in prompts], dtype=torch.float64)
    cumulative = scores.double().softmax(1).cumsum(1)
    thresholds = to_device(uniform, scores.device) * cumulative[:, -1:]
    return (cumulative <= thresholds).sum(1)
