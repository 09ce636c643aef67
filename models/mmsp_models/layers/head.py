"""Log-probabilities of targets, without ever holding all the logits."""

from typing import Any

import torch
from torch import Tensor

from mmsp_models.layers.operators import Compiled
from mmsp_models.layers.tensor_group import TensorGroup
from mmsp_models.sizes import logit_rows

_BACKWARD_COLUMNS = 8192


def _chunks(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


@Compiled
def _score(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The targets' log-probabilities and the log-sum-exp. Like the targets, both are [tokens, 1]."""
    scores = logits.log_softmax(1, dtype=torch.float32).gather(1, targets)
    return scores, logits.gather(1, targets) - scores


@Compiled
def _logits_backward(logits: Tensor, targets: Tensor, scores: Tensor, lse: Tensor, grad: Tensor) -> Tensor:
    """For some columns of the logits. Targets count from the first of them."""
    is_target = targets == torch.arange(logits.size(1), device=logits.device)
    # The target's 1 - p comes from its log-probability, which stays exact where p is nearly 1.
    return torch.where(is_target, -grad * scores.expm1(), (logits - lse).exp_().mul_(-grad)).to(logits.dtype)


class _LogProbabilities(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, fused: bool, tensor_group: TensorGroup
    ) -> Tensor:
        score, ctx.logits_backward = (f if fused else f.plain for f in (_score, _logits_backward))
        scores, lse = (hidden.new_empty(len(hidden), 1, dtype=torch.float32) for _ in range(2))
        own = targets.clamp(0, len(weight) - 1)
        for rows in _chunks(len(hidden), logit_rows(len(weight))):
            scores[rows], lse[rows] = score(hidden[rows] @ weight.T, own[rows])
        if tensor_group.size > 1:
            share = tensor_group.gather(lse).log_softmax(0)[
                tensor_group.place
            ]  # The log of this rank's share of the probability.
            scores, lse = torch.where(own == targets, scores + share, 0), lse - share
        ctx.save_for_backward(hidden, weight, targets, scores, lse)
        return scores

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        """In chunks of many tokens and few columns, so that the head's large gradient is added to only rarely."""
        (hidden, weight, targets, scores, lse), grad = ctx.saved_tensors, grad.contiguous()
        width = min(len(weight), _BACKWARD_COLUMNS)
        chunks = _chunks(len(hidden), max(1, logit_rows(len(weight)) * len(weight) // width))
        hidden_grad, sum_dtype = torch.empty_like(hidden), torch.float32 if chunks[1:] else weight.dtype
        # Zero, not None, with no tokens: every rank must give the engine a gradient for the head.
        weight_grad = torch.zeros_like(weight, dtype=sum_dtype) if ctx.needs_input_grad[1] else None
        for rows in chunks:
            total = torch.zeros_like(hidden[rows], dtype=torch.float32)
            for columns in _chunks(len(weight), width):
                logits, own = hidden[rows] @ weight[columns].T, targets[rows] - columns.start
                logits_grad = ctx.logits_backward(logits, own, scores[rows], lse[rows], grad[rows])
                total += logits_grad @ weight[columns]
                if weight_grad is not None:
                    weight_grad[columns].add_(logits_grad.T @ hidden[rows])
            hidden_grad[rows] = total
        return hidden_grad, weight_grad if weight_grad is None else weight_grad.to(weight.dtype), None, None, None


def is_likeliest(hidden: Tensor, weight: Tensor, targets: Tensor, tensor_group: TensorGroup) -> Tensor:
    """The arguments are as below, and it can be true only on the rank that has the target."""
    best, words = zip(*((part @ weight.T).max(1) for part in hidden.split(logit_rows(len(weight)))), strict=True)
    return (torch.cat(words) == targets) & (tensor_group.gather(torch.cat(best)).argmax(0) == tensor_group.place)


def log_probabilities(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    fused: bool = False,
    tensor_group: TensorGroup = TensorGroup(),  # noqa: B008
) -> Tensor:
    """fp32 [tokens] from [tokens, hidden] and the head's [vocabulary, hidden]. There may be no tokens.

    With `tensor_group`, `weight` is this rank's part of the vocabulary, and targets count from its first word.
    Another rank's target gets 0, and must get the same gradient here as there.
    """
    return _LogProbabilities.apply(hidden, weight, targets[:, None], fused, tensor_group).squeeze(1)
