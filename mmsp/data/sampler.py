"""Gives the rows of each step of a run, and of each evaluation batch."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mmsp.config.keys import BatchKeys, DataKeys
from mmsp.data.datasets import Rows
from mmsp.data.epochs import Bundle, Order, bundle_by_media, bundle_into_packs
from mmsp.data.skipping import Skips
from mmsp.data.teacher_rows import TeacherRows
from mmsp_processors.samples.stream import Record


class Sampler:
    def __init__(
        self,
        rows: tuple[Rows, Rows],
        keys: BatchKeys,
        data: DataKeys,
        batch_size: int,
        packs: bool,
        repeats: int = 1,
        teacher: TeacherRows | None = None,
    ) -> None:
        self.training, self.evaluation = rows
        self.stores = list(dict.fromkeys(part.store for part in rows))  # The one to train on comes first.
        self.skips = Skips(data, self.stores, teacher)
        self.batch_size = batch_size
        self.packs = packs

        def bundles(rows: Rows) -> list[Bundle]:
            singles: Any = np.arange(len(rows))[:, None]  # An array is far smaller than a list for each row.
            groups = bundle_by_media(rows.prefix_keys) if keys.group_by_media else singles
            return bundle_into_packs(groups, rows.lengths, data.cutoff_len) if packs else groups

        seed: int | None = keys.seed if keys.data_seed is None else keys.data_seed
        if keys.disable_shuffling:
            seed = None
        self.order = Order(bundles(self.training), batch_size, seed, packs, keys.dataloader_drop_last, repeats)
        self._evaluation_order = Order(bundles(self.evaluation), batch_size, seed=None, packs=packs)
        self.steps = keys.max_steps if keys.max_steps > 0 else self.order.count_steps(keys.num_train_epochs)

    def longest(self, share: bool) -> tuple[int, str]:
        return max(self.training.longest(share), self.evaluation.longest(share))

    def tokens_after(self, step: int) -> float:
        """Returns about how many tokens the run has still to train on."""
        epochs = (self.steps - step) / max(1, self.order.count_steps(1))
        return epochs * float(self.training.lengths.sum())

    def training_rows(self, first_step: int = 0) -> Iterator[tuple[list[Record], float]]:
        """Yields each step's records, and the epochs that are done after it."""
        for rows, epoch in self.order.batches(first_step, self.steps):
            yield self._unskipped(self.training, rows), epoch

    def random_rows(self, count: int, seed: int) -> list[Record]:
        """Returns up to `count` different rows of the training data, whatever the epoch's order."""
        rows = np.random.RandomState(seed).permutation(len(self.training))[:count]
        return self._unskipped(self.training, rows.tolist())

    def evaluation_rows(self) -> Iterator[list[Record]]:
        steps = self._evaluation_order.count_steps(1)
        for rows, _ in self._evaluation_order.batches(0, steps):
            if records := self._unskipped(self.evaluation, rows):
                yield records

    def _unskipped(self, source: Rows, rows: list[int]) -> list[Record]:
        records = [source[row] for row in rows]
        return [record for record in records if record not in self.skips]
