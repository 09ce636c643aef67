"""A global batch: its samples and its plan. Every rank builds the same one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mmsp.data.epochs import bundle_by_media
from mmsp.objectives.base import Objective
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
    counts: np.ndarray  # [rows, answers in a row]: supervised tokens.
    plan: Plan
    work: Workload  # Of all its samples.
    mismatched: "Batch | None" = None  # For KTO: each prompt with the next row's answer. It runs first.
    epoch: float = 0.0

    def rows_in(self, groups: MicroBatch) -> list[int]:
        segments = [segment for group in groups for n in group.samples for segment in self.samples[n].segments]
        return sorted({segment.answer // self.counts.shape[1] for segment in segments if segment.answer is not None})


def mismatch(records: Sequence[Record], cutoff: int) -> list[Record]:
    following = [*records[1:], *records[:1]]
    swapped = (a.streams[0].with_answer_of(b.streams[0], cutoff) for a, b in zip(records, following, strict=True))
    return [replace(record, streams=(stream,)) for record, stream in zip(records, swapped, strict=True)]


def build_sample(
    records: Sequence[Record], rows: Sequence[int], rules: VisionRules | None, last_token_only: bool, share: bool
) -> Sample:
    answers = [each for row in rows for each in enumerate(records[row].streams, row * len(records[row].streams))]
    leaves = [make_sample(stream, answer, rules, last_token_only) for answer, stream in answers]
    return leaves[0] if len(leaves) == 1 else merge(leaves) if share else pack(leaves)


def workload(sample: Sample) -> Workload:
    media = [(span.stop - span.start, span.media.frame_pair_tokens) for span in sample.media_spans]
    pairs, scored = sum(attention_pairs(sample.segments)), int((sample.targets != NO_TARGET).sum())
    media_pairs = sum(tokens * together for tokens, together in media)
    return Workload(len(sample), pairs, scored, sum(tokens for tokens, _ in media), media_pairs)


@dataclass(frozen=True)
class Batcher:
    objective: Objective
    rules: VisionRules | None
    planner: Callable[[list[Workload]], Plan]
    share_prefix: bool
    group_by_media: bool
    cutoff: int
    room: int  # The most tokens that a group holds in a micro-batch.

    def for_loss(self, records: Sequence[Record], epoch: float = 0.0) -> Batch:
        mismatched = self.for_scores(mismatch(records, self.cutoff)) if self.objective.kind == "verdict" else None
        return replace(self.for_scores(records), mismatched=mismatched, epoch=epoch)

    def for_scores(self, records: Sequence[Record]) -> Batch:
        samples = self.samples(records)
        counts = np.array([[stream.targets for stream in record.streams] for record in records])
        works = [workload(sample) for sample in samples]
        total = Workload(*map(sum, zip(Workload(0, 0), *works, strict=True)))
        return Batch(records, samples, counts, self.planner(works) if samples else (), total)

    def samples(self, records: Sequence[Record]) -> list[Sample]:
        """A row's answers are always in one sample, so they share a micro-batch."""

        def build(rows: Sequence[int]) -> list[Sample]:
            sample = build_sample(records, rows, self.rules, self.objective.value_head, self.share_prefix)
            if len(sample) <= self.room or len(rows) == 1:
                return [sample]
            return build(rows[: len(rows) // 2]) + build(rows[len(rows) // 2 :])

        prefix_keys = [record.prefix_key if self.group_by_media and self.share_prefix else "" for record in records]
        return [sample for rows in bundle_by_media(prefix_keys) for sample in build(rows)]
