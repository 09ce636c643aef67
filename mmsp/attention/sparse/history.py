"""Fetches the tokens that a rank's own can reach on their paths, each once, and sends their gradients back."""

import numpy as np
import torch
from torch import Tensor

from mmsp.attention.modes.base import Group
from mmsp.distributed.device import to_device
from mmsp.sharding.layout import token_places
from mmsp.sharding.paths import tokens_before


class History:
    """What is fetched holds the rank's own tokens too, and all in the order of the stream."""

    def __init__(self, group: Group, reach: float) -> None:
        self._world, total = group.world, max((segment.stop for segment in group.segments), default=0)
        places = [token_places(spans) for spans in group.layout]

        def needed_by(taker: int) -> np.ndarray:
            needed = np.zeros(total, dtype=bool)
            for span in group.layout[taker]:
                for part in (*tokens_before(group.segments, span, reach), range(span.start, span.stop)):
                    needed[part.start : part.stop] = True
            return needed

        def moved(rows: np.ndarray) -> Tensor:
            return to_device(torch.from_numpy(rows), self._world.device)

        needed, own = needed_by(group.place), places[group.place]
        self._rows, self._count = np.cumsum(needed) - 1, int(needed.sum())
        self._own = moved(self._rows[own])
        others = [(place, rank) for place, rank in enumerate(group.ranks) if place != group.place]
        self._given = [(rank, moved(np.flatnonzero(needed_by(place)[own]))) for place, rank in others]
        self._taken = [(rank, moved(self._rows[places[place][needed[places[place]]]])) for place, rank in others]

    def rows(self, parts: list[range]) -> np.ndarray:
        """Where those tokens of the stream stand in what is fetched."""
        return np.concatenate([self._rows[:0], *(self._rows[part.start : part.stop] for part in parts)])

    def _trade(
        self, source: Tensor, leaving: list[tuple[int, Tensor]], arriving: list[tuple[int, Tensor]]
    ) -> list[Tensor]:
        receives = [(rank, source.new_empty(len(rows), *source.shape[1:])) for rank, rows in arriving]
        return self._world.exchange([(rank, source.index_select(0, rows)) for rank, rows in leaving], receives).wait()

    def fetch(self, own: Tensor) -> Tensor:
        fetched = own.new_empty(self._count, *own.shape[1:]).index_copy_(0, self._own, own)
        for (_, rows), arrived in zip(
            self._taken, self._trade(own.contiguous(), self._given, self._taken), strict=True
        ):
            fetched.index_copy_(0, rows, arrived)
        return fetched

    def return_gradients(self, grad: Tensor, dtype: torch.dtype) -> Tensor:
        """They travel in `dtype`, and add up in fp32."""
        total = grad.index_select(0, self._own).float()
        arrivals = self._trade(grad.to(dtype).contiguous(), self._taken, self._given)
        for (_, rows), arrived in zip(self._given, arrivals, strict=True):
            total.index_add_(0, rows, arrived.float())
        return total.to(dtype)
