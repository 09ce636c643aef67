"""Fetches the few tokens before each span, from whichever ranks hold them, and sends their gradients back."""

import torch
from torch import Tensor

from mmsp.attention.modes.base import Group
from mmsp.distributed.device import to_device
from mmsp.sharding.paths import halo_routes


class Halo:
    """Moves the `width` tokens before each of a rank's spans. It is built once for a micro-batch."""

    def __init__(self, group: Group, width: int) -> None:
        self._world = group.world
        self._shape = len(group.spans), width
        self._rows: dict[int, Tensor] = {}  # For each receiving rank, the local rows that it needs.
        self._slots: dict[int, Tensor] = {}  # For each sending rank, the slots of the local halo that it fills.
        for (sender, receiver), pairs in halo_routes(group.segments, group.layout, width).items():
            if group.place not in (sender, receiver):
                continue
            rows, slots = to_device(torch.tensor(pairs).T.contiguous(), self._world.device)
            if sender == group.place:
                self._rows[group.ranks[receiver]] = rows
            if receiver == group.place:
                self._slots[group.ranks[sender]] = slots

    def fetch(self, tokens: Tensor) -> Tensor:
        """Returns [spans, width, channels] from [tokens, channels]. It is zero before the start of a sample."""
        halo = tokens.new_zeros(*self._shape, tokens.size(1))
        self._send_and_add(source=tokens, leaving=self._rows, target=halo.flatten(0, 1), arriving=self._slots)
        return halo

    def return_gradients(self, halo_grad: Tensor, tokens_grad: Tensor) -> None:
        """Sends the halo's gradient to the ranks that its tokens came from, which add it to their `tokens_grad`."""
        self._send_and_add(source=halo_grad.flatten(0, 1), leaving=self._slots, target=tokens_grad, arriving=self._rows)

    def _send_and_add(
        self, source: Tensor, leaving: dict[int, Tensor], target: Tensor, arriving: dict[int, Tensor]
    ) -> None:
        """Sends each rank its `leaving` rows of `source`, and adds what it sends to its `arriving` rows of `target`."""
        rank = self._world.rank
        channels = source.size(1)
        sends = [(peer, source[rows]) for peer, rows in leaving.items() if peer != rank]
        receives = [(peer, source.new_empty(len(rows), channels)) for peer, rows in arriving.items() if peer != rank]
        self._world.exchange(sends, receives).wait()
        for peer, received in receives:
            target.index_add_(0, arriving[peer], received)
        if rank in leaving:
            target.index_add_(0, arriving[rank], source[leaving[rank]])
