"""A global batch: its samples and its plan. Every rank builds the same one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mmsp.parallel.layout import attention_pairs
from mmsp.planning.plan import Plan, Round, Workload
from mmsp_processors.sample import Sample, make_sample
from mmsp_processors.stream import Record
from mmsp_processors.vision import VisionRules


@dataclass(frozen=True, eq=False)
class Batch:
    """Answers are numbered row by row, as the entries of `counts` are."""

    records: Sequence[Record]
    samples: Sequence[Sample]
    counts: np.ndarray  # [rows, answers in a row]: supervised tokens.
    plan: Plan

    @property
    def tokens(self) -> int:
        return sum(map(len, self.samples))

    def rows_in(self, groups: Round) -> list[int]:
        segments = [
            segment for group in groups for number in group.samples for segment in self.samples[number].segments
        ]
        return sorted({segment.answer // self.counts.shape[1] for segment in segments if segment.answer is not None})


def make_batch(
    records: Sequence[Record], rules: VisionRules | None, planner: Callable[[list[Workload]], Plan]
) -> Batch:
    samples = [make_sample(record.streams[0], row, rules) for row, record in enumerate(records)]
    counts = np.array([[stream.supervised[1:].sum() for stream in record.streams] for record in records])
    plan = planner([Workload(len(sample), sum(attention_pairs(sample.segments))) for sample in samples])
    return Batch(records, samples, counts, plan)
