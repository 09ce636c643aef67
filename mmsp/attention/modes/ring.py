"""Ring attention. At hop h a rank attends to the keys of the rank h places before it, while the next hop's travel.

Keys go straight from their owner, and only those that the receiver attends to; their gradients go straight back.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from mmsp.attention.kernels.base import Gradients
from mmsp.attention.modes.base import Attention, Group, Mode
from mmsp.attention.modes.routes import find_routes
from mmsp.attention.online_softmax import RowSum, Softmax
from mmsp.distributed.world import PeerTensor, Transfer
from mmsp.planning.inputs import Sizes
from mmsp.sharding.layout import Layout, SegmentLike, deal


class ZigzagRing(Mode):
    """A rank holds an early and a late span of a long sample, which evens out causal attention."""

    def attention(self, group: Group) -> Attention:
        return _RingAttention(group)

    def traffic(self, sizes: Sizes, sp_size: int) -> tuple[float, float]:
        # Three quarters of the keys and values go to each other rank: forward, backward, and back as gradients.
        return 0, 2.25 * (sp_size - 1) * 2 * sizes.kv_width


class Ring(ZigzagRing):
    """A rank holds one contiguous span, so the last has nearly twice the mean work."""

    serves_selection = False

    def deal(
        self, segments: Sequence[SegmentLike], sp_size: int, token_cost: float = 0, limit: float = math.inf
    ) -> Layout:
        return deal(segments, sp_size, zigzag=False, token_cost=token_cost, limit=limit)

    def imbalance(self, heads: int, sp_size: int) -> float:
        return 2 - 1 / sp_size


class _RingAttention:
    def __init__(self, group: Group) -> None:
        self._world = group.world
        self._own, self._hops = find_routes(group)

    def _start(
        self, number: int, k: Tensor, v: Tensor, owed: Sequence[PeerTensor] = (), due: Sequence[PeerTensor] = ()
    ) -> Transfer:
        """The keys of hop `number`, if there is one, and then any gradients: the same order at both ends."""
        hops = self._hops[number : number + 1]
        sends = [*(hop.keys_out(k, v) for hop in hops), *owed]
        return self._world.exchange(sends, [*(hop.keys_in(k) for hop in hops), *due])

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        softmax, transfer = Softmax(q), self._start(0, k, v)
        self._own.forward(q, k, v, scale, softmax)
        for number, hop in enumerate(self._hops):
            (arrived,) = transfer.wait()
            transfer = self._start(number + 1, k, v)
            hop.forward(q, arrived, scale, softmax)
        return softmax.result()

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        dq, dk, dv = RowSum(q), RowSum(k), RowSum(v)
        transfer = self._start(0, k, v)
        self._own.backward(grad, q, k, v, out, lse, scale, (dq, dk, dv))
        owed: list[PeerTensor] = []
        due: list[PeerTensor] = []
        # While hop n is computed, the keys of hop n + 1 and the gradients of hop n - 1 travel.
        for number in range(len(self._hops) + 2):
            received = transfer.wait()
            transfer = self._start(number + 1, k, v, owed, due)
            if number >= 2:
                self._hops[number - 2].collect(received[-1], dk, dv)
            hops = self._hops[number : number + 1]
            owed = [hop.backward(grad, q, received[0], out, lse, scale, dq) for hop in hops]
            due = [hop.gradients_in(k) for hop in hops]
        return dq.result(), dk.result(), dv.result()
