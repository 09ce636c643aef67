"""Which rows make each step's global batch. It depends on nothing about the ranks."""

import bisect
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

Bundle = Sequence[int]  # Rows that go into one step together.
_PACKING_WINDOW = 2000


def bundle_by_media(prefix_keys: Sequence[str]) -> list[Bundle]:
    groups: dict[str | int, list[int]] = {}
    for row, prefix_key in enumerate(prefix_keys):
        groups.setdefault(prefix_key or row, []).append(row)
    return list(groups.values())


def bundle_into_packs(bundles: Sequence[Bundle], lengths: np.ndarray, cutoff: int) -> list[Bundle]:
    """Longest first, each into the fullest pack with room. It looks at a window of rows at a time, to stay linear."""
    packs: list[list[int]] = []
    for start in range(0, len(bundles), _PACKING_WINDOW):
        sized = [(int(lengths[list(rows)].sum()), rows) for rows in bundles[start : start + _PACKING_WINDOW]]
        rooms: list[tuple[int, int]] = []
        for length, rows in sorted(sized, key=lambda item: -item[0]):
            place = bisect.bisect_left(rooms, (length, 0))
            room, number = rooms.pop(place) if place < len(rooms) else (cutoff, len(packs))
            if number == len(packs):
                packs.append([])
            packs[number].extend(rows)
            bisect.insort(rooms, (room - length, number))
    return list(packs)


class Order:
    """A step takes whole bundles while they fit the batch size, and at least one."""

    def __init__(
        self, bundles: Sequence[Bundle], batch_size: int, seed: int | None, packs: bool = False, drop_last: bool = False
    ) -> None:
        """With `packs` a bundle counts as one row. A seed of None keeps the order of the files."""
        self._bundles, self._batch_size, self._seed = bundles, batch_size, seed
        self._sizes = np.ones(len(bundles), dtype=np.int64) if packs else np.fromiter(map(len, bundles), np.int64)
        self._drop_last = drop_last
        self._epoch = lru_cache(maxsize=1)(self._make_epoch)

    def _make_epoch(self, epoch: int) -> tuple[np.ndarray, list[int]]:
        """The bundles in order, and where each step starts and the last one ends."""
        order = np.arange(len(self._bundles))
        if self._seed is not None:
            # RandomState, whose stream NumPy promises never to change.
            np.random.RandomState([self._seed, epoch]).shuffle(order)
        ends, bounds = np.cumsum([0, *self._sizes[order]]), [0]
        while bounds[-1] < len(order):
            fitting = int(np.searchsorted(ends, ends[bounds[-1]] + self._batch_size, side="right")) - 1
            bounds.append(max(fitting, bounds[-1] + 1))
        short = len(bounds) > 2 and ends[-1] - ends[bounds[-2]] < self._batch_size
        return order, bounds[:-1] if short and self._drop_last else bounds

    def _steps_in(self, epoch: int) -> int:
        return len(self._epoch(epoch)[1]) - 1

    def count_steps(self, epochs: float) -> int:
        whole = int(epochs)
        return sum(map(self._steps_in, range(whole))) + math.ceil((epochs - whole) * self._steps_in(whole))

    def batches(self, start: int, stop: int) -> Iterator[tuple[list[int], float]]:
        """For each of steps [start, stop): its rows, and the epochs that are done after it."""
        epoch = first = 0
        while first < stop:
            (order, bounds), steps = self._epoch(epoch), self._steps_in(epoch)
            for place in range(max(0, start - first), min(steps, stop - first)):
                chosen = order[bounds[place] : bounds[place + 1]].tolist()
                yield [row for number in chosen for row in self._bundles[number]], epoch + (place + 1) / steps
            epoch, first = epoch + 1, first + steps
