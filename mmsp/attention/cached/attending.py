"""Computes attention for new tokens. Their queries visit every rank, and the partial results merge on the owner."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmsp.attention.cached.cache import Continuation, KeyPlaces
from mmsp.attention.online_softmax import Softmax
from mmsp.distributed.device import to_device
from mmsp_models.sizes import tile_rows

_MASKED = -1e30  # It is finite, since a query may see none of the keys at hand.


class SelectedBlocks(NamedTuple):
    """Holds the blocks that an indexer has selected for each query."""

    blocks: Tensor  # [queries, count]
    size: int  # The tokens in a block.
    limit: int  # All blocks are numbered below this.

    def mask(self) -> Tensor:
        """Returns [queries, limit]: whether each query has selected each block."""
        mask = self.blocks.new_zeros(len(self.blocks), self.limit, dtype=torch.bool)
        return mask.scatter_(1, self.blocks, True)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the fp32 output, [batch * queries, heads, size], and its log-sum-exp.

    `q` is [batch, queries, heads, size] and already scaled, `k` and `v` are [batch, KV heads, keys, size], and
    `visible` is [batch, queries, keys]. It uses plain matmuls, since the attention kernels divide their work by
    queries, of which there are only a few.
    """
    grouped = q.unflatten(2, (k.size(1), -1)).transpose(1, 2)  # [batch, KV heads, queries, heads of each, size]
    logits = (grouped.flatten(2, 3) @ k.float().mT).unflatten(2, grouped.shape[2:4])
    weights = logits.masked_fill_(~visible[:, None, :, None], _MASKED).softmax(4)
    out = (weights.flatten(2, 3) @ v.float()).view(grouped.shape)
    lse = logits.amax(4) - weights.amax(4).log()

    def by_query(tensor: Tensor) -> Tensor:
        return tensor.transpose(1, 2).flatten(2, 3).flatten(0, 1)

    return by_query(out), by_query(lse)


class NewAttention:
    """Serves all attention layers in one forward pass, in which each prompt that goes on gets `count` tokens."""

    def __init__(self, answers: Continuation, count: int) -> None:
        cache = answers.cache
        device = cache.world.device
        self._answers = answers
        self._cache = cache
        self._count = count
        self._peers = [(place, rank) for place, rank in enumerate(cache.ranks) if place != cache.place]

        # These describe the queries of the whole group, which are in the order of their owners.
        prompts_by_owner = np.bincount(cache.owners[answers.live], minlength=len(cache.ranks))
        self._queries_by_owner = (count * prompts_by_owner).tolist()
        self._query_prompts = answers.live.repeat(count)
        query_depths = (cache.lengths[answers.live, None] + answers.tokens + np.arange(count)).ravel()
        prompts_and_depths = np.stack([self._query_prompts, query_depths])
        self._prompts_and_depths = to_device(torch.from_numpy(prompts_and_depths), device)[..., None]

        new_depths = cache.lengths[answers.local_prompts, None] + np.arange(answers.tokens + count)
        self.new_depths = to_device(torch.from_numpy(new_depths), device)  # [local prompts, all new tokens]
        self.deepest = int(cache.lengths.max(initial=0)) + answers.tokens + count
        self._tiles_by_window: dict[int | None, list[tuple[slice, slice]]] = {}

    def __call__(
        self,
        layer: Hashable,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        window: int | None,
        selected: SelectedBlocks | None,
    ) -> Tensor:
        """Returns the output for this rank's new tokens, if it has any. Tensors are [tokens, heads, size]."""
        q = q.to(v.dtype).float() * scale
        all_queries = self._all_gather(q)
        all_selected = selected._replace(blocks=self._all_gather(selected.blocks)) if selected else None
        out, lse = self._over_prompts(layer, all_queries, window, all_selected)

        # Each owner gets its queries' partial results, with the log-sum-exp as one more channel.
        by_owner = torch.cat([out, lse[..., None]], dim=2).split(self._queries_by_owner)
        local_part = by_owner[self._cache.place]
        sends = [(rank, by_owner[place]) for place, rank in self._peers]
        receives = [(rank, torch.empty_like(local_part)) for _, rank in self._peers]
        transfer = self._cache.world.exchange(sends, receives)

        softmax = Softmax(q)
        all_rows = slice(0, len(q))
        if len(q):
            softmax.merge(all_rows, *self._over_answers(layer, q, k.to(v.dtype), v, window, selected))
        for part in (local_part, *transfer.wait()):
            softmax.merge(all_rows, out=part[..., :-1], lse=part[..., -1])
        merged, _ = softmax.result()
        return merged.to(v.dtype)

    def _all_gather(self, local: Tensor) -> Tensor:
        """Returns the rows of all the group's queries, from those of this rank's."""
        local = local.contiguous()
        sends = [(rank, local) for _, rank in self._peers]
        receives = [
            (rank, local.new_empty(self._queries_by_owner[place], *local.shape[1:])) for place, rank in self._peers
        ]
        received = self._cache.world.exchange(sends, receives).wait()
        place = self._cache.place
        return torch.cat([*received[:place], local, *received[place:]])

    def _prompt_tiles(self, q: Tensor, k: Tensor, places: KeyPlaces) -> list[tuple[slice, slice]]:
        """Cuts the cached keys into tiles, and returns each after the queries whose prompts hold any of its keys."""
        kv_heads, key_count, head_size = k.shape
        logits_per_key = len(q) * q.size(1)
        tile_size = tile_rows(max(logits_per_key, kv_heads * head_size), q.is_cpu)
        prompt_starts, prompt_stops = places.prompts
        tiles = []
        for start in range(0, key_count, tile_size):
            keys = slice(start, start + tile_size)
            prompt_bounds = prompt_starts[keys].min(), prompt_stops[keys].max()
            first_query, stop_query = np.searchsorted(self._query_prompts, prompt_bounds).tolist()
            if first_query < stop_query:
                tiles.append((slice(first_query, stop_query), keys))
        return tiles

    def _over_prompts(
        self, layer: Hashable, q: Tensor, window: int | None, selected: SelectedBlocks | None
    ) -> tuple[Tensor, Tensor]:
        """Lets the queries of the whole group attend to this rank's part of the prompts."""
        k, v = self._cache.keys[layer]
        places = self._cache.key_places(window)
        if window not in self._tiles_by_window:
            self._tiles_by_window[window] = self._prompt_tiles(q, k, places)
        is_selected = selected.mask() if selected else None

        softmax = Softmax(q)
        for queries, keys in self._tiles_by_window[window]:
            prompt, query_depth = self._prompts_and_depths[:, queries]
            prompt_start, prompt_stop, key_depth = places.on_device[:, keys]
            visible = (prompt_start <= prompt) & (prompt < prompt_stop)
            if window:
                visible &= key_depth > query_depth - window
            if selected and is_selected is not None:
                visible &= is_selected[queries, key_depth // selected.size]
            softmax.merge(queries, *_attend(q[None, queries], k[None, :, keys], v[None, :, keys], visible[None]))
        return softmax.result()

    def _over_answers(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, window: int | None, selected: SelectedBlocks | None
    ) -> tuple[Tensor, Tensor]:
        """Appends the new keys to those of the local answers, and lets the local queries attend to them all."""
        q, k, v = (tensor.unflatten(0, (-1, self._count)) for tensor in (q, k, v))
        k = self._answers.extend((layer, "k"), k.transpose(1, 2), dim=2)
        v = self._answers.extend((layer, "v"), v.transpose(1, 2), dim=2)
        key_depth = self.new_depths[:, None]
        query_depth = self.new_depths[:, -self._count :, None]
        visible = key_depth <= query_depth
        if window:
            visible &= key_depth > query_depth - window
        if selected:
            key_blocks = (key_depth // selected.size).expand_as(visible)
            visible &= selected.mask().unflatten(0, q.shape[:2]).gather(2, key_blocks)
        return _attend(q, k, v, visible)
