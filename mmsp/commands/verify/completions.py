"""Makes a trial write its completions down, reads them again, and computes GRPO's loss of them."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmsp.checkpoints.output_dir import COMPLETIONS_FILE
from mmsp.commands.train.rollout_keys import rollout_settings
from mmsp.config import Config
from mmsp.config.keys import GrpoKeys
from mmsp.methods.groups import Group, advantages
from mmsp.methods.grpo_losses import completion_losses, completion_weights, token_terms
from mmsp_processors.samples.stream import Record

_MOST_COMPLETIONS = 4
_MOST_TOKENS = 16


def checksum(completion_ids: Sequence[Sequence[int]]) -> list[float]:
    """Returns a reward that differs between any two completions, as the user's would not on a random model."""
    return [zlib.crc32(str(list(tokens)).encode()) / 2**32 for tokens in completion_ids]


def trial_keys(config: Config) -> dict[str, Any]:
    """Returns the keys with which each completion of a trial has a gradient, and is written down."""
    keys = {
        "num_generations": min(config.num_generations, _MOST_COMPLETIONS),
        "max_completion_length": min(config.max_completion_length, _MOST_TOKENS),
        "temperature": rollout_settings(config).temperature,
        "top_k": 0,
        "top_p": 1.0,
        "log_completions": True,
    }
    if config.distils:
        return keys | {"lmbda": 1}
    return keys | {
        "reward_funcs": f"{__name__}:{checksum.__name__}",
        "reward_weights": (),
        "reward_model": None,
        "num_iterations": 1,
        "dynamic_sample": False,
        "mask_truncated_completions": False,
    }


class Sampled(NamedTuple):
    records: list[Record]  # Each has a stream for each of its row's completions.
    advantages: Tensor  # [rows, completions]


def read_sampled(config: Config, questions: Sequence[Record]) -> Sampled:
    """Reads the completions of the trial in `output_dir`, whose step had these rows in this order."""
    text = (Path(config.output_dir) / COMPLETIONS_FILE).read_text()
    lines = [json.loads(line) for line in text.splitlines()]
    starts = range(0, len(lines), config.num_generations)
    records = []
    groups = []
    for question, start in zip(questions, starts, strict=True):
        tokens = [line["completion_ids"] for line in lines[start : start + config.num_generations]]
        records.append(question.with_answers(tokens))
        groups.append(Group(question.dataset, question.row, tokens, [], [], {}, totals=checksum(tokens)))
    return Sampled(records, torch.from_numpy(advantages(groups, config.scale_rewards)).float())


def weighted_losses(
    config: Config,
    sampled: Sampled,
    scores: Sequence[Tensor],
    reference: Sequence[Tensor] | None,
    teacher: Sequence[Tensor] | None,
) -> Tensor:
    """Returns each completion's part of the loss. The scores are its tokens' log-probabilities, row after row."""
    keys = config.part(GrpoKeys)
    shape = sampled.advantages.shape
    terms = []
    for place, (of_tokens, advantage) in enumerate(zip(scores, sampled.advantages.flatten(), strict=True)):
        of_reference = reference[place] if reference else None
        of_teacher = teacher[place] if teacher else None
        advantages_of_tokens = advantage.expand_as(of_tokens)
        terms.append(
            token_terms(keys, of_tokens, advantages_of_tokens, None, of_reference, of_teacher, config.teacher_weight)
        )
    sums = {name: torch.stack([each[name].sum() for each in terms]).view(shape) for name in terms[0]}
    tokens = torch.tensor([len(of_tokens) for of_tokens in scores]).view(shape)
    losses, _ = completion_losses(keys, sums, tokens, sampled.advantages)
    return losses * completion_weights(keys, tokens, is_counted=torch.ones(shape, dtype=torch.bool))
