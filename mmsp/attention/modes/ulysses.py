"""Ulysses: ranks trade their tokens of all heads for all tokens of some heads. USP runs a ring across such groups.

Heads may split unevenly, or not reach every rank. A KV head goes to each rank that has one of its query heads.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from mmsp.attention.kernels.base import Gradients
from mmsp.attention.modes.base import Attention, Group
from mmsp.attention.modes.ring import ZigzagRing
from mmsp.distributed.device import to_device
from mmsp.distributed.world import PeerTensor, World
from mmsp.planning.inputs import Sizes
from mmsp.sharding.layout import Layout, SegmentLike, count_tokens, divide

Split = Sequence[slice]  # Each member's heads.


def split_heads(heads: int, kv_heads: int, members: int) -> tuple[Split, Split]:
    group = heads // kv_heads
    queries = [slice(*bounds) for bounds in pairwise(heads * member // members for member in range(members + 1))]
    keys = [slice(s.start // group, (s.stop - 1) // group + 1) if s.stop > s.start else slice(0, 0) for s in queries]
    return queries, keys


def _joined(layout: Layout, members: int) -> Layout:
    """The spans of each Ulysses group."""
    return tuple(sum(layout[first : first + members], ()) for first in range(0, len(layout), members))


class Ulysses(ZigzagRing):
    overlaps = serves_selection = keeps_short_samples_whole = False

    def ulysses_size(self, sp_size: int) -> int:
        return sp_size

    def deal(
        self, segments: Sequence[SegmentLike], sp_size: int, token_cost: float = 0, limit: float = math.inf
    ) -> Layout:
        members = self.ulysses_size(sp_size)
        ring = super().deal(segments, sp_size // members, token_cost, members * limit)
        return tuple(part for spans in ring for part in divide(spans, members))

    def pairs(self, segments: Sequence[SegmentLike], layout: Layout, heads: int) -> list[float]:
        members = self.ulysses_size(len(layout))
        shares = [(part.stop - part.start) / heads for part in split_heads(heads, heads, members)[0]]
        return [pairs * share for pairs in super().pairs(segments, _joined(layout, members), heads) for share in shares]

    def imbalance(self, heads: int, sp_size: int) -> float:
        return math.ceil(heads / self.ulysses_size(sp_size)) * self.ulysses_size(sp_size) / heads

    def attention(self, group: Group) -> Attention:
        members = self.ulysses_size(len(group.ranks))
        member = group.place % members
        across = replace(group, layout=_joined(group.layout, members), ranks=group.ranks[member::members])
        ring = super().attention(across)
        own = slice(group.place - member, group.place - member + members)
        tokens = [count_tokens(spans) for spans in group.layout[own]]
        return ring if members == 1 else _AllToAll(ring, group.ranks[own], tokens, group.world)

    def traffic(self, sizes: Sizes, sp_size: int) -> tuple[float, float]:
        members = self.ulysses_size(sp_size)
        copies = max(1, members / sizes.kv_heads)  # Of each KV head.
        traded = (members - 1) / members * 6 * (sizes.width + copies * sizes.kv_width)
        return traded, copies * super().traffic(sizes, sp_size // members)[1]

    def buffer_bytes(self, sizes: Sizes, kernel_bytes: float, sp_size: int, ranks: int) -> float:
        # The traded copies of q, the output and their gradients, and a whole KV head however few there are.
        traded = super().buffer_bytes(sizes, kernel_bytes + 4 * sizes.width * sizes.value_bytes, sp_size, ranks)
        return traded + 6 * sizes.value_bytes * sizes.head_size * min(ranks, sizes.heads)


class Usp(Ulysses):
    takes_ulysses_size = True

    def ulysses_size(self, sp_size: int) -> int:
        return math.gcd(sp_size, self._ulysses_limit)


class _AllToAll:
    def __init__(self, inner: Attention, ranks: Sequence[int], tokens: Sequence[int], world: World) -> None:
        """`inner` works on the members' tokens end to end; `ranks[i]` holds `tokens[i]` of them."""
        self._inner, self._ranks, self._tokens, self._world = inner, ranks, list(tokens), world
        self._place = ranks.index(world.rank)

    def _trade(self, outgoing: Sequence[Sequence[Tensor]], incoming: Sequence[Sequence[Tensor]]) -> None:
        """Both hold, for each of several tensors, a part for each member."""
        sends: list[PeerTensor] = []
        receives: list[PeerTensor] = []
        for leaving, arriving in zip(outgoing, incoming, strict=True):
            arriving[self._place].copy_(leaving[self._place])
            others = [place for place in range(len(self._ranks)) if place != self._place]
            sends += [(self._ranks[place], leaving[place].contiguous()) for place in others]
            receives += [(self._ranks[place], arriving[place]) for place in others]
        self._world.exchange(sends, receives).wait()

    def _to_heads(self, *items: tuple[Tensor, Split]) -> list[Tensor]:
        wholes = [t.new_empty(sum(self._tokens), *t[:, split[self._place]].shape[1:]) for t, split in items]
        self._trade([[t[:, heads] for heads in split] for t, split in items], [t.split(self._tokens) for t in wholes])
        return wholes

    def _to_tokens(self, *items: tuple[Tensor, Split]) -> list[Tensor]:
        """Where several members have the same KV head, their gradients add up."""
        own = self._tokens[self._place]
        parts = [[t.new_empty(own, heads.stop - heads.start, t.size(2)) for heads in split] for t, split in items]
        self._trade([tensor.split(self._tokens) for tensor, _ in items], parts)
        results = []
        for (tensor, split), pieces in zip(items, parts, strict=True):
            if sum(piece.size(1) for piece in pieces) == split[-1].stop:
                results.append(torch.cat(pieces, dim=1))
                continue
            total = tensor.new_zeros(own, split[-1].stop, tensor.size(2), dtype=torch.float32)
            for heads, piece in zip(split, pieces, strict=True):
                total[:, heads] += piece
            results.append(total.to(tensor.dtype))
        return results

    def _repeats(self, queries: Split, keys: Split, group: int, device: torch.device) -> Tensor | None:
        """The KV head of each of this rank's query heads, if they do not fall into equal groups as kernels want."""
        mine, first = queries[self._place], keys[self._place].start
        owners = [head // group - first for head in range(mine.start, mine.stop)]
        return None if len({owners.count(owner) for owner in owners}) <= 1 else to_device(torch.tensor(owners), device)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        queries, keys = split_heads(q.size(1), k.size(1), len(self._ranks))
        repeats = self._repeats(queries, keys, q.size(1) // k.size(1), q.device)
        q, k, v = self._to_heads((q, queries), (k, keys), (v, keys))
        if repeats is not None:
            k, v = k[:, repeats], v[:, repeats]
        out, lse = self._inner.forward(q, k, v, scale) if q.size(1) else (q, q)
        return self._to_tokens((out, queries))[0], lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        queries, keys = split_heads(q.size(1), k.size(1), len(self._ranks))
        repeats = self._repeats(queries, keys, q.size(1) // k.size(1), q.device)
        grad, q, out, k, v = self._to_heads((grad, queries), (q, queries), (out, queries), (k, keys), (v, keys))
        if repeats is not None:
            dq, *repeated = self._inner.backward(grad, q, k[:, repeats], v[:, repeats], out, lse, scale)
            zeros = torch.zeros_like(k, dtype=torch.float32)
            dk, dv = (zeros.index_add(1, repeats, tensor.float()).to(k.dtype) for tensor in repeated)
        else:
            dq, dk, dv = self._inner.backward(grad, q, k, v, out, lse, scale) if q.size(1) else (q, k, v)
        dq, dk, dv = self._to_tokens((dq, queries), (dk, keys), (dv, keys))
        return dq, dk, dv
