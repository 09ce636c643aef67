"""Gives each of a run's rows as its teacher sees it, from a store of the teacher's own."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mmsp.data.datasets import Rows, records_of
from mmsp_processors.samples.stream import Record
from mmsp_processors.store.reading import Store


@dataclass(frozen=True, eq=False)
class TeacherRows:
    store: Store
    embedded_words: int  # The rows of the teacher's embedding.

    @cached_property
    def _numbers(self) -> dict[tuple[str, int], int]:
        names = zip(self.store.table["dataset"].to_pylist(), self.store.rows.tolist(), strict=True)
        return {name: number for number, name in enumerate(names)}

    def readable(self, rows: Rows) -> Rows:
        """Returns the student's rows without those that are bad for the teacher."""
        known = records_of(rows.store, Rows.whole(self.store).by_dataset())
        return replace(rows, numbers=rows.numbers[np.isin(rows.numbers, known)])

    def counterparts(self, rows: Rows) -> Rows:
        """Returns the teacher's questions for the student's rows, each once."""
        return Rows(self.store, records_of(self.store, rows.by_dataset()), rows.datasets)

    def question(self, record: Record) -> Record:
        return self.store[self._numbers[record.dataset, record.row]]

    def seen(self, record: Record) -> Record:
        """Returns the teacher's prompt with each of the record's answers, whose tokens stay as they are."""
        # Beyond the tokenizer's words a head has only padding. A student may sample that, and may have more of it.
        answers = [np.minimum(stream.text_ids[stream.supervised], self.embedded_words - 1) for stream in record.streams]
        return self.question(record).with_answers(answers)
