"""Computes how far a student's next tokens are from a teacher's, without ever holding all the logits of either.

With the student's distribution S, the teacher's T and M = beta T + (1 - beta) S, a token's divergence is
beta KL(T, M) + (1 - beta) KL(S, M). A beta of 0 stands for KL(T, S), and 1 for KL(S, T).
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmsp_models.layers.head import chunks, head_gradients
from mmsp_models.sizes import logit_rows

_COPIES = 3  # A chunk needs this many times the memory of a log-softmax, so it has that many times fewer rows.


class Logits(NamedTuple):
    """Stands for `hidden @ weight.T`, which is never computed whole."""

    hidden: Tensor  # [tokens, width]
    weight: Tensor  # [vocabulary, width]

    def part(self, rows: slice, columns: slice = slice(None)) -> Tensor:
        return self.hidden[rows] @ self.weight[columns].T

    @property
    def row_chunks(self) -> list[slice]:
        return chunks(len(self.hidden), max(1, logit_rows(len(self.weight)) // _COPIES))


def _log_target(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Returns the log of what the student is compared with, for a beta above 0. The arguments are logs too."""
    if beta == 1:
        return teacher
    return torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(1)


def _divergence(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Takes log-probabilities. It returns each token's divergence, and the student's KL term before its weight."""
    if beta == 0:
        of_teacher = _kl(teacher, student)
        return of_teacher, torch.zeros_like(of_teacher)
    target = _log_target(student, teacher, beta)
    of_student = _kl(student, target)
    if beta == 1:
        return of_student, of_student
    return beta * _kl(teacher, target) + (1 - beta) * of_student, of_student


def _logits_backward(student: Tensor, teacher: Tensor, of_student: Tensor, beta: float) -> Tensor:
    """Returns the divergence's derivative by some of the student's logits, from the log-probabilities of those."""
    if beta == 0:
        return student.exp() - teacher.exp()
    weight = 1 if beta == 1 else 1 - beta
    return weight * student.exp() * (student - _log_target(student, teacher, beta) - of_student)


class _OverVocabulary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, teacher: Logits, beta: float) -> Tensor:
        student = Logits(hidden, weight)
        values = hidden.new_empty(len(hidden), dtype=torch.float32)
        student_lse, teacher_lse, of_student = values.new_empty(3, len(hidden), 1)
        for rows in student.row_chunks:
            of_both = []
            for logits, lse in ((student, student_lse), (teacher, teacher_lse)):
                chunk = logits.part(rows).float()
                lse[rows] = chunk.logsumexp(1, keepdim=True)
                of_both.append(chunk.sub_(lse[rows]))
            values[rows], of_student[rows, 0] = _divergence(of_both[0], of_both[1], beta)
        ctx.save_for_backward(hidden, weight, *teacher, student_lse, teacher_lse, of_student)
        ctx.beta = beta
        return values

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        hidden, weight, teacher_hidden, teacher_weight, student_lse, teacher_lse, of_student = ctx.saved_tensors

        def logits_grad(rows: slice, columns: slice) -> Tensor:
            student = Logits(hidden, weight).part(rows, columns) - student_lse[rows]
            teacher = Logits(teacher_hidden, teacher_weight).part(rows, columns) - teacher_lse[rows]
            derivative = _logits_backward(student, teacher, of_student[rows], ctx.beta)
            return derivative.mul_(grad[rows, None]).to(hidden.dtype)

        return *head_gradients(hidden, weight, logits_grad, ctx.needs_input_grad[1], _COPIES), None, None


class _ChosenLogits(torch.autograd.Function):
    """Gives fp32 [tokens, k]: each token's logits of the words that `chosen` lists for it."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, chosen: Tensor) -> Tensor:
        logits = Logits(hidden, weight)
        values = hidden.new_empty(chosen.shape, dtype=torch.float32)
        for rows in logits.row_chunks:
            values[rows] = logits.part(rows).gather(1, chosen[rows])
        ctx.save_for_backward(hidden, weight, chosen)
        return values

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        hidden, weight, chosen = ctx.saved_tensors

        def logits_grad(rows: slice, columns: slice) -> Tensor:
            width = len(weight[columns])
            places = chosen[rows] - columns.start
            is_inside = (places >= 0) & (places < width)
            values = torch.where(is_inside, grad[rows], 0).to(hidden.dtype)
            return values.new_zeros(len(values), width).scatter_add_(1, places.clamp(0, width - 1), values)

        return *head_gradients(hidden, weight, logits_grad, ctx.needs_input_grad[1]), None


def _over_likeliest(student: Logits, teacher: Logits, beta: float, top_k: int) -> Tensor:
    best = teacher.hidden.new_empty(len(teacher.hidden), top_k, dtype=torch.float32)
    chosen = torch.empty_like(best, dtype=torch.int64)
    for rows in teacher.row_chunks:
        best[rows], chosen[rows] = teacher.part(rows).topk(top_k)
    values, _ = _divergence(_ChosenLogits.apply(*student, chosen).log_softmax(1), best.log_softmax(1), beta)
    return values


def divergences(student: Logits, teacher: Logits, beta: float, top_k: int | None = None) -> Tensor:
    """Returns fp32 [tokens], of which there may be none. Only the student gets gradients.

    Both distributions cover the words of the teacher's head, of which the student's may have more. With `top_k` they
    cover only that many of each token's likeliest, by the teacher.
    """
    words = len(teacher.weight)
    if len(student.weight) > words:
        student = Logits(student.hidden, student.weight[:words])
    if top_k and top_k < words:
        return _over_likeliest(student, teacher, beta, top_k)
    return _OverVocabulary.apply(*student, teacher, beta)
