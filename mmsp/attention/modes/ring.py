"""Ring attention. At hop h a rank attends to the keys of the rank h places before it, while the next hop's travel.

Keys go straight from their owner, and only those that the receiver attends to; their gradients go straight back.
"""

from collections.abc import Sequence

from torch import Tensor

from mmsp.attention.kernels.base import Gradients
from mmsp.attention.modes.routes import Setting, find_routes
from mmsp.attention.online_softmax import RowSum, Softmax
from mmsp.distributed.world import Message, Transfer
from mmsp.sharding.layout import Layout


class Ring:
    def __init__(self, setting: Setting, layout: Layout, ranks: Sequence[int]) -> None:
        self._world = setting.world
        self._own, self._hops = find_routes(setting, layout, ranks)

    def _start(
        self, number: int, k: Tensor, v: Tensor, owed: Sequence[Message] = (), due: Sequence[Message] = ()
    ) -> Transfer:
        """The keys of hop `number`, if there is one, and then any gradients: the same order at both ends."""
        hops = self._hops[number : number + 1]
        return self._world.exchange(
            [*(hop.keys_out(k, v) for hop in hops), *owed], [*(hop.keys_in(k) for hop in hops), *due]
        )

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
        owed: list[Message] = []
        due: list[Message] = []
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
