"""Implements Llama 3's attention: a rank gathers all the keys that it attends to, one KV head at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mmsp.attention.kernels.base import Gradients, by_kv_head
from mmsp.attention.modes.base import Attention, Group
from mmsp.attention.modes.ring import ZigzagRing
from mmsp.attention.modes.routes import find_routes
from mmsp.attention.running import Softmax, gradient_sums
from mmsp.distributed.world import Transfer
from mmsp.planning.inputs import Sizes


class Llama3(ZigzagRing):
    """Sends the same keys as the ring does, but those of all hops at once."""

    def attention(self, group: Group) -> Attention:
        return _GatheringAttention(group)

    def buffer_bytes(self, sizes: Sizes, kernel_bytes: float, sp_size: int, ranks: int) -> float:
        # For each other rank, what comes and what goes add up to 1.5 times a rank's keys and values of one head.
        exchanged_values = 1.5 * (sp_size - 1) * 2 * sizes.head_size
        # This head's are held together with their gradients, and with the next head's if there is one.
        prefetches_a_head = sizes.kv_heads > 1 and not sizes.saves_memory
        values = (3 if prefetches_a_head else 2) * exchanged_values
        if not sizes.saves_memory:
            values += sizes.width  # The heads' results are joined at the end.
        return kernel_bytes / sizes.kv_heads + values * sizes.value_bytes


class _GatheringAttention:
    def __init__(self, group: Group) -> None:
        self._world = group.world
        self._local_blocks, self._hops = find_routes(group)

    def _start_gather(self, k: Tensor, v: Tensor) -> Transfer:
        sends = [hop.keys_out(k, v) for hop in self._hops]
        receives = [hop.keys_in(k) for hop in self._hops]
        return self._world.exchange(sends, receives)

    def _gathers(self, k: Tensor, v: Tensor) -> Iterator[Transfer]:
        """Yields the transfer of each KV head's keys and values. By then the next head's is on its way too."""
        heads = by_kv_head(k.size(1), k, v)
        following = self._start_gather(*heads[0])
        for head in range(len(heads)):
            current = following
            if head + 1 < len(heads):
                following = self._start_gather(*heads[head + 1])
            yield current

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        heads = by_kv_head(k.size(1), q, k, v)
        results = []
        for head, transfer in enumerate(self._gathers(k, v)):
            head_q, head_k, head_v = heads[head]
            softmax = Softmax(head_q)
            self._local_blocks.forward(head_q, head_k, head_v, scale, softmax)
            for hop, remote_kv in zip(self._hops, transfer.wait(), strict=True):
                hop.forward(head_q, remote_kv, scale, softmax)
            results.append(softmax.result())
        out, lse = (torch.cat(parts, dim=1) for parts in zip(*results, strict=True))
        return out, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        heads = by_kv_head(k.size(1), grad, q, k, v, out, lse)
        results = []
        for head, transfer in enumerate(self._gathers(k, v)):
            results.append(self._backward_of_head(transfer, heads[head], scale))
        dq, dk, dv = (torch.cat(parts, dim=1) for parts in zip(*results, strict=True))
        return dq, dk, dv

    def _backward_of_head(self, transfer: Transfer, tensors: Sequence[Tensor], scale: float) -> Gradients:
        """Works on the remote keys first, so that their gradients travel while the local blocks are computed."""
        grad, q, k, v, out, lse = tensors
        dq, dk, dv = gradient_sums(q, k, v)
        sends = []
        for hop, remote_kv in zip(self._hops, transfer.wait(), strict=True):
            sends.append(hop.backward(grad, q, remote_kv, out, lse, scale, dq))
        returning = self._world.exchange(sends, [hop.gradients_in(k) for hop in self._hops])
        self._local_blocks.backward(grad, q, k, v, out, lse, scale, (dq, dk, dv))
        for hop, gradients in zip(self._hops, returning.wait(), strict=True):
            hop.collect(gradients, dk, dv)
        return dq.result(), dk.result(), dv.result()
