"""A global batch: its samples and its plan. Every rank builds the same one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mmsp.data.epochs import bundle_by_media
from mmsp.planning.types import MicroBatch, Plan, Workload
from mmsp.sharding.layout import attention_pairs
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.samples.prefix_tree import merge
from mmsp_processors.samples.sample import NO_TARGET, Sample, make_sample, pack
from mmsp_processors.samples.stream import Record


@dataclass(frozen=True, eq=False)
class Batch:
    """Answers are numbered row by row, as the entries of `counts` are."""

    records: Sequence[Record]
    samples: Sequence[Sample]
    counts: np.ndarray  # [rows, answers in a row]: the supervised tokens.
    plan: Plan
    work: Workload  # The sum over all samples.
    side: "Batch | None" = None  # The rows that the method wants scored first, without gradients.
    epoch: float = 0.0
    temperature: float = 1.0  # The logits are divided by it.

    @property
    def parts(self) -> list["Batch"]:
        """The side batch, if there is one, and this batch, in the order in which they run."""
        return [self.side, self] if self.side else [self]

    @property
    def planned_rows(self) -> list[int]:
        """The rows of all micro-batches, in their order."""
        return [row for groups in self.plan for row in self.rows_in(groups)]

    def rows_in(self, groups: MicroBatch) -> list[int]:
        answers_per_row = self.counts.shape[1]
        samples = [self.samples[number] for group in groups for number in group.samples]
        answers = [segment.answer for sample in samples for segment in sample.segments]
        return sorted({answer // answers_per_row for answer in answers if answer is not None})


def build_sample(
    records: Sequence[Record], rows: Sequence[int], rules: VisionRules | None, last_token_only: bool, share: bool
) -> Sample:
    """Makes one sample of all answers of these `rows`. With `share`, what they have in common stands only once."""
    leaves = []
    for row in rows:
        streams = records[row].streams
        for answer, stream in enumerate(streams, start=row * len(streams)):
            leaves.append(make_sample(stream, answer, rules, last_token_only))
    if len(leaves) == 1:
        return leaves[0]
    return merge(leaves) if share else pack(leaves)


def workload(sample: Sample) -> Workload:
    spans = sample.media_spans
    return Workload(
        tokens=len(sample),
        pairs=sum(attention_pairs(sample.segments)),
        scored=int((sample.targets != NO_TARGET).sum()),
        media=sum(span.stop - span.start for span in spans),
        media_pairs=sum((span.stop - span.start) * span.media.frame_pair_tokens for span in spans),
    )


def _total(workloads: Sequence[Workload]) -> Workload:
    totals = {name: sum(getattr(work, name) for work in workloads) for name in Workload._fields}
    return Workload(**totals)


@dataclass(frozen=True)
class Batcher:
    rules: VisionRules | None
    planner: Callable[[list[Workload]], Plan]
    room: int  # The most tokens that a group holds in a micro-batch.
    last_token_only: bool  # Whether only each answer's last token is scored, so that all before it can be shared.
    share_prefix: bool
    group_by_media: bool
    room_taken: Callable[[Sample], int] = len  # The tokens that a sample counts as, against `room`.

    def batch(self, records: Sequence[Record], only: Sequence[int] | None = None) -> Batch:
        """With `only`, the other rows keep their numbers, and are in no sample."""
        samples = self.samples(records, only)
        counts = np.array([[stream.targets for stream in record.streams] for record in records])
        workloads = [workload(sample) for sample in samples]
        plan = self.planner(workloads) if samples else ()
        return Batch(records, samples, counts, plan, _total(workloads))

    def samples(self, records: Sequence[Record], only: Sequence[int] | None = None) -> list[Sample]:
        """A row's answers are always in one sample, so they share a micro-batch."""
        shares_media = self.group_by_media and self.share_prefix
        prefix_keys = [record.prefix_key if shares_media else "" for record in records]
        samples = []
        for bundle in bundle_by_media(prefix_keys):
            if rows := [row for row in bundle if only is None or row in only]:
                samples += self._fitting_samples(records, rows)
        return samples

    def _fitting_samples(self, records: Sequence[Record], rows: Sequence[int]) -> list[Sample]:
        """Halves the rows until each part fits a micro-batch, or is a single row."""
        sample = build_sample(records, rows, self.rules, self.last_token_only, self.share_prefix)
        if len(rows) == 1 or self.room_taken(sample) <= self.room:
            return [sample]
        half = len(rows) // 2
        return self._fitting_samples(records, rows[:half]) + self._fitting_samples(records, rows[half:])
