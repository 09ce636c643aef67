"""Implements ring attention. At hop h a rank attends to the keys of the rank h places before it.

The next hop's keys travel meanwhile. Keys go straight from their owner, and only those that the receiver attends to;
their gradients go straight back.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from mmsp.attention.kernels.base import Gradients
from mmsp.attention.modes.base import Attention, Group, Mode
from mmsp.attention.modes.routes import find_routes
from mmsp.attention.running import Softmax, gradient_sums
from mmsp.distributed.world import PeerTensor, Transfer
from mmsp.planning.inputs import Sizes
from mmsp.sharding.layout import Layout, SegmentLike, deal


class ZigzagRing(Mode):
    """Gives a rank an early and a late span of a long sample, which evens out causal attention."""

    def attention(self, group: Group) -> Attention:
        return _RingAttention(group)

    def traffic(self, sizes: Sizes, sp_size: int) -> tuple[float, float]:
        attended_share = 0.75  # Another rank needs this share of a rank's keys and values.
        trips = 3  # They travel in the forward pass, in the backward pass, and back as gradients.
        return 0, attended_share * trips * (sp_size - 1) * 2 * sizes.kv_width


class Ring(ZigzagRing):
    """Gives a rank one contiguous span, so the last rank has nearly twice the mean work."""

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
        self._local_blocks, self._hops = find_routes(group)

    def _start_exchange(
        self,
        number: int,
        k: Tensor,
        v: Tensor,
        gradients_out: Sequence[PeerTensor] = (),
        gradients_in: Sequence[PeerTensor] = (),
    ) -> Transfer:
        """Starts to move the keys of hop `number`, if there is one, and then any gradients, as the peers do."""
        sends = []
        receives = []
        if number < len(self._hops):
            sends.append(self._hops[number].keys_out(k, v))
            receives.append(self._hops[number].keys_in(k))
        return self._world.exchange([*sends, *gradients_out], [*receives, *gradients_in])

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        softmax = Softmax(q)
        transfer = self._start_exchange(0, k, v)
        self._local_blocks.forward(q, k, v, scale, softmax)
        for number, hop in enumerate(self._hops):
            (remote_kv,) = transfer.wait()
            transfer = self._start_exchange(number + 1, k, v)
            hop.forward(q, remote_kv, scale, softmax)
        return softmax.result()

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        dq, dk, dv = gradient_sums(q, k, v)
        transfer = self._start_exchange(0, k, v)
        self._local_blocks.backward(grad, q, k, v, out, lse, scale, (dq, dk, dv))
        gradients_out: list[PeerTensor] = []
        gradients_in: list[PeerTensor] = []
        # While hop n is computed, the keys of hop n + 1 and the gradients of hop n - 1 travel. So two rounds follow the
        # last hop. What round n receives begins with the keys of hop n, and ends with the gradients of hop n - 2.
        for number in range(len(self._hops) + 2):
            received = transfer.wait()
            transfer = self._start_exchange(number + 1, k, v, gradients_out, gradients_in)
            if number >= 2:
                self._hops[number - 2].collect(received[-1], dk, dv)
            if number < len(self._hops):
                hop = self._hops[number]
                gradients_out = [hop.backward(grad, q, received[0], out, lse, scale, dq)]
                gradients_in = [hop.gradients_in(k)]
            else:
                gradients_out = []
                gradients_in = []
        return dq.result(), dk.result(), dv.result()
