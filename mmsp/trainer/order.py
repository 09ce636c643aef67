"""Which rows make each step's global batch. It depends on nothing about the ranks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Order:
    rows: int
    batch_size: int
    seed: int | None  # None keeps the order of the files.

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows / self.batch_size)

    def batches(self, start: int, stop: int) -> Iterator[list[int]]:
        """The rows of steps [start, stop). An epoch's last batch may be short; no row is dropped."""
        for step in range(start, stop):
            epoch, place = divmod(step, self.steps_per_epoch)
            if place == 0 or step == start:
                rows = np.arange(self.rows)
                if self.seed is not None:
                    # RandomState, whose stream NumPy promises never to change.
                    np.random.RandomState([self.seed, epoch]).shuffle(rows)
            yield rows[place * self.batch_size : (place + 1) * self.batch_size].tolist()
