"""Ring attention. At hop h a rank attends to the keys of the rank h places before it, while the next hop's travel.

Keys go straight from their owner, and only those that the receiver attends to; their gradients go straight back.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mmsp.parallel.blocks import Block, only_queries, own_blocks, remote_blocks, subtree_stops
from mmsp.parallel.blockwise import BlockSet, Rows, RowSum, Softmax, select_rows
from mmsp.parallel.kernels import Gradients, Kernel
from mmsp.parallel.layout import Layout, Segment, token_places
from mmsp.parallel.world import Message, World


@dataclass(frozen=True)
class _Hop:
    source: int  # The rank whose keys arrive,
    arriving: int  # how many of them,
    blocks: BlockSet  # and what is computed with them.
    target: int  # The rank that attends to ours,
    leaving: int  # to how many of them,
    rows: Rows  # and to which.


class Ring:
    def __init__(
        self,
        segments: Sequence[Segment],
        layout: Layout,
        ranks: Sequence[int],
        world: World,
        kernel: Kernel,
        wanted: np.ndarray | None = None,
    ) -> None:
        """`ranks[i]` holds `layout[i]`. With `wanted`, a mask over the stream, only those tokens' outputs are right."""
        self._world = world
        place, stops = ranks.index(world.rank), subtree_stops(segments)
        rows = None if wanted is None else np.flatnonzero(wanted[token_places(layout[place])]).tolist()

        def prepared(blocks: Sequence[Block]) -> BlockSet:
            return BlockSet(blocks if rows is None else only_queries(blocks, rows), kernel, world.device)

        self._own = prepared(own_blocks(layout[place], stops))
        self._hops = []
        for distance in range(1, len(ranks)):
            before, after = (place - distance) % len(ranks), (place + distance) % len(ranks)
            arriving, blocks = remote_blocks(layout[place], layout[before], stops)
            leaving, _ = remote_blocks(layout[after], layout[place], stops)
            incoming = ranks[before], sum(map(len, arriving)), prepared(blocks)
            self._hops.append(_Hop(*incoming, ranks[after], sum(map(len, leaving)), select_rows(leaving, world.device)))

    def _key_messages(self, number: int, k: Tensor, v: Tensor) -> tuple[list[Message], list[Message]]:
        """What to send and to receive for a hop, each [2, tokens, key heads, head size]; nothing past the last."""
        if number >= len(self._hops):
            return [], []
        hop = self._hops[number]
        arriving = k.new_empty(2, hop.arriving, *k.shape[1:])
        return [(hop.target, torch.stack([k[hop.rows], v[hop.rows]]))], [(hop.source, arriving)]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        softmax = Softmax(q)
        transfer = self._world.exchange(*self._key_messages(0, k, v))
        self._own.forward(q, k, v, scale, softmax)
        for number, hop in enumerate(self._hops):
            ((keys, values),) = transfer.wait()
            transfer = self._world.exchange(*self._key_messages(number + 1, k, v))
            hop.blocks.forward(q, keys, values, scale, softmax)
        return softmax.result()

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        dq, dk, dv = RowSum(q), RowSum(k), RowSum(v)

        def collect(number: int, received: Sequence[Tensor]) -> None:
            if number >= 0 and self._hops[number].leaving:
                dk.add(self._hops[number].rows, received[-1][0])
                dv.add(self._hops[number].rows, received[-1][1])

        # A transfer carries the next hop's keys and the last hop's gradients, in that order at both ends.
        transfer = self._world.exchange(*self._key_messages(0, k, v))
        self._own.backward(grad, q, k, v, out, lse, scale, (dq, dk, dv))
        owed: list[Message] = []
        due: list[Message] = []
        for number, hop in enumerate(self._hops):
            received = transfer.wait()
            collect(number - 2, received)
            sends, receives = self._key_messages(number + 1, k, v)
            transfer = self._world.exchange(sends + owed, receives + due)
            keys, values = received[0]
            theirs = RowSum(keys), RowSum(values)
            hop.blocks.backward(grad, q, keys, values, out, lse, scale, (dq, *theirs))
            owed = [(hop.source, torch.stack([total.result() for total in theirs]))]
            due = [(hop.target, k.new_empty(2, hop.leaving, *k.shape[1:]))]
        collect(len(self._hops) - 2, transfer.wait())
        collect(len(self._hops) - 1, self._world.exchange(owed, due).wait())
        return dq.result(), dk.result(), dv.result()
