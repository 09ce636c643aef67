"""What one rank keeps of its group's prompts, and of the answers that continue them.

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
    """For those of a rank's tokens that an answer can still attend to."""

    rows: np.ndarray
    prompts: np.ndarray  # [2, tokens]: the start and the stop of the range of prompts that hold the token.
    on_device: Tensor  # [3, tokens]: those two, and its depth.


class PromptCache:
    """It is filled by one forward pass over the prompts, and does not change afterwards."""

    def __init__(self, segments: Sequence[SegmentLike], layout: Layout, ranks: Sequence[int], world: World) -> None:
        self.ranks, self.world, self.place = ranks, world, ranks.index(world.rank)
        self._segments, self._spans = segments, layout[self.place]
        self.leaves = sorted(set(range(len(segments))) - {segment.parent for segment in segments})
        self.owners = np.arange(len(self.leaves)) * len(ranks) // max(1, len(self.leaves))  # As places in the group.
        above = tokens_above(segments)
        self._depth_shifts = [tokens - segment.start for tokens, segment in zip(above, segments, strict=True)]
        self.lengths = np.array([segments[n].stop + self._depth_shifts[n] for n in self.leaves], dtype=np.int64)
        self.keys: dict[Hashable, tuple[Tensor, Tensor]] = {}  # A layer's keys and values: [KV heads, tokens, size].
        self.block_keys: dict[Hashable, Tensor] = {}  # An indexer's, for the prompts that this rank owns.
        self.states: dict[Hashable, Tensor] = {}  # All else, with one row for each of those prompts.
        self._places: dict[int | None, KeyPlaces] = {}

    @property
    def nbytes(self) -> int:
        keys = (tensor for pair in self.keys.values() for tensor in pair)
        return sum(tensor.nbytes for tensor in (*keys, *self.block_keys.values(), *self.states.values()))

    def key_places(self, window: int | None) -> KeyPlaces:
        if window not in self._places:
            self._places[window] = self._find_places(window)
        return self._places[window]

    def _find_places(self, window: int | None) -> KeyPlaces:
        # Segments are in depth-first order, so the leaves below one are a range.
        numbers = np.arange(len(self._segments))
        starts, stops = np.searchsorted(self.leaves, numbers), np.searchsorted(self.leaves, numbers, side="right")
        for number in reversed(range(len(self._segments))):
            if (parent := self._segments[number].parent) is not None:
                stops[parent] = max(stops[parent], stops[number])
        shortest = [self.lengths[start:stop].min() for start, stop in zip(starts, stops, strict=True)]
        by_segment = np.array([starts, stops, self._depth_shifts, shortest], dtype=np.int64)
        segments = np.array([span.segment for span in self._spans], dtype=np.int64)
        by_token = by_segment[:, segments.repeat([span.stop - span.start for span in self._spans])]
        by_token[2] += token_places(self._spans)
        rows = np.flatnonzero(by_token[2] > by_token[3] - window) if window else np.arange(by_token.shape[1])
        kept = np.ascontiguousarray(by_token[:3, rows])
        return KeyPlaces(rows, kept[:2], to_device(torch.from_numpy(kept), self.world.device))


class Continuation:
    """The new tokens of a cache's prompts. All that are still going on have equally many."""

    def __init__(self, cache: PromptCache) -> None:
        self.cache, self.tokens = cache, 0
        self.live = np.arange(len(cache.leaves))
        self.states = dict(
            cache.states
        )  # With one row for each of `local_prompts`. They are replaced, and never written to.

    @property
    def local_prompts(self) -> np.ndarray:
        return self.live[self.cache.owners[self.live] == self.cache.place]

    def keep(self, prompts: Sequence[int]) -> None:
        """Ends all others."""
        stays, self.live = np.isin(self.local_prompts, prompts), self.live[np.isin(self.live, prompts)]
        if not stays.all():
            rows = torch.from_numpy(np.flatnonzero(stays))
            self.states = {key: state[to_device(rows, state.device)] for key, state in self.states.items()}

    def extend(self, key: Hashable, new: Tensor, dim: int = 1) -> Tensor:
        """Appends to a state that grows with the new tokens."""
        self.states[key] = torch.cat([self.states[key], new], dim) if key in self.states else new
        return self.states[key]

    def slide(self, key: Hashable, new: Tensor) -> Tensor:
        """The last few tokens that a state holds, and then `new`. The state keeps its length."""
        joined = torch.cat([self.states[key], new], 1)
        self.states[key] = joined[:, new.size(1) :]
        return joined
