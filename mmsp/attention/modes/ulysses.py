"""Implements Ulysses, in which ranks trade their tokens of all heads for all tokens of some heads, and USP.

USP runs a ring across several Ulysses groups. Heads may split unevenly, or not reach every rank. A KV head goes to each
rank that has one of its query heads.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, pairwise

import torch
from torch import Tensor

from mmsp.attention.kernels.base import Gradients
from mmsp.attention.modes.base import Attention, Group
from mmsp.attention.modes.ring import ZigzagRing
from mmsp.distributed.device import to_device
from mmsp.distributed.world import PeerTensor, World
from mmsp.planning.inputs import Sizes
from mmsp.sharding.layout import Layout, SegmentLike, count_tokens, divide

Split = Sequence[slice]  # The heads of each member of a Ulysses group.


def split_heads(heads: int, kv_heads: int, members: int) -> tuple[Split, Split]:
    """Returns each member's query heads, and the KV heads that those use."""
    heads_per_kv_head = heads // kv_heads
    boundaries = [heads * member // members for member in range(members + 1)]
    query_split = []
    kv_split = []
    for start, stop in pairwise(boundaries):
        query_split.append(slice(start, stop))
        if start == stop:
            kv_split.append(slice(0, 0))
        else:
            kv_split.append(slice(start // heads_per_kv_head, (stop - 1) // heads_per_kv_head + 1))
    return query_split, kv_split


def _count(heads: slice) -> int:
    return heads.stop - heads.start


def _joined(layout: Layout, members: int) -> Layout:
    """Returns the spans of each Ulysses group, which are those of its members end to end."""
    return tuple(tuple(chain(*layout[first : first + members])) for first in range(0, len(layout), members))


class Ulysses(ZigzagRing):
    overlaps = False
    narrows_queries = False
    serves_selection = False
    keeps_short_samples_whole = False

    def ulysses_size(self, sp_size: int) -> int:
        return sp_size

    def deal(
        self, segments: Sequence[SegmentLike], sp_size: int, token_cost: float = 0, limit: float = math.inf
    ) -> Layout:
        members = self.ulysses_size(sp_size)
        ring_layout = super().deal(segments, sp_size // members, token_cost, members * limit)
        return tuple(part for spans in ring_layout for part in divide(spans, members))

    def pairs(self, segments: Sequence[SegmentLike], layout: Layout, heads: int) -> list[float]:
        members = self.ulysses_size(len(layout))
        query_split, _ = split_heads(heads, heads, members)
        shares = [_count(member_heads) / heads for member_heads in query_split]
        group_pairs = super().pairs(segments, _joined(layout, members), heads)
        return [pairs * share for pairs in group_pairs for share in shares]

    def imbalance(self, heads: int, sp_size: int) -> float:
        members = self.ulysses_size(sp_size)
        most_heads = math.ceil(heads / members)
        return most_heads * members / heads

    def attention(self, group: Group) -> Attention:
        members = self.ulysses_size(len(group.ranks))
        member = group.place % members
        # The ring joins the ranks that have the same heads, one from each Ulysses group.
        ring_group = replace(group, layout=_joined(group.layout, members), ranks=group.ranks[member::members])
        ring = super().attention(ring_group)
        if members == 1:
            return ring
        first_member = group.place - member
        places = slice(first_member, first_member + members)
        tokens = [count_tokens(spans) for spans in group.layout[places]]
        return _AllToAll(ring, group.ranks[places], tokens, group.world)

    def traffic(self, sizes: Sizes, sp_size: int) -> tuple[float, float]:
        members = self.ulysses_size(sp_size)
        kv_head_copies = max(1, members / sizes.kv_heads)
        remote_share = (members - 1) / members
        # Six tensors of each width travel: q and the output, or k and v, in both passes, and their gradients.
        all_to_all_values = remote_share * 6 * (sizes.width + kv_head_copies * sizes.kv_width)
        _, ring_values = super().traffic(sizes, sp_size // members)
        return all_to_all_values, kv_head_copies * ring_values

    def buffer_bytes(self, sizes: Sizes, kernel_bytes: float, sp_size: int, ranks: int) -> float:
        query_side = 4 * sizes.width * sizes.value_bytes  # The traded copies of q, the output and their gradients.
        # A member holds a whole KV head, however few there are.
        key_side = 6 * sizes.value_bytes * sizes.head_size * min(ranks, sizes.heads)
        return super().buffer_bytes(sizes, kernel_bytes + query_side, sp_size, ranks) + key_side


class Usp(Ulysses):
    takes_ulysses_size = True

    def ulysses_size(self, sp_size: int) -> int:
        return math.gcd(sp_size, self._ulysses_limit)


def _join_heads(parts: Sequence[Tensor], split: Split) -> Tensor:
    """Joins the members' heads. Where several members have the same KV head, their gradients add up in fp32."""
    heads = split[-1].stop
    if sum(_count(member_heads) for member_heads in split) == heads:
        return torch.cat(list(parts), dim=1)
    tokens, _, head_size = parts[0].shape
    total = parts[0].new_zeros(tokens, heads, head_size, dtype=torch.float32)
    for member_heads, part in zip(split, parts, strict=True):
        total[:, member_heads] += part
    return total.to(parts[0].dtype)


class _AllToAll:
    """Wraps an attention that works on all members' tokens end to end. `ranks[i]` holds `tokens[i]` of them."""

    def __init__(self, inner: Attention, ranks: Sequence[int], tokens: Sequence[int], world: World) -> None:
        self._inner = inner
        self._ranks = ranks
        self._tokens = list(tokens)
        self._world = world
        self._place = ranks.index(world.rank)

    def _trade(self, outgoing: Sequence[Sequence[Tensor]], incoming: Sequence[Sequence[Tensor]]) -> None:
        """Runs an all-to-all of several tensors at once. Both arguments hold each tensor's part for each member."""
        sends: list[PeerTensor] = []
        receives: list[PeerTensor] = []
        for leaving, arriving in zip(outgoing, incoming, strict=True):
            arriving[self._place].copy_(leaving[self._place])
            for place, rank in enumerate(self._ranks):
                if place != self._place:
                    sends.append((rank, leaving[place].contiguous()))
                    receives.append((rank, arriving[place]))
        self._world.exchange(sends, receives).wait()

    def _to_heads(self, *items: tuple[Tensor, Split]) -> list[Tensor]:
        """Turns each [local tokens, all heads, size] into [all tokens, local heads, size]."""
        results = []
        outgoing = []
        for tensor, split in items:
            results.append(tensor.new_empty(sum(self._tokens), _count(split[self._place]), tensor.size(2)))
            outgoing.append([tensor[:, heads] for heads in split])
        self._trade(outgoing, incoming=[result.split(self._tokens) for result in results])
        return results

    def _to_tokens(self, *items: tuple[Tensor, Split]) -> list[Tensor]:
        """Turns each [all tokens, local heads, size] into [local tokens, all heads, size]."""
        local_tokens = self._tokens[self._place]
        outgoing = []
        incoming = []
        for tensor, split in items:
            outgoing.append(tensor.split(self._tokens))
            incoming.append([tensor.new_empty(local_tokens, _count(heads), tensor.size(2)) for heads in split])
        self._trade(outgoing, incoming)
        return [_join_heads(parts, split) for parts, (_, split) in zip(incoming, items, strict=True)]

    def _divide_heads(self, q: Tensor, k: Tensor) -> tuple[Split, Split, Tensor | None]:
        """Returns the members' query heads, their KV heads, and an index that repeats the local KV heads, or None.

        Kernels want equally many query heads for each KV head. Where that is not so, the index gives each query head
        its own.
        """
        query_split, kv_split = split_heads(q.size(1), k.size(1), len(self._ranks))
        heads_per_kv_head = q.size(1) // k.size(1)
        local_heads = range(q.size(1))[query_split[self._place]]
        first_kv_head = kv_split[self._place].start
        kv_heads = [head // heads_per_kv_head - first_kv_head for head in local_heads]
        group_sizes = set(Counter(kv_heads).values())
        repeats = to_device(torch.tensor(kv_heads), q.device) if len(group_sizes) > 1 else None
        return query_split, kv_split, repeats

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        query_split, kv_split, repeats = self._divide_heads(q, k)
        q, k, v = self._to_heads((q, query_split), (k, kv_split), (v, kv_split))
        if repeats is not None:
            k = k[:, repeats]
            v = v[:, repeats]
        if q.size(1):
            out, lse = self._inner.forward(q, k, v, scale)
        else:
            out, lse = q, q  # This member has no head, so both are empty.
        (out,) = self._to_tokens((out, query_split))
        return out, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        query_split, kv_split, repeats = self._divide_heads(q, k)
        grad, q, out, k, v = self._to_heads(
            (grad, query_split), (q, query_split), (out, query_split), (k, kv_split), (v, kv_split)
        )
        if not q.size(1):
            dq, dk, dv = q, k, v  # This member has no head, so all are empty.
        elif repeats is None:
            dq, dk, dv = self._inner.backward(grad, q, k, v, out, lse, scale)
        else:
            dq, dk, dv = self._inner.backward(grad, q, k[:, repeats], v[:, repeats], out, lse, scale)
            zeros = torch.zeros_like(k, dtype=torch.float32)
            dk = zeros.index_add(1, repeats, dk.float()).to(k.dtype)
            dv = zeros.index_add(1, repeats, dv.float()).to(k.dtype)
        dq, dk, dv = self._to_tokens((dq, query_split), (dk, kv_split), (dv, kv_split))
        return dq, dk, dv
