"""Computes the balancing loss of a mixture of experts, which any method may add.

It is `transformers`' loss for each row alone, with its answers as one batch, and then the mean over the rows. So it
depends on the global batch alone, and a micro-batch need not wait for the others.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Balance:
    experts: int
    top_k: int
    weight: float  # With 0 the routers' choices are counted, but there is no such loss.

    def losses(self, router_sums: Tensor) -> Tensor:
        """Returns each row's loss, from [rows, answers in a row, 2, experts] of picks and probabilities."""
        by_row = router_sums.sum(1)
        picks = by_row[:, 0].detach()
        probabilities = by_row[:, 1]
        tokens = picks.sum(1) / self.top_k  # Each token counts once for each layer.
        return self.experts * (picks * probabilities).sum(1) / tokens**2


def busiest_load(picks: Tensor) -> float:
    """Returns the most tokens that one expert of any layer got, as a multiple of an even share, or NaN without any."""
    counted_layers = picks[picks.sum(1) > 0]
    if not len(counted_layers):
        return torch.nan
    return (counted_layers.amax(1) / counted_layers.mean(1)).max().item()
