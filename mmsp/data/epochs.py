"""Decides which rows make each step's global batch. It depends on nothing about the ranks."""

import bisect
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

Bundle = Sequence[int]  # These rows go into one step together.
_PACKING_WINDOW = 2000


def bundle_by_media(prefix_keys: Sequence[str]) -> list[Bundle]:
    groups: dict[str | int, list[int]] = {}
    for row, prefix_key in enumerate(prefix_keys):
        groups.setdefault(prefix_key or row, []).append(row)
    return list(groups.values())


def bundle_into_packs(bundles: Sequence[Bundle], lengths: np.ndarray, cutoff: int) -> list[Bundle]:
    """Puts the longest bundle first, each into the fullest pack with room. It takes a window at a time, to be quick."""
    packs: list[list[int]] = []
    for start in range(0, len(bundles), _PACKING_WINDOW):
        window = bundles[start : start + _PACKING_WINDOW]
        sized = [(int(lengths[list(rows)].sum()), rows) for rows in window]
        rooms: list[tuple[int, int]] = []  # Each pack's free tokens and its number, in sorted order.
        for length, rows in sorted(sized, key=lambda item: -item[0]):
            place = bisect.bisect_left(rooms, (length, 0))
            if place < len(rooms):
                room, number = rooms.pop(place)
            else:
                room = cutoff
                number = len(packs)
                packs.append([])
            packs[number].extend(rows)
            bisect.insort(rooms, (room - length, number))
    return list(packs)


class _Epoch(NamedTuple):
    bundles: np.ndarray  # Their numbers, in the epoch's order.
    bounds: list[int]  # Batch n takes `bundles[bounds[n] : bounds[n + 1]]`.
    repeats: int

    @property
    def steps(self) -> int:
        return (len(self.bounds) - 1) * self.repeats

    def bundles_of(self, step: int) -> list[int]:
        batch = step // self.repeats
        return self.bundles[self.bounds[batch] : self.bounds[batch + 1]].tolist()


class Order:
    """A step takes whole bundles while they fit the batch size, and at least one."""

    def __init__(
        self,
        bundles: Sequence[Bundle],
        batch_size: int,
        seed: int | None,
        packs: bool = False,
        drop_last: bool = False,
        repeats: int = 1,
    ) -> None:
        """With `packs` a bundle counts as one row. A seed of None keeps the order of the files.

        Each batch is taken for `repeats` steps in a row.
        """
        self._repeats = repeats
        self._bundles = bundles
        self._batch_size = batch_size
        self._seed = seed
        self._drop_last = drop_last
        self._sizes = np.ones(len(bundles), dtype=np.int64) if packs else np.fromiter(map(len, bundles), np.int64)
        self._epoch = lru_cache(maxsize=1)(self._make_epoch)

    def _make_epoch(self, number: int) -> _Epoch:
        order = np.arange(len(self._bundles))
        if self._seed is not None:
            # NumPy promises never to change the stream of RandomState.
            np.random.RandomState([self._seed, number]).shuffle(order)
        rows_before = np.cumsum([0, *self._sizes[order]])
        bounds = [0]
        while bounds[-1] < len(order):
            start = bounds[-1]
            fitting = int(np.searchsorted(rows_before, rows_before[start] + self._batch_size, side="right")) - 1
            bounds.append(max(fitting, start + 1))
        if self._drop_last and len(bounds) > 2:  # An epoch's only step is never dropped.
            rows_of_last_step = rows_before[-1] - rows_before[bounds[-2]]
            if rows_of_last_step < self._batch_size:
                bounds.pop()
        return _Epoch(order, bounds, self._repeats)

    def count_steps(self, epochs: float) -> int:
        whole = int(epochs)
        in_whole_epochs = sum(self._epoch(number).steps for number in range(whole))
        return in_whole_epochs + math.ceil((epochs - whole) * self._epoch(whole).steps)

    def batches(self, start: int, stop: int) -> Iterator[tuple[list[int], float]]:
        """Yields the rows of each step from `start` up to `stop`, and the epochs that are done after it."""
        number = 0
        first_step = 0
        while first_step < stop:
            epoch = self._epoch(number)
            for step in range(max(0, start - first_step), min(epoch.steps, stop - first_step)):
                rows = [row for bundle in epoch.bundles_of(step) for row in self._bundles[bundle]]
                yield rows, number + (step + 1) / epoch.steps
            number += 1
            first_step += epoch.steps
