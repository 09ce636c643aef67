"""Fetches the earlier tokens that a rank's tokens can attend to, each once, and sends their gradients back."""

import numpy as np
import torch
from torch import Tensor

from mmsp.attention.modes.base import Group
from mmsp.distributed.device import to_device
from mmsp.sharding.layout import join_indices, token_places
from mmsp.sharding.paths import tokens_before

_RowsByRank = list[tuple[int, Tensor]]


def _needed_mask(group: Group, place: int, window: float) -> np.ndarray:
    """Returns a mask over the group's tokens: those of the rank at `place`, and the `window` before each span."""
    tokens = max((segment.stop for segment in group.segments), default=0)
    is_needed = np.zeros(tokens, dtype=bool)
    for span in group.layout[place]:
        for part in (*tokens_before(group.segments, span, window), span.places):
            is_needed[part.start : part.stop] = True
    return is_needed


class History:
    """Gathers a rank's own tokens and the `window` before each of its spans, all in the order of the stream."""

    def __init__(self, group: Group, window: float) -> None:
        self._world = group.world

        def on_device(rows: np.ndarray) -> Tensor:
            return to_device(torch.from_numpy(rows), self._world.device)

        is_needed = _needed_mask(group, group.place, window)
        local_places = token_places(group.spans)
        self._row_of_place = np.cumsum(is_needed) - 1
        self._fetched_count = int(is_needed.sum())
        self._local_rows = on_device(self._row_of_place[local_places])

        self._sent_rows: _RowsByRank = []  # These count the rank's own tokens.
        self._received_rows: _RowsByRank = []  # These count the fetched tokens.
        for place, rank in enumerate(group.ranks):
            if place == group.place:
                continue
            is_needed_by_peer = _needed_mask(group, place, window)
            self._sent_rows.append((rank, on_device(np.flatnonzero(is_needed_by_peer[local_places]))))
            peer_places = token_places(group.layout[place])
            received_places = peer_places[is_needed[peer_places]]
            self._received_rows.append((rank, on_device(self._row_of_place[received_places])))

    def rows(self, parts: list[range]) -> np.ndarray:
        """Returns the rows in the fetched tensor of those places in the stream."""
        return join_indices([self._row_of_place[part.start : part.stop] for part in parts])

    def _exchange(self, source: Tensor, leaving: _RowsByRank, arriving: _RowsByRank) -> list[Tensor]:
        receives = [(rank, source.new_empty(len(rows), *source.shape[1:])) for rank, rows in arriving]
        sends = [(rank, source.index_select(0, rows)) for rank, rows in leaving]
        return self._world.exchange(sends, receives).wait()

    def fetch(self, local: Tensor) -> Tensor:
        """Returns [fetched tokens, ...] from the rank's own [tokens, ...]."""
        fetched = local.new_empty(self._fetched_count, *local.shape[1:]).index_copy_(0, self._local_rows, local)
        received = self._exchange(local.contiguous(), leaving=self._sent_rows, arriving=self._received_rows)
        for (_, rows), tokens in zip(self._received_rows, received, strict=True):
            fetched.index_copy_(0, rows, tokens)
        return fetched

    def return_gradients(self, grad: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the gradient of the rank's own tokens from that of the fetched ones.

        The gradients travel in `dtype`, and add up in fp32.
        """
        total = grad.index_select(0, self._local_rows).float()
        received = self._exchange(grad.to(dtype).contiguous(), leaving=self._received_rows, arriving=self._sent_rows)
        for (_, rows), peer_grad in zip(self._sent_rows, received, strict=True):
            total.index_add_(0, rows, peer_grad.float())
        return total.to(dtype)
