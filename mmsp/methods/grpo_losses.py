"""The losses of GRPO, as terms of single tokens and as what becomes of a completion's sums of those."""

from typing import NamedTuple

import torch
from torch import Tensor

from mmsp.config.keys import GrpoKeys

TERMS = ("score", "log_ratio", "surrogate", "clipped", "kl_loss", "kl", "teacher_kl")


class _Surrogate(NamedTuple):
    loss: Tensor
    clipped: Tensor  # 1 where the ratio is beyond the limit that applies, and else 0.


def _surrogate(keys: GrpoKeys, log_ratio: Tensor, advantage: Tensor, score: Tensor) -> _Surrogate:
    """Returns a token's loss. `score` is its log-probability, and `log_ratio` that less the sampling policy's."""
    ratio = log_ratio.exp()
    is_high = (ratio > keys.highest_ratio) & (advantage > 0)
    if keys.loss_type == "cispo":
        return _Surrogate(-ratio.detach().clamp(max=keys.highest_ratio) * advantage * score, is_high.float())
    if keys.loss_type == "sapo":
        tau = torch.where(advantage > 0, keys.sapo_temperature_pos, keys.sapo_temperature_neg)
        gate = 4 / tau * torch.sigmoid(tau * (ratio - 1))
        return _Surrogate(-gate * advantage, torch.zeros_like(gate))
    lowest_ratio = 1 - keys.epsilon
    is_low = (ratio < lowest_ratio) & (advantage < 0)
    clipped_ratio = ratio.clamp(lowest_ratio, keys.highest_ratio)
    return _Surrogate(-torch.minimum(ratio * advantage, clipped_ratio * advantage), (is_low | is_high).float())


def token_terms(
    keys: GrpoKeys,
    score: Tensor,
    advantage: Tensor,
    sampled: Tensor | None,
    reference: Tensor | None,
    teacher: Tensor | None = None,
    teacher_weight: float = 0,
) -> dict[str, Tensor]:
    """All tensors are [tokens]. Without `sampled` log-probabilities, the policy is still the one that sampled."""
    if sampled is None:
        sampled = score.detach()
    log_ratio = score - sampled
    terms = {"score": score, "log_ratio": log_ratio}
    if teacher is not None:
        terms["teacher_kl"] = sampled - teacher
        advantage = advantage - teacher_weight * terms["teacher_kl"]
    if keys.importance_sampling_level == "token":
        terms["surrogate"], terms["clipped"] = _surrogate(keys, log_ratio, advantage, score)
    if reference is not None:
        difference = reference - score
        kl = difference.expm1() - difference
        terms["kl_loss"] = kl * log_ratio.exp()  # With the ratio, its gradient is that of the true divergence.
        terms["kl"] = kl.detach()
    return terms


def completion_losses(
    keys: GrpoKeys, sums: dict[str, Tensor], tokens: Tensor, advantage: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the sum of each completion's losses, and the number of its clipped tokens."""
    if keys.importance_sampling_level == "token":
        losses = sums["surrogate"]
        clipped = sums["clipped"]
    else:  # All tokens of a completion share the ratio of its mean.
        of_mean = _surrogate(keys, sums["log_ratio"] / tokens, advantage, sums["score"] / tokens)
        losses = of_mean.loss * tokens
        clipped = of_mean.clipped * tokens
    if keys.beta:
        losses = losses + keys.beta * sums["kl_loss"]
    return losses, clipped


def completion_weights(keys: GrpoKeys, tokens: Tensor, is_counted: Tensor) -> Tensor:
    """Returns what each completion's sum is multiplied by in the step's loss. All are [rows, completions]."""
    completions = tokens.numel()
    if keys.loss_type in ("grpo", "sapo"):
        return is_counted / (tokens * completions)
    if keys.loss_type == "dr_grpo":
        return is_counted / (keys.max_completion_length * completions)
    return token_mean_weights(tokens, is_counted)


def token_mean_weights(tokens: Tensor, is_counted: Tensor) -> Tensor:
    """Returns the weights that turn the completions' sums into a mean over all counted tokens."""
    counted_tokens = tokens[is_counted].sum()
    return is_counted / counted_tokens.clamp(min=1)
