"""Attention for new tokens. Their queries visit every rank of the group, and the partial results merge on the owner."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmsp.attention.cached.cache import Continuation
from mmsp.attention.online_softmax import Softmax
from mmsp.distributed.device import to_device
from mmsp_models.sizes import tile_rows

_HIDDEN = -1e30  # Finite, since a query may see none of the keys at hand.


class SelectedBlocks(NamedTuple):
    """The blocks that an indexer has selected for each query."""

    blocks: Tensor  # [queries, count]
    size: int
    limit: int  # All blocks are numbered below this.

    def table(self) -> Tensor:
        return self.blocks.new_zeros(len(self.blocks), self.limit, dtype=torch.bool).scatter_(1, self.blocks, True)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    """In fp32, from scaled [batch, queries, heads, size], [batch, KV heads, keys, size] and [batch, queries, keys].

    Plain matmuls, since the attention kernels divide their work by queries, of which there are only a few.
    """
    grouped = q.unflatten(2, (k.size(1), -1)).transpose(1, 2)
    logits = (grouped.flatten(2, 3) @ k.float().mT).unflatten(2, grouped.shape[2:4])
    weights = logits.masked_fill_(~visible[:, None, :, None], _HIDDEN).softmax(4)
    out, lse = (weights.flatten(2, 3) @ v.float()).view(grouped.shape), logits.amax(4) - weights.amax(4).log()
    return out.transpose(1, 2).flatten(2, 3).flatten(0, 1), lse.transpose(1, 2).flatten(2, 3).flatten(0, 1)


class NewAttention:
    """Built for one forward pass, in which each prompt that goes on gets `count` tokens, and used by every layer."""

    def __init__(self, answers: Continuation, count: int) -> None:
        self._answers, self._cache, self._count = answers, answers.cache, count
        cache, live = self._cache, answers.live
        self._sizes = (count * np.bincount(cache.owners[live], minlength=len(cache.ranks))).tolist()  # By owner.
        self._prompts = live.repeat(count)
        depths = (cache.lengths[live, None] + answers.tokens + np.arange(count)).ravel()
        self._queries = to_device(torch.from_numpy(np.stack([self._prompts, depths])), cache.world.device)[..., None]
        own = cache.lengths[answers.local_prompts, None] + np.arange(answers.tokens + count)
        self.new_depths = to_device(torch.from_numpy(own), cache.world.device)  # [own prompts, all new tokens]
        self.deepest = int(cache.lengths.max(initial=0)) + answers.tokens + count
        self._tensor_group = [(place, rank) for place, rank in enumerate(cache.ranks) if place != cache.place]
        self._chunks: dict[int | None, list[tuple[slice, slice]]] = {}

    def __call__(
        self,
        layer: Hashable,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        window: int | None,
        kept: SelectedBlocks | None,
    ) -> Tensor:
        """Tensors are [tokens, heads, size], for this rank's new tokens, of which there may be none."""
        q = q.to(v.dtype).float() * scale
        queries = self._from_all(q)
        all_kept = kept._replace(blocks=self._from_all(kept.blocks)) if kept else None
        out, lse = self._over_prompts(layer, queries, window, all_kept)
        parts = torch.cat([out, lse[..., None]], dim=2).split(self._sizes)
        own = parts[self._cache.place]
        sends = [(rank, parts[place]) for place, rank in self._tensor_group]
        transfer = self._cache.world.exchange(sends, [(rank, torch.empty_like(own)) for _, rank in self._tensor_group])
        softmax, rows = Softmax(q), slice(0, len(q))
        if len(q):
            softmax.merge(rows, *self._over_answers(layer, q, k.to(v.dtype), v, window, kept))
        for part in (own, *transfer.wait()):
            softmax.merge(rows, part[..., :-1], part[..., -1])
        return softmax.result()[0].to(v.dtype)

    def _from_all(self, own: Tensor) -> Tensor:
        own = own.contiguous()
        receives = [(rank, own.new_empty(self._sizes[place], *own.shape[1:])) for place, rank in self._tensor_group]
        parts = self._cache.world.exchange([(rank, own) for _, rank in self._tensor_group], receives).wait()
        return torch.cat([*parts[: self._cache.place], own, *parts[self._cache.place :]])

    def _over_prompts(
        self, layer: Hashable, q: Tensor, window: int | None, kept: SelectedBlocks | None
    ) -> tuple[Tensor, Tensor]:
        (k, v), places, softmax = self._cache.keys[layer], self._cache.key_places(window), Softmax(q)
        if window not in self._chunks:
            size = tile_rows(max(len(q) * q.size(1), k.size(0) * k.size(2)), q.is_cpu)
            chunks = [slice(start, start + size) for start in range(0, k.size(1), size)]
            seen_by = [(places.prompts[0, keys].min(), places.prompts[1, keys].max()) for keys in chunks]
            rows = [slice(*np.searchsorted(self._prompts, prompts).tolist()) for prompts in seen_by]
            self._chunks[window] = [
                (some, keys) for some, keys in zip(rows, chunks, strict=True) if some.stop > some.start
            ]
        table = kept.table() if kept else None
        for some, keys in self._chunks[window]:
            (prompt, depth), (start, stop, key_depth) = self._queries[:, some], places.on_device[:, keys]
            visible = (start <= prompt) & (prompt < stop)
            if window:
                visible &= key_depth > depth - window
            if kept and table is not None:
                visible &= table[some, key_depth // kept.size]
            softmax.merge(some, *_attend(q[None, some], k[None, :, keys], v[None, :, keys], visible[None]))
        return softmax.result()

    def _over_answers(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, window: int | None, kept: SelectedBlocks | None
    ) -> tuple[Tensor, Tensor]:
        q, k, v = (tensor.unflatten(0, (-1, self._count)) for tensor in (q, k, v))
        k, v = (self._answers.extend((layer, name), new.transpose(1, 2), dim=2) for name, new in (("k", k), ("v", v)))
        key_depth, depth = self.new_depths[:, None], self.new_depths[:, -self._count :, None]
        visible = key_depth <= depth
        if window:
            visible &= key_depth > depth - window
        if kept:
            visible &= kept.table().unflatten(0, q.shape[:2]).gather(2, (key_depth // kept.size).expand_as(visible))
        return _attend(q, k, v, visible)
