"""Holds the answers that a group is generating, each in a *slot* on its prompt's owner.

A slot's memory is allocated once. When its answer ends, a waiting answer takes it over. A slot that stays idle is still
computed, so that every pass has the same shapes.
"""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from mmsp.attention.cached.cache import PromptCache
from mmsp.attention.cached.pieces import Pieces


class Slots:
    """Slots are numbered across the group, in the order of their ranks. All its ranks make the same calls."""

    def __init__(self, cache: PromptCache, counts: Sequence[int], capacity: int, most_at_once: int) -> None:
        """`counts` are the slots of each rank of the group.

        A slot reads up to `capacity` tokens after the cached ones, and up to `most_at_once` of them in one pass.
        """
        self.cache = cache
        self.counts = counts
        self.capacity = capacity
        self._most_at_once = most_at_once
        first_local = sum(counts[: cache.place])
        self.local = slice(first_local, first_local + counts[cache.place])

        self.prompts = np.zeros(sum(counts), dtype=np.int64)
        self.tokens = np.zeros(sum(counts), dtype=np.int64)  # The tokens that each slot has read.
        self._is_live = np.zeros(sum(counts), dtype=bool)

        # A state starts as a copy of its prompt's, and a buffer starts empty. Both have a row for each local slot.
        self.states = {key: state.new_zeros(len(self), *state.shape[1:]) for key, state in cache.states.items()}
        self._buffers: dict[Hashable, Tensor] = {}
        self._pieces: dict[tuple[int | None, int], Pieces] = {}
        self._aimed: set[Pieces] = set()

    def __len__(self) -> int:
        """Returns the number of this rank's slots."""
        return self.counts[self.cache.place]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.states.values(), *self._buffers.values()))

    def start(self, slot: int, prompt: int) -> None:
        """Starts an answer to the prompt. The keys of the slot's earlier answer stay, and are masked."""
        self.prompts[slot] = prompt
        self._is_live[slot] = True
        self._aimed.clear()
        if self.local.start <= slot < self.local.stop:
            first_owned = int(np.searchsorted(self.cache.owners, self.cache.place))
            for key, state in self.states.items():
                state[slot - self.local.start].copy_(self.cache.states[key][prompt - first_owned])

    def end(self, slot: int) -> None:
        self.tokens[slot] = 0
        self._is_live[slot] = False
        self._aimed.clear()

    def advance(self, count: int) -> None:
        """Notes that a pass has read `count` tokens in each live slot."""
        self.tokens[self._is_live] += count

    def cells(self, window: int | None) -> int:
        """Returns how many keys a slot keeps in a layer. Beyond that, a new key replaces the oldest."""
        return min(self.capacity, window + self._most_at_once - 1) if window else self.capacity

    def buffer(self, key: Hashable, cells: int, like: Tensor) -> Tensor:
        """Returns [local slots, cells, ...], whose cells are like the rows of `like`."""
        if key not in self._buffers:
            self._buffers[key] = like.new_zeros(len(self), cells, *like.shape[1:])
        return self._buffers[key]

    def slide(self, key: Hashable, new: Tensor) -> Tensor:
        """Returns the last few tokens that a state holds, followed by `new`. The state then holds the last of these."""
        joined = torch.cat([self.states[key], new], 1)
        self.states[key].copy_(joined[:, new.size(1) :])
        return joined

    def lasting_depths(self, window: int | None) -> np.ndarray:
        """Returns, for each prompt, the first depth that even the last token of an answer sees."""
        if not window:
            return np.zeros_like(self.cache.lengths)
        return np.maximum(0, self.cache.lengths + self.capacity - window)

    def pieces(self, window: int | None, count: int) -> Pieces:
        """Returns the pieces of the prompts' lasting keys, for a pass that reads `count` tokens in each slot."""
        if (window, count) not in self._pieces:
            places = self.cache.key_places(window)
            queries = count * len(self.prompts)
            self._pieces[window, count] = Pieces(places, self.lasting_depths(window), queries, self.cache.world.device)
        pieces = self._pieces[window, count]
        if pieces not in self._aimed:
            pieces.aim(self.prompts.repeat(count), self._is_live.repeat(count))
            self._aimed.add(pieces)
        return pieces
