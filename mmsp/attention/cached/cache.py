"""Holds what one rank keeps of its group's prompts.

Each leaf of the group's trees is a prompt, and prompts are numbered in the order of their leaves. One rank, the
*owner*, runs the model on the new tokens of a prompt's answers. A *depth* counts tokens along a prompt from its start.
"""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from mmsp.distributed.device import to_device
from mmsp.distributed.world import World
from mmsp.sharding.layout import Layout, SegmentLike, token_places, tokens_above

_PROMPT_STRIDE = 2**40  # A prompt's number times this, plus a depth, names a token.


class RowSegment(SegmentLike, Protocol):
    @property
    def answer(self) -> int | None:
        """A prompt is the only stream of its row, so in a leaf this is the row's number in the batch."""


class KeyPlaces:
    """Describes those of a rank's tokens that an answer can still attend to. They are the rows of the cached keys."""

    def __init__(self, tokens: np.ndarray, prompts: np.ndarray, depths: np.ndarray, device: torch.device) -> None:
        self.tokens = tokens  # Their places among all of the rank's tokens.
        self.prompts = prompts  # [rows, 2]: the start and the stop of the range of prompts that hold the token.
        self.depths = depths
        self._device = device

    def __len__(self) -> int:
        return len(self.tokens)

    def changes_prompts(self) -> np.ndarray:
        """Returns whether each row is the first, or is held by other prompts than the row before it."""
        return np.count_nonzero(np.diff(self.prompts, axis=0, prepend=-1), axis=1) > 0

    def find(self, prompts: Tensor, depths: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the row of the token at each depth of each prompt, and whether this rank has that token at all."""
        starts, stops, first_rows = self._runs
        names = prompts * _PROMPT_STRIDE + depths
        runs = torch.searchsorted(starts, names, right=True) - 1
        return first_rows[runs] + names - starts[runs], names < stops[runs]

    @cached_property
    def _runs(self) -> Tensor:
        """Returns [3, runs]: the sorted ranges of names that lie in consecutive rows, and the first row of each."""
        starts_run = self.changes_prompts() | (np.diff(self.depths, prepend=-2) != 1)
        first_rows = np.flatnonzero(starts_run).tolist()
        runs = [(-_PROMPT_STRIDE, -_PROMPT_STRIDE, 0)]  # An empty run comes before every name.
        for first_row, stop_row in zip(first_rows, [*first_rows[1:], len(self)], strict=True):
            for prompt in range(*self.prompts[first_row]):
                start = prompt * _PROMPT_STRIDE + int(self.depths[first_row])
                runs.append((start, start + stop_row - first_row, first_row))
        return to_device(torch.tensor(sorted(runs)).T.contiguous(), self._device)


class PromptCache:
    """Holds a rank's part of the prompts. One forward pass over them fills it, and it does not change afterwards."""

    def __init__(self, segments: Sequence[RowSegment], layout: Layout, ranks: Sequence[int], world: World) -> None:
        self.ranks = ranks
        self.world = world
        self.place = ranks.index(world.rank)
        self._segments = segments
        self._spans = layout[self.place]

        parents = {segment.parent for segment in segments}
        self.leaves = [number for number in range(len(segments)) if number not in parents]
        self.rows = [segments[leaf].answer or 0 for leaf in self.leaves]
        prompts = len(self.leaves)
        self.owners = np.arange(prompts) * len(ranks) // max(1, prompts)  # They are places in the group.
        # A token's depth is its place in the stream plus its segment's shift.
        above = tokens_above(segments)
        self._depth_shifts = [tokens - segment.start for tokens, segment in zip(above, segments, strict=True)]
        self.lengths = np.array(
            [segments[leaf].stop + self._depth_shifts[leaf] for leaf in self.leaves], dtype=np.int64
        )

        self.keys: dict[Hashable, tuple[Tensor, Tensor]] = {}  # Each layer's keys and values: [rows, KV heads, size].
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

    def _prompts_by_segment(self) -> np.ndarray:
        """Returns [segments, 2]: the start and the stop of the prompts that hold each segment.

        Segments are in depth-first order, so the leaves below one are a range.
        """
        numbers = np.arange(len(self._segments))
        starts = np.searchsorted(self.leaves, numbers)
        stops = np.searchsorted(self.leaves, numbers, side="right")
        for number in reversed(range(len(self._segments))):
            parent = self._segments[number].parent
            if parent is not None:
                stops[parent] = max(stops[parent], stops[number])
        return np.stack([starts, stops], axis=1)

    def _find_places(self, window: int | None) -> KeyPlaces:
        prompts = self._prompts_by_segment()
        span_segments = np.array([span.segment for span in self._spans], dtype=np.int64)
        segments = span_segments.repeat([span.length for span in self._spans])  # One for each local token.
        depths = token_places(self._spans) + np.array(self._depth_shifts, dtype=np.int64)[segments]

        tokens = np.arange(len(segments))
        if window:
            # The shortest prompt that holds a token is the last whose window leaves it behind.
            shortest = np.array([self.lengths[start:stop].min() for start, stop in prompts])
            tokens = np.flatnonzero(depths > shortest[segments] - window)
        return KeyPlaces(tokens, prompts[segments[tokens]], depths[tokens], self.world.device)
