"""Log-probabilities of targets, without ever holding all the logits."""

from typing import Any

import torch
from torch import Tensor

_LOGITS_PER_CHUNK = 2**27  # 512 MiB in fp32.


def chunk_rows(vocabulary: int) -> int:
    return max(1, min(1024, _LOGITS_PER_CHUNK // vocabulary))


def _chunks(tokens: int, vocabulary: int) -> list[slice]:
    size = chunk_rows(vocabulary)
    return [slice(start, start + size) for start in range(0, tokens, size)]


class _LogProbabilities(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        result = hidden.new_empty(len(hidden), dtype=torch.float32)
        for rows in _chunks(len(hidden), len(weight)):
            logits = (hidden[rows] @ weight.T).log_softmax(-1, dtype=torch.float32)
            result[rows] = logits.gather(1, targets[rows, None]).squeeze(1)
        ctx.save_for_backward(hidden, weight, targets)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        hidden, weight, targets = ctx.saved_tensors
        hidden_grad = torch.empty_like(hidden)
        # Zero, not None, with no tokens: every rank must give the engine a gradient for the head.
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows in _chunks(len(hidden), len(weight)):
            logits_grad = (hidden[rows] @ weight.T).softmax(-1, dtype=torch.float32).mul_(-grad[rows, None])
            logits_grad = logits_grad.scatter_add_(1, targets[rows, None], grad[rows, None]).to(hidden.dtype)
            hidden_grad[rows] = logits_grad @ weight
            if weight_grad is not None:
                weight_grad += logits_grad.T @ hidden[rows]
        return hidden_grad, weight_grad if weight_grad is None else weight_grad.to(weight.dtype), None


def log_probabilities(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """fp32 [tokens] from [tokens, hidden] and the head's [vocabulary, hidden]. There may be no tokens."""
    return _LogProbabilities.apply(hidden, weight, targets)
