"""Works out, for one rank of a group, whose keys it attends to and who attends to its own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mmsp.attention.modes.base import Group
from mmsp.attention.online_softmax import BlockSet, index_rows
from mmsp.attention.running import Rows, RowSum, Softmax, gradient_sums
from mmsp.distributed.world import PeerTensor
from mmsp.sharding.blocks import Block, local_blocks, only_queries, remote_blocks, subtree_stops
from mmsp.sharding.layout import token_places


@dataclass(frozen=True)
class Hop:
    """Describes one rank's exchange with the two ranks at one distance around the group.

    Keys and values travel together, as [2, tokens, KV heads, head size], and so do their gradients.
    """

    source: int  # The rank whose keys arrive.
    arriving_keys: int
    blocks: BlockSet  # This rank's queries against the keys that arrive.
    target: int  # The rank that attends to this rank's keys.
    leaving_keys: int
    leaving_rows: Rows

    def keys_out(self, k: Tensor, v: Tensor) -> PeerTensor:
        """Returns the message with the local keys and values that the target needs."""
        return self.target, torch.stack([k[self.leaving_rows], v[self.leaving_rows]])

    def keys_in(self, k: Tensor) -> PeerTensor:
        """Returns a buffer for the source's keys and values."""
        return self.source, k.new_empty(2, self.arriving_keys, *k.shape[1:])

    def gradients_in(self, k: Tensor) -> PeerTensor:
        """Returns a buffer for the gradients that the target sends back."""
        return self.target, k.new_empty(2, self.leaving_keys, *k.shape[1:])

    def forward(self, q: Tensor, remote_kv: Tensor, scale: float, into: Softmax) -> None:
        k, v = remote_kv
        self.blocks.forward(q, k, v, scale, into)

    def backward(
        self, grad: Tensor, q: Tensor, remote_kv: Tensor, out: Tensor, lse: Tensor, scale: float, dq: RowSum
    ) -> PeerTensor:
        """Adds to `dq`, and returns the message with the gradients of the source's keys and values."""
        k, v = remote_kv
        dk, dv = gradient_sums(k, v)
        self.blocks.backward(grad, q, k, v, out, lse, scale, (dq, dk, dv))
        return self.source, torch.stack([dk.result(), dv.result()])

    def collect(self, gradients: Tensor, dk: RowSum, dv: RowSum) -> None:
        """Adds the gradients that the target has sent back to those of the local keys and values."""
        if self.leaving_keys:
            dk.add(self.leaving_rows, gradients[0])
            dv.add(self.leaving_rows, gradients[1])


def find_routes(group: Group) -> tuple[BlockSet, list[Hop]]:
    """Returns the blocks on the rank's own keys, and a hop for each distance around the group."""
    device = group.world.device
    stops = subtree_stops(group.segments)
    size = len(group.ranks)
    wanted_rows = None
    if group.wanted is not None:
        wanted_rows = np.flatnonzero(group.wanted[token_places(group.spans)]).tolist()

    def block_set(blocks: Sequence[Block]) -> BlockSet:
        if wanted_rows is not None:
            blocks = only_queries(blocks, wanted_rows)
        return BlockSet(blocks, group.backend, device)

    hops = []
    for distance in range(1, size):
        source = (group.place - distance) % size
        target = (group.place + distance) % size
        arriving, blocks = remote_blocks(queries=group.spans, keys=group.layout[source], stops=stops)
        leaving, _ = remote_blocks(queries=group.layout[target], keys=group.spans, stops=stops)
        hop = Hop(
            source=group.ranks[source],
            arriving_keys=sum(len(rows) for rows in arriving),
            blocks=block_set(blocks),
            target=group.ranks[target],
            leaving_keys=sum(len(rows) for rows in leaving),
            leaving_rows=index_rows(leaving, device),
        )
        hops.append(hop)
    return block_set(local_blocks(group.spans, stops)), hops
