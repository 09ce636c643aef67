"""Holds what one rank keeps of its group's prompts, and of the answers that continue them.

Each leaf of the group's trees is a prompt, and prompts are numbered in the order of their leaves. One rank, the
*owner*, runs the model on a prompt's new tokens. A *depth* counts tokens along a prompt from its start.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmsp.distributed.device import to_device
from mmsp.distributed.world import World
from mmsp.sharding.layout import Layout, SegmentLike, token_places, tokens_above


class KeyPlaces(NamedTuple):
    """Describes those of a rank's tokens that an answer can still attend to."""

    rows: np.ndarray
    prompts: np.ndarray  # [2, tokens]: the start and the stop of the range of prompts that hold the token.
    on_device: Tensor  # [3, tokens]: that start, that stop, and the token's depth.


class PromptCache:
    """Holds a rank's part of the prompts. One forward pass over them fills it, and it does not change afterwards."""

    def __init__(self, segments: Sequence[SegmentLike], layout: Layout, ranks: Sequence[int], world: World) -> None:
        self.ranks = ranks
        self.world = world
        self.place = ranks.index(world.rank)
        self._segments = segments
        self._spans = layout[self.place]

        parents = {segment.parent for segment in segments}
        self.leaves = [number for number in range(len(segments)) if number not in parents]
        prompts = len(self.leaves)
        self.owners = np.arange(prompts) * len(ranks) // max(1, prompts)  # They are places in the group.
        # A token's depth is its place in the stream plus its segment's shift.
        above = tokens_above(segments)
        self._depth_shifts = [tokens - segment.start for tokens, segment in zip(above, segments, strict=True)]
        self.lengths = np.array(
            [segments[leaf].stop + self._depth_shifts[leaf] for leaf in self.leaves], dtype=np.int64
        )

        self.keys: dict[Hashable, tuple[Tensor, Tensor]] = {}  # Each layer's keys and values: [KV heads, tokens, size].
        self.block_keys: dict[Hashable, Tensor] = {}  # Each indexer's pooled keys, for the prompts that this rank owns.
        self.states: dict[Hashable, Tensor] = {}  # All other tensors, with one row for each of those prompts.
        self._places: dict[int | None, KeyPlaces] = {}

    @property
    def nbytes(self) -> int:
        keys = (tensor for pair in self.keys.values() for tensor in pair)
        return sum(tensor.nbytes for tensor in (*keys, *self.block_keys.values(), *self.states.values()))

    def key_places(self, window: int | None) -> KeyPlaces:
        if window not in self._places:
            self._places[window] = self._find_places(window)
        return self._places[window]

    def _prompts_by_segment(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the start and the stop of the prompts that hold each segment.

        Segments are in depth-first order, so the leaves below one are a range.
        """
        numbers = np.arange(len(self._segments))
        starts = np.searchsorted(self.leaves, numbers)
        stops = np.searchsorted(self.leaves, numbers, side="right")
        for number in reversed(range(len(self._segments))):
            parent = self._segments[number].parent
            if parent is not None:
                stops[parent] = max(stops[parent], stops[number])
        return starts, stops

    def _find_places(self, window: int | None) -> KeyPlaces:
        starts, stops = self._prompts_by_segment()
        span_segments = np.array([span.segment for span in self._spans], dtype=np.int64)
        segments = span_segments.repeat([span.length for span in self._spans])  # One for each local token.
        depths = token_places(self._spans) + np.array(self._depth_shifts, dtype=np.int64)[segments]

        rows = np.arange(len(segments))
        if window:
            # The shortest prompt that holds a token is the last whose window leaves it behind.
            shortest = np.array([self.lengths[start:stop].min() for start, stop in zip(starts, stops, strict=True)])
            rows = np.flatnonzero(depths > shortest[segments] - window)
        table = np.stack([starts[segments[rows]], stops[segments[rows]], depths[rows]])
        return KeyPlaces(rows, prompts=table[:2], on_device=to_device(torch.from_numpy(table), self.world.device))


class Continuation:
    """Holds the new tokens of a cache's prompts. All that are still going on have equally many."""

    def __init__(self, cache: PromptCache) -> None:
        self.cache = cache
        self.tokens = 0
        self.live = np.arange(len(cache.leaves))  # The prompts that are still going on.
        # Each state has one row for each of `local_prompts`. States are replaced, and never written to.
        self.states = dict(cache.states)

    @property
    def local_prompts(self) -> np.ndarray:
        """Returns the live prompts that this rank owns."""
        return self.live[self.cache.owners[self.live] == self.cache.place]

    def keep(self, prompts: Sequence[int]) -> None:
        """Ends the answers of all but these prompts, and drops their states."""
        stays = np.isin(self.local_prompts, prompts)
        self.live = self.live[np.isin(self.live, prompts)]
        if not stays.all():
            rows = torch.from_numpy(np.flatnonzero(stays))
            self.states = {key: state[to_device(rows, state.device)] for key, state in self.states.items()}

    def extend(self, key: Hashable, new: Tensor, dim: int = 1) -> Tensor:
        """Appends to a state that grows with the new tokens, and returns the whole state."""
        self.states[key] = torch.cat([self.states[key], new], dim) if key in self.states else new
        return self.states[key]

    def slide(self, key: Hashable, new: Tensor) -> Tensor:
        """Returns the last few tokens that a state holds, followed by `new`. The state keeps its length."""
        joined = torch.cat([self.states[key], new], 1)
        self.states[key] = joined[:, new.size(1) :]
        return joined
