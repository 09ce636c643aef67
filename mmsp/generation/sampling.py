"""Chooses the next token in each of a rank's slots, on the device, with the logits processors of `transformers`."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from mmsp.distributed.device import to_device
from mmsp.generation.prompts import Prompt
from mmsp.generation.settings import AnswerSettings

CHOICE_VALUES = 3
NOT_FINITE = -1  # It stands in place of a token whose logits hold an infinity or a NaN.


class _Way(NamedTuple):
    """The settings by which a token is chosen from its logits."""

    temperature: float
    top_k: int
    top_p: float

    @classmethod
    def of(cls, settings: AnswerSettings) -> "_Way":
        return cls(settings.temperature, settings.top_k, settings.top_p)

    def choose(self, scores: Tensor, uniform: Tensor) -> Tensor:
        """Returns a token for each row of the scores. `uniform` has a random number below 1 for each."""
        if not self.temperature:
            return scores.argmax(1)
        processors = LogitsProcessorList([TemperatureLogitsWarper(self.temperature)])
        if self.top_k:
            processors.append(TopKLogitsWarper(self.top_k))
        if self.top_p < 1:
            processors.append(TopPLogitsWarper(self.top_p))
        below_best = scores - scores.amax(1, keepdim=True)  # These cannot overflow at a tiny temperature.
        cumulative = processors(None, below_best).double().softmax(1).cumsum(1)
        thresholds = uniform[:, None] * cumulative[:, -1:]
        return torch.searchsorted(cumulative, thresholds, right=True).squeeze(1).clamp(max=scores.size(1) - 1)


class Sampling:
    """Serves the same slots in every pass, and does the same work whichever answers are in them."""

    def __init__(self, settings: Iterable[AnswerSettings]) -> None:
        """`settings` are those of all answers that will come into the slots."""
        distinct = set(settings)
        self._ways = sorted({_Way.of(each) for each in distinct})
        self._penalises = any(each.repetition_penalty != 1 for each in distinct)
        self._seen: Tensor | None = None  # [slots, vocabulary]: the tokens of each slot's prompt and answer.
        self._seen_by: dict[int, Prompt] = {}  # The prompt that each row of that belongs to.

    def choose(self, logits: Tensor, prompts: Sequence[Prompt | None], last_tokens: Sequence[int]) -> Tensor:
        """Returns float64 [slots, 3]: each slot's token or `NOT_FINITE`, its log-probability, and the entropy.

        The logits follow `last_tokens`. A slot whose prompt is None needs no token, and gets any.
        """
        table = torch.zeros(len(prompts), 5, dtype=torch.float64)
        for slot, (prompt, last_token) in enumerate(zip(prompts, last_tokens, strict=True)):
            table[slot] = torch.tensor((*self._describe(prompt), last_token), dtype=torch.float64)
        ways, uniform, penalties, temperatures, last = to_device(table, logits.device).unbind(1)

        scores = logits
        if self._penalises:
            seen = self._seen_tokens(logits, prompts, last.long())
            factors = torch.where(seen, penalties.float()[:, None], 1.0)
            scores = torch.where(logits < 0, logits * factors, logits / factors)
        tokens = self._ways[0].choose(scores, uniform)
        for number, way in enumerate(self._ways[1:], start=1):
            tokens = torch.where(ways == number, way.choose(scores, uniform), tokens)

        log_softmax = logits.log_softmax(1)
        log_probabilities = log_softmax.gather(1, tokens[:, None]).squeeze(1)
        entropies = torch.special.entr((log_softmax / temperatures.float()[:, None]).softmax(1)).sum(1)
        tokens = torch.where(logits.isfinite().all(1), tokens, NOT_FINITE)
        return torch.stack([tokens.double(), log_probabilities.double(), entropies.double()], dim=1)

    def _describe(self, prompt: Prompt | None) -> tuple[int, float, float, float]:
        """Returns the number of a slot's way, its next random number, its repetition penalty and its temperature."""
        if prompt is None:
            return 0, 0.0, 1.0, 1.0
        settings = prompt.settings
        way = self._ways.index(_Way.of(settings))
        return way, prompt.random.random_sample(), settings.repetition_penalty, settings.temperature or 1.0

    def _seen_tokens(self, logits: Tensor, prompts: Sequence[Prompt | None], last_tokens: Tensor) -> Tensor:
        if self._seen is None:
            self._seen = torch.zeros_like(logits, dtype=torch.bool)
        for slot, prompt in enumerate(prompts):
            if prompt and prompt is not self._seen_by.get(slot):
                self._seen_by[slot] = prompt
                of_prompt = to_device(torch.from_numpy(prompt.seen).long(), logits.device)
                self._seen[slot].zero_().index_fill_(0, of_prompt, True)
        return self._seen.scatter_(1, last_tokens[:, None], True)
