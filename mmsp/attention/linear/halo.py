"""Fetches the few tokens before each span, from whichever ranks hold them, and sends their gradients back."""

import torch
from torch import Tensor

from mmsp.attention.modes.base import Group
from mmsp.distributed.device import to_device
from mmsp.sharding.paths import halo_routes


class Halo:
    def __init__(self, group: Group, width: int) -> None:
        self._world, self._shape = group.world, (len(group.layout[group.place]), width)
        self._given: dict[int, Tensor] = {}  # By the taking rank, this one's rows.
        self._taken: dict[int, Tensor] = {}  # By the giving rank, the slots that its rows fill.
        for (giver, taker), pairs in halo_routes(group.segments, group.layout, width).items():
            if group.place in (giver, taker):
                rows, slots = to_device(torch.tensor(pairs).T.contiguous(), self._world.device)
                self._given |= {group.ranks[taker]: rows} if giver == group.place else {}
                self._taken |= {group.ranks[giver]: slots} if taker == group.place else {}

    def fetch(self, tokens: Tensor) -> Tensor:
        """[spans, width, channels] from [tokens, channels]. It is zero before the start of a sample."""
        halo = tokens.new_zeros(*self._shape, tokens.size(1))
        self._add(tokens, self._given, halo.flatten(0, 1), self._taken)
        return halo

    def return_gradients(self, halo_grad: Tensor, tokens_grad: Tensor) -> None:
        self._add(halo_grad.flatten(0, 1), self._taken, tokens_grad, self._given)

    def _add(self, source: Tensor, leaving: dict[int, Tensor], target: Tensor, arriving: dict[int, Tensor]) -> None:
        own = self._world.rank
        sends = [(peer, source[rows]) for peer, rows in leaving.items() if peer != own]
        receives = [(peer, source.new_empty(len(at), source.size(1))) for peer, at in arriving.items() if peer != own]
        self._world.exchange(sends, receives).wait()
        for peer, rows in receives + ([(own, source[leaving[own]])] if own in leaving else []):
            target.index_add_(0, arriving[peer], rows)
