"""Llama 3's attention: a rank gathers all the keys that it attends to, one KV head at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mmsp.attention.kernels.base import Gradients
from mmsp.attention.modes.base import Attention, Group
from mmsp.attention.modes.ring import ZigzagRing
from mmsp.attention.modes.routes import find_routes
from mmsp.attention.online_softmax import RowSum, Softmax
from mmsp.distributed.world import Transfer
from mmsp.planning.inputs import Sizes


class Llama3(ZigzagRing):
    """It sends what the ring does, all at once."""

    def attention(self, group: Group) -> Attention:
        return _GatheringAttention(group)

    def buffer_bytes(self, sizes: Sizes, kernel_bytes: float, sp_size: int, ranks: int) -> float:
        # One KV head at a time, with its results joined at the end. For each other rank, what comes and what goes add
        # up to 1.5 times a rank's keys and values. Held are this head's, their gradients, and any next head's.
        held = 2 if sizes.saves_memory or sizes.kv_heads == 1 else 3
        values = held * 1.5 * (sp_size - 1) * 2 * sizes.head_size + (0 if sizes.saves_memory else sizes.width)
        return kernel_bytes / sizes.kv_heads + values * sizes.value_bytes


class _GatheringAttention:
    def __init__(self, group: Group) -> None:
        self._world = group.world
        self._own, self._hops = find_routes(group)

    def _heads(self, k: Tensor, v: Tensor, *by_query: Tensor) -> Iterator[tuple[Transfer, Sequence[Tensor]]]:
        """For each KV head: the others' keys on their way, and this rank's tensors. The next head's follow at once."""
        heads = list(zip(*(tensor.chunk(k.size(1), dim=1) for tensor in (k, v, *by_query)), strict=True))

        def start(k: Tensor, v: Tensor, *_: Tensor) -> Transfer:
            sends = [hop.keys_out(k, v) for hop in self._hops]
            return self._world.exchange(sends, [hop.keys_in(k) for hop in self._hops])

        following = start(*heads[0])
        for number, tensors in enumerate(heads, start=1):
            current = following
            if number < len(heads):
                following = start(*heads[number])
            yield current, tensors

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        results = []
        for transfer, (keys, values, queries) in self._heads(k, v, q):
            softmax = Softmax(queries)
            self._own.forward(queries, keys, values, scale, softmax)
            for hop, arrived in zip(self._hops, transfer.wait(), strict=True):
                hop.forward(queries, arrived, scale, softmax)
            results.append(softmax.result())
        out, lse = (torch.cat(parts, dim=1) for parts in zip(*results, strict=True))
        return out, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        results = []
        for transfer, (keys, values, grads, queries, outs, lses) in self._heads(k, v, grad, q, out, lse):
            sums = RowSum(queries), RowSum(keys), RowSum(values)
            arrivals = zip(self._hops, transfer.wait(), strict=True)
            owed = [hop.backward(grads, queries, arrived, outs, lses, scale, sums[0]) for hop, arrived in arrivals]
            returning = self._world.exchange(owed, [hop.gradients_in(keys) for hop in self._hops])
            self._own.backward(grads, queries, keys, values, outs, lses, scale, sums)
            for hop, gradients in zip(self._hops, returning.wait(), strict=True):
                hop.collect(gradients, *sums[1:])
            results.append([total.result() for total in sums])
        dq, dk, dv = (torch.cat(parts, dim=1) for parts in zip(*results, strict=True))
        return dq, dk, dv
