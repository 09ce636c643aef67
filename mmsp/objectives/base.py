"""What the loop asks of a stage."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from mmsp_processors.conversation import RowKind


@dataclass(frozen=True)
class Scores:
    """Some rows of a global batch, summed over all ranks. Tensors are [rows, answers in a row] unless noted."""

    sums: Tensor  # The log-probability of each answer's supervised tokens, or its reward.
    counts: Tensor  # How many tokens are supervised.
    reference: Tensor  # The reference model's sums; zero where the stage has none.
    desirable: Tensor  # [rows]: KTO's verdicts.
    kl: Tensor  # []: KTO's estimate of the divergence from the reference, over the whole global batch.


# Each row's loss, and by name each row's metrics. A metric is NaN for a row that it does not apply to.
Losses = tuple[Tensor, dict[str, Tensor]]


@dataclass(frozen=True)
class Objective:
    losses: Callable[[Scores], Losses]
    kind: RowKind
    per_token: bool = False  # The loss is a mean over supervised tokens, not over rows.
    needs_reference: bool = False
    value_head: bool = False
