"""Computes the log-probabilities of targets without ever holding all the logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mmsp_models.layers.compiling import Compiled
from mmsp_models.layers.tensor_group import TensorGroup
from mmsp_models.sizes import logit_rows

_BACKWARD_COLUMNS = 8192


def chunks(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


@Compiled
def _score(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the targets' log-probabilities and the log-sum-exp. Like the targets, both are [tokens, 1]."""
    scores = logits.log_softmax(1, dtype=torch.float32).gather(1, targets)
    return scores, logits.gather(1, targets) - scores


@Compiled
def _logits_backward(logits: Tensor, targets: Tensor, scores: Tensor, lse: Tensor, grad: Tensor) -> Tensor:
    """Returns the gradient of some columns of the logits. Targets count from the first of those columns."""
    is_target = targets == torch.arange(logits.size(1), device=logits.device)
    # The target's 1 - p comes from its log-probability, which stays exact where p is nearly 1.
    return torch.where(is_target, -grad * scores.expm1(), (logits - lse).exp_().mul_(-grad)).to(logits.dtype)


def head_gradients(
    hidden: Tensor, weight: Tensor, logits_grad: Callable[[slice, slice], Tensor], trains: bool, copies: int = 1
) -> tuple[Tensor, Tensor | None]:
    """Returns the gradients of `hidden` and, if the head `trains`, of its `weight`.

    `logits_grad` gives the gradient of some rows and columns of the logits, and needs `copies` times the memory of a
    log-softmax for that. A chunk has many tokens and few columns, so the head's large gradient is added to only rarely.
    """
    vocabulary = len(weight)
    chunk_columns = min(vocabulary, _BACKWARD_COLUMNS)
    chunk_rows = max(1, logit_rows(vocabulary) * vocabulary // chunk_columns // copies)
    row_chunks = chunks(len(hidden), chunk_rows)

    hidden_grad = torch.empty_like(hidden)
    weight_grad = None
    if trains:
        # Without tokens it is zero, and not None: every rank must give the engine a gradient for the head.
        sum_dtype = torch.float32 if len(row_chunks) > 1 else weight.dtype
        weight_grad = torch.zeros_like(weight, dtype=sum_dtype)

    for rows in row_chunks:
        rows_grad = torch.zeros_like(hidden[rows], dtype=torch.float32)
        for columns in chunks(vocabulary, chunk_columns):
            chunk_grad = logits_grad(rows, columns)
            rows_grad += chunk_grad @ weight[columns]
            if weight_grad is not None:
                weight_grad[columns].add_(chunk_grad.T @ hidden[rows])
        hidden_grad[rows] = rows_grad
    return hidden_grad, None if weight_grad is None else weight_grad.to(weight.dtype)


class _LogProbabilities(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, fused: bool, tensor_group: TensorGroup
    ) -> Tensor:
        score = _score if fused else _score.plain
        ctx.logits_backward = _logits_backward if fused else _logits_backward.plain
        scores = hidden.new_empty(len(hidden), 1, dtype=torch.float32)
        lse = hidden.new_empty(len(hidden), 1, dtype=torch.float32)
        local_targets = targets.clamp(0, len(weight) - 1)
        for rows in chunks(len(hidden), logit_rows(len(weight))):
            scores[rows], lse[rows] = score(hidden[rows] @ weight.T, local_targets[rows])
        if tensor_group.size > 1:
            # This is the log of the probability that falls on this rank's part of the vocabulary.
            log_share = tensor_group.gather(lse).log_softmax(0)[tensor_group.place]
            scores = torch.where(local_targets == targets, scores + log_share, 0)
            lse = lse - log_share
        ctx.save_for_backward(hidden, weight, targets, scores, lse)
        return scores

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        hidden, weight, targets, scores, lse = ctx.saved_tensors
        grad = grad.contiguous()

        def logits_grad(rows: slice, columns: slice) -> Tensor:
            logits = hidden[rows] @ weight[columns].T
            return ctx.logits_backward(logits, targets[rows] - columns.start, scores[rows], lse[rows], grad[rows])

        return *head_gradients(hidden, weight, logits_grad, ctx.needs_input_grad[1]), None, None, None


def is_likeliest(hidden: Tensor, weight: Tensor, targets: Tensor, tensor_group: TensorGroup) -> Tensor:
    """Returns [tokens]: whether each target has the highest logit. Only the rank that has a target can say yes.

    The arguments are those of `log_probabilities`.
    """
    maxima = [(chunk @ weight.T).max(1) for chunk in hidden.split(logit_rows(len(weight)))]
    is_local_best = torch.cat([maximum.indices for maximum in maxima]) == targets
    best_logits = torch.cat([maximum.values for maximum in maxima])
    best_rank = tensor_group.gather(best_logits).argmax(0)
    return is_local_best & (best_rank == tensor_group.place)


def log_probabilities(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    fused: bool = False,
    tensor_group: TensorGroup = TensorGroup(),  # noqa: B008
) -> Tensor:
    """Returns fp32 [tokens] from [tokens, hidden] and the head's [vocabulary, hidden]. There may be no tokens.

    With `tensor_group`, `weight` is this rank's part of the vocabulary, and targets count from its first word. Another
    rank's target gets 0, and must get the same gradient here as there.
    """
    return _LogProbabilities.apply(hidden, weight, targets[:, None], fused, tensor_group).squeeze(1)
