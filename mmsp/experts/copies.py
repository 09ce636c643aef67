"""Copies of rows, sorted by where they go, and their sums. Neither uses atomics, so both repeat exactly."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


@dataclass(frozen=True)
class Copies:
    """It waits for the backward pass in every layer, so it holds only four bytes for each copy."""

    picks: Tensor  # Each copy's place in a flattened table of [rows, width].
    ends: Tensor  # Where the copies for each destination end.
    rows: int
    width: int

    @classmethod
    def sorted_by(cls, table: Tensor, destinations: int, count: int) -> "Copies":
        """`count` entries of the table are below `destinations`, and each of those asks for a copy of its row."""
        ordered, picks = table.flatten().sort(stable=True)
        bounds = torch.arange(destinations, dtype=table.dtype, device=table.device)
        return cls(picks[:count].int(), torch.searchsorted(ordered, bounds, right=True, out_int32=True), *table.shape)

    def make(self, rows: Tensor) -> Tensor:
        return linear_map(rows, self._make, self._add_up)

    def add_up(self, copies: Tensor) -> Tensor:
        return linear_map(copies, self._add_up, self._make)

    def _make(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.picks // self.width)

    def _add_up(self, copies: Tensor) -> Tensor:
        if not len(copies):
            return copies.new_zeros(self.rows, copies.size(1))
        picks, places = self.picks.sort()
        firsts = torch.arange(self.rows, dtype=picks.dtype, device=picks.device) * self.width
        # One kernel that gathers each row's copies and adds them in fp32.
        return embedding_bag(places, copies.detach().contiguous(), torch.searchsorted(picks, firsts), mode="sum")


class _Linear(torch.autograd.Function):
    """A linear map and its transpose. It saves no tensor, so a tile's recomputation can stop before it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, function: Any, transposed: Any) -> Tensor:
        ctx.transposed = transposed
        return function(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.transposed(grad), None, None


linear_map = _Linear.apply
