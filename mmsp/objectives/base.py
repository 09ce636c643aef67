"""What the loop asks of a stage."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Scores:
    """Tensors are [rows, answers in a row], summed over all ranks."""

    sums: Tensor  # The log-probability of each answer's supervised tokens.
    counts: Tensor  # How many those are.


class Objective(Protocol):
    def weight(self, counts: Tensor) -> Tensor:
        """What the summed losses of these rows are divided by."""

    def losses(self, scores: Scores) -> Tensor:
        """[rows]"""
