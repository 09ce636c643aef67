"""For one rank of a group: whose keys it attends to, and who attends to its own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mmsp.attention.modes.base import Group
from mmsp.attention.online_softmax import BlockSet, Rows, RowSum, Softmax, select_rows
from mmsp.distributed.world import PeerTensor
from mmsp.sharding.blocks import Block, local_blocks, only_queries, remote_blocks, subtree_stops
from mmsp.sharding.layout import token_places


@dataclass(frozen=True)
class Hop:
    """Keys and values travel together, as [2, tokens, KV heads, head size], and so do their gradients."""

    source: int  # The rank whose keys arrive,
    arriving: int  # how many of them,
    blocks: BlockSet  # and what is computed with them.
    target: int  # The rank that attends to ours,
    leaving: int  # to how many of them,
    rows: Rows  # and to which.

    def keys_out(self, k: Tensor, v: Tensor) -> PeerTensor:
        return self.target, torch.stack([k[self.rows], v[self.rows]])

    def keys_in(self, k: Tensor) -> PeerTensor:
        return self.source, k.new_empty(2, self.arriving, *k.shape[1:])

    def gradients_in(self, k: Tensor) -> PeerTensor:
        return self.target, k.new_empty(2, self.leaving, *k.shape[1:])

    def forward(self, q: Tensor, arrived: Tensor, scale: float, into: Softmax) -> None:
        self.blocks.forward(q, arrived[0], arrived[1], scale, into)

    def backward(
        self, grad: Tensor, q: Tensor, arrived: Tensor, out: Tensor, lse: Tensor, scale: float, dq: RowSum
    ) -> PeerTensor:
        """Adds to `dq`, and returns the gradients that the source is owed."""
        dk, dv = RowSum(arrived[0]), RowSum(arrived[1])
        self.blocks.backward(grad, q, arrived[0], arrived[1], out, lse, scale, (dq, dk, dv))
        return self.source, torch.stack([dk.result(), dv.result()])

    def collect(self, gradients: Tensor, dk: RowSum, dv: RowSum) -> None:
        if self.leaving:
            dk.add(self.rows, gradients[0])
            dv.add(self.rows, gradients[1])


def find_routes(group: Group) -> tuple[BlockSet, list[Hop]]:
    """The blocks on the rank's own keys, and a hop for each distance around the group."""
    layout, ranks, place, wanted = group.layout, group.ranks, group.place, group.wanted
    device, stops = group.world.device, subtree_stops(group.segments)
    rows = None if wanted is None else np.flatnonzero(wanted[token_places(layout[place])]).tolist()

    def prepared(blocks: Sequence[Block]) -> BlockSet:
        return BlockSet(blocks if rows is None else only_queries(blocks, rows), group.backend, device)

    hops = []
    for distance in range(1, len(ranks)):
        before, after = (place - distance) % len(ranks), (place + distance) % len(ranks)
        arriving, blocks = remote_blocks(layout[place], layout[before], stops)
        leaving, _ = remote_blocks(layout[after], layout[place], stops)
        incoming = ranks[before], sum(map(len, arriving)), prepared(blocks)
        hops.append(Hop(*incoming, ranks[after], sum(map(len, leaving)), select_rows(leaving, device)))
    return prepared(local_blocks(layout[place], stops)), hops
