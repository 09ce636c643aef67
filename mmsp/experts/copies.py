"""Copies rows, sorted by where they go, and adds the copies up again. Neither uses atomics, so both repeat exactly."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


@dataclass(frozen=True)
class Copies:
    """Says which rows are copied for which destination.

    It waits for the backward pass in every layer, so it holds only four bytes for each copy.
    """

    picks: Tensor  # Each copy's index in a flattened table of [rows, width].
    ends: Tensor  # Where the copies for each destination end.
    rows: int
    width: int

    @classmethod
    def sorted_by(cls, table: Tensor, destinations: int, count: int) -> "Copies":
        """Returns the copies that a table of [rows, width] asks for.

        An entry below `destinations` asks for a copy of its row to go there. The table has `count` such entries.
        """
        rows, width = table.shape
        sorted_entries, picks = table.flatten().sort(stable=True)
        all_destinations = torch.arange(destinations, dtype=table.dtype, device=table.device)
        ends = torch.searchsorted(sorted_entries, all_destinations, right=True, out_int32=True)
        return cls(picks[:count].int(), ends, rows, width)

    def places(self) -> Tensor:
        """Returns each copy's place in a flattened table of [rows, destinations]."""
        numbers = torch.arange(len(self.picks), dtype=self.ends.dtype, device=self.ends.device)
        destinations = torch.searchsorted(self.ends, numbers, right=True)
        return destinations.add_(self.picks // self.width, alpha=len(self.ends))

    def make(self, rows: Tensor) -> Tensor:
        """Returns [copies, channels] from [rows, channels]."""
        return linear_map(rows, self._make, self._add_up)

    def add_up(self, copies: Tensor) -> Tensor:
        """Returns the sum of each row's copies: [rows, channels] from [copies, channels]."""
        return linear_map(copies, self._add_up, self._make)

    def _make(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.picks // self.width)

    def _add_up(self, copies: Tensor) -> Tensor:
        if not len(copies):
            return copies.new_zeros(self.rows, copies.size(1))
        picks, order = self.picks.sort()
        row_starts = torch.arange(self.rows, dtype=picks.dtype, device=picks.device) * self.width
        offsets = torch.searchsorted(picks, row_starts)
        # This one kernel gathers each row's copies and adds them in fp32.
        return embedding_bag(order, copies.detach().contiguous(), offsets, mode="sum")


class _Linear(torch.autograd.Function):
    """Applies a linear `function`, whose backward pass is `transposed`.

    It saves no tensor, so a tile's recomputation can stop before it.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, function: Any, transposed: Any) -> Tensor:
        ctx.transposed = transposed
        return function(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.transposed(grad), None, None


linear_map = _Linear.apply
