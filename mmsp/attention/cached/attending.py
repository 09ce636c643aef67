"""Computes attention for new tokens. Their queries visit every rank, and the partial results merge on the owner."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmsp.attention.cached.partials import MaskedAttention, Partial, PickedAttention, merge, without_keys
from mmsp.attention.cached.slots import Slots
from mmsp.attention.kernels.base import Kernel
from mmsp.attention.kernels.masked import MaskedKernel
from mmsp.distributed.device import to_device

_FEWEST_CELLS = 64


class DecodingKernels(NamedTuple):
    pieces: Kernel  # It reads the prompts.
    masked: MaskedKernel  # It reads the answers, a window's far edge, and an indexer's selection.


class SelectedBlocks(NamedTuple):
    """Holds the blocks that an indexer has selected for each query."""

    blocks: Tensor  # [queries, count]. A negative number stands for no block.
    size: int  # The tokens in a block.

    def depths(self) -> Tensor:
        within_block = torch.arange(self.size, device=self.blocks.device)
        return (self.blocks[..., None] * self.size + within_block).flatten(1)


class Queries(NamedTuple):
    """Says where each query of a pass stands. All tensors are [queries, 1]."""

    prompts: Tensor
    lengths: Tensor  # The cached tokens of its prompt.
    places: Tensor  # Its place among the tokens after those.

    @property
    def depths(self) -> Tensor:
        return self.lengths + self.places


class NewAttention:
    """Serves all attention layers in one forward pass, in which each slot reads `count` tokens."""

    def __init__(self, slots: Slots, count: int, kernels: DecodingKernels) -> None:
        cache = slots.cache
        self._slots = slots
        self._cache = cache
        self._count = count
        self._kernels = kernels
        self._device = cache.world.device
        self._peers = [(place, rank) for place, rank in enumerate(cache.ranks) if place != cache.place]
        self._queries_by_owner = [count * slot_count for slot_count in slots.counts]

        prompts = slots.prompts.repeat(count)
        places = (slots.tokens[:, None] + np.arange(count)).ravel()
        table = to_device(torch.from_numpy(np.stack([prompts, cache.lengths[prompts], places])), self._device)
        self._all_queries = Queries(*table[..., None])
        self.local_queries = Queries(*table[:, count * slots.local.start : count * slots.local.stop, None])

        # Layers with the same window share these.
        self._edges: dict[int, PickedAttention | None] = {}
        self._answers: dict[int | None, MaskedAttention] = {}
        self._new_rows: dict[int | None, Tensor] = {}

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
        q = q.to(v.dtype).contiguous()
        all_queries = self._all_gather(q)
        all_selected = selected._replace(blocks=self._all_gather(selected.blocks)) if selected else None
        over_prompts = self._over_prompts(layer, all_queries, scale, window, all_selected)
        wait_for_parts = self._send_to_owners(over_prompts)
        if not len(q):
            wait_for_parts()
            return q
        over_answers = self._over_answers(layer, q, k.to(v.dtype), v, scale, window, selected)
        return merge([*wait_for_parts(), over_answers]).out.to(v.dtype)

    def _send_to_owners(self, partial: Partial) -> Callable[[], list[Partial]]:
        """Starts the exchange of all queries' results. The function that it returns gives all ranks' for this one's."""
        if not self._peers:
            return lambda: [partial]
        # The log-sum-exp travels as one more channel.
        by_owner = torch.cat([partial.out.float(), partial.lse[..., None]], dim=2).split(self._queries_by_owner)
        local_part = by_owner[self._cache.place]
        sends = [(rank, by_owner[place]) for place, rank in self._peers]
        receives = [(rank, torch.empty_like(local_part)) for _, rank in self._peers]
        transfer = self._cache.world.exchange(sends, receives)
        return lambda: [Partial(part[..., :-1], part[..., -1]) for part in (local_part, *transfer.wait())]

    def _all_gather(self, local: Tensor) -> Tensor:
        """Returns the rows of all the group's queries, from those of this rank's."""
        if not self._peers:
            return local
        sends = [(rank, local) for _, rank in self._peers]
        receives = [
            (rank, local.new_empty(self._queries_by_owner[place], *local.shape[1:])) for place, rank in self._peers
        ]
        received = self._cache.world.exchange(sends, receives).wait()
        place = self._cache.place
        return torch.cat([*received[:place], local, *received[place:]])

    def _over_prompts(
        self, layer: Hashable, q: Tensor, scale: float, window: int | None, selected: SelectedBlocks | None
    ) -> Partial:
        """Lets the queries of the whole group attend to this rank's part of the prompts."""
        k, v = self._cache.keys[layer]
        if not len(k) or not len(q):
            return without_keys(q)
        if selected:
            rows, is_held = self._cache.key_places(None).find(self._all_queries.prompts, selected.depths())
            return PickedAttention(self._kernels.masked, rows, is_held)(q, k, v, scale)

        partials = [self._slots.pieces(window, self._count).attend(self._kernels.pieces, q, k, v, scale)]
        if window:
            if window not in self._edges:
                self._edges[window] = self._edge(window)
            if edge := self._edges[window]:
                partials.append(edge(q, k, v, scale))
        return merge(partials)

    def _edge(self, window: int) -> PickedAttention | None:
        """Returns the attention to the keys that leave the window while an answer grows, which no piece can hold."""
        slots = self._slots
        queries = self._all_queries
        stops = np.minimum(self._cache.lengths, slots.lasting_depths(window))
        width = min(window - 1, slots.capacity - 1, int(stops.max()))
        if not width:
            return None
        query_stops = to_device(torch.from_numpy(stops), self._device)[queries.prompts]
        depths = query_stops + torch.arange(-width, 0, device=self._device)
        rows, is_held = self._cache.key_places(window).find(queries.prompts, depths)
        return PickedAttention(self._kernels.masked, rows, is_held & (depths > queries.depths - window))

    def _over_answers(
        self,
        layer: Hashable,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        window: int | None,
        selected: SelectedBlocks | None,
    ) -> Partial:
        """Writes the new keys into their slots, and lets the local queries attend to those of their own."""
        cells = self._slots.cells(window)
        places = self.local_queries.places
        if window not in self._new_rows:
            self._new_rows[window] = self.rows_in_slots(cells, places % cells).flatten()
        all_k = self._slots.buffer((layer, "k"), cells, like=k)
        all_v = self._slots.buffer((layer, "v"), cells, like=v)
        flat_k = all_k.flatten(0, 1).index_copy_(0, self._new_rows[window], k)
        flat_v = all_v.flatten(0, 1).index_copy_(0, self._new_rows[window], v)

        if selected:
            key_places = selected.depths() - self.local_queries.lengths
            visible = (key_places >= 0) & (key_places <= places)
            attention = PickedAttention(self._kernels.masked, self.rows_in_slots(cells, key_places), visible)
            return attention(q, flat_k, flat_v, scale)
        used = min(cells, self._cells_in_use)
        if window not in self._answers:
            self._answers[window] = MaskedAttention(self._kernels.masked, self._visible_cells(cells, used, window))
        return self._answers[window](q, all_k[:, :used], all_v[:, :used], scale)

    def rows_in_slots(self, cells: int, own_cells: Tensor) -> Tensor:
        """Turns [local queries, n] of cells in each query's own slot into rows of a buffer's flattened slots."""
        slots = torch.arange(len(own_cells), device=self._device) // self._count
        return slots[:, None] * cells + own_cells

    @cached_property
    def _cells_in_use(self) -> int:
        """Returns how many of each slot's cells are read. It only ever doubles, so passes have few different shapes."""
        most_tokens = int(self._slots.tokens[self._slots.local].max()) + self._count
        power_of_two = 1 << (most_tokens - 1).bit_length()
        return max(_FEWEST_CELLS, power_of_two)

    def _visible_cells(self, cells: int, used: int, window: int | None) -> Tensor:
        """Returns [local slots, count, used]: whether each query sees the key in each cell of its slot."""
        query_places = self.local_queries.places.view(-1, self._count, 1)
        newest = query_places[:, -1:]
        key_places = newest - (newest - torch.arange(used, device=self._device)) % cells
        visible = (key_places >= 0) & (key_places <= query_places)
        if window:
            visible &= key_places > query_places - window
        return visible
