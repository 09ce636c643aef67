"""The balancing loss of a mixture of experts, which any stage may add.

It is `transformers`' for each row alone, with its answers as one batch, and then the mean over the rows. So it depends
on the global batch alone, and a micro-batch need not wait for the others.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Balance:
    experts: int
    top_k: int
    weight: float  # 0 for no such loss.

    def split(self, counts: Tensor, answers: torch.Size) -> tuple[Tensor, Tensor]:
        """From what `RouterCounts` appended: [rows, 2, experts] of picks and probabilities, and [layers, experts]."""
        by_answer, by_layer = counts.tensor_split([answers.numel() * 2 * self.experts])
        return by_answer.view(*answers, 2, self.experts).sum(1), by_layer.view(-1, self.experts).detach()

    def losses(self, by_row: Tensor) -> Tensor:
        picks, probabilities = by_row[:, 0].detach(), by_row[:, 1]
        tokens = picks.sum(1) / self.top_k  # Once for each layer.
        return self.experts * (picks * probabilities).sum(1) / tokens**2


def busiest_load(picks: Tensor) -> float:
    """The most tokens that one expert of any layer got, as a multiple of an even share. NaN if none were counted."""
    picks = picks[picks.sum(1) > 0]
    return (picks.amax(1) / picks.mean(1)).max().item() if len(picks) else torch.nan
