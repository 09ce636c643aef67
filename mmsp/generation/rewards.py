"""Gives answers their rewards from a reward model. The answers to one prompt share it, and so its video."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from mmsp.data.batch import Batch, Batcher
from mmsp.errors import UserError
from mmsp.sharded_model.feed import Feed, Feeder
from mmsp.sharded_model.passes import ShardedModel
from mmsp.sharded_model.sums import score_batch
from mmsp_processors.samples.stream import Record

Rewards = dict[bytes, float]  # Each answer's reward, by the `key` of its stream.
ROWS_PER_BATCH = 32


@dataclass(frozen=True)
class Rewarder:
    model: ShardedModel  # It has a value head.
    batcher: Batcher  # It scores only each stream's last token.
    feeder: Feeder
    batch_size: int  # The most records in a batch.

    def rewards(self, records: Sequence[Record]) -> Generator[Rewards]:
        """Yields the rewards of each batch. A record has a stream for each answer, and may have any number of them.

        All ranks call it with the same records, and all get the rewards.
        """
        with self.feeder.feeding(self.batches(records)) as feed:
            for batch in feed:
                yield self.rewards_of_batch(batch, feed)

    def batches(self, records: Sequence[Record]) -> Iterator[Batch]:
        return (self.batcher.batch(rows) for rows in self._rows_of_batches(records))

    def rewards_of_batch(self, batch: Batch, feed: Feed) -> Rewards:
        values = score_batch(self.model, batch, feed).cpu()
        rewards: Rewards = {}
        for record, of_row in zip(batch.records, values, strict=True):
            if not of_row.isfinite().all():
                raise UserError(f"The reward model's scores of {record.name} are not finite.")
            rewards |= dict(zip((stream.key for stream in record.streams), of_row.tolist(), strict=True))
        return rewards

    def _rows_of_batches(self, records: Sequence[Record]) -> list[list[Record]]:
        """The rows of a batch have equally many answers, and those about one video stand together."""
        parts = [part for record in records for part in self._fitting_parts(record)]
        parts.sort(key=lambda part: (len(part.streams), part.prefix_key))
        batches = []
        for _, group in groupby(parts, key=lambda part: len(part.streams)):
            alike = list(group)
            batches += [alike[start : start + self.batch_size] for start in range(0, len(alike), self.batch_size)]
        return batches

    def _fitting_parts(self, record: Record) -> list[Record]:
        """Halves a row's answers until each part fits a micro-batch, or is a single answer."""
        streams = record.streams
        if len(streams) == 1 or self._fits(record):
            return [record]
        half = len(streams) // 2
        first = replace(record, streams=streams[:half])
        second = replace(record, streams=streams[half:])
        return self._fitting_parts(first) + self._fitting_parts(second)

    def _fits(self, record: Record) -> bool:
        if sum(map(len, record.streams)) <= self.batcher.room:
            return True
        (sample,) = self.batcher.samples([record])
        return len(sample) <= self.batcher.room
