"""A method that compares the policy with a frozen reference, which scores all rows before the policy loads."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from torch import Tensor

from mmsp.checkpoints.reference_sums import ReferenceSums
from mmsp.console import say
from mmsp.errors import UserError
from mmsp.methods.base import Method, Run
from mmsp.progress import working
from mmsp_processors.samples.stream import Record

_SECONDS_BETWEEN_SAVES = 60


@dataclass(frozen=True)
class WithReference(Method):
    sums: ReferenceSums | None = field(default=None, kw_only=True)  # `prepare` computes them.

    @property
    def needs_reference(self) -> bool:
        return True

    def reference_sums(self, records: Sequence[Record]) -> Tensor:
        """Returns the reference's log-probability of each answer, as [rows, answers in a row] on the host."""
        assert self.sums is not None
        return self.sums.of(records)

    def prepare(self, run: Run) -> Self:
        """Takes the sums that the run has stored. The reference model loads only if that leaves a row unscored."""
        if not self.needs_reference:
            return self
        sums = _stored_sums(run)
        with working("Looking for rows that the reference model has not scored"):
            row_count = sum(len(records) for records in self._unscored(run, sums))
        if row_count:
            say("Scoring the data with the reference model.")
            _score(run, self._unscored(run, sums), row_count, sums)
        return replace(self, sums=sums)

    def save(self, checkpoint: Path) -> None:
        if self.sums:
            self.sums.save(checkpoint)

    def extra_forward_passes(self, new_share: float) -> float:
        return new_share if self.needs_reference else 0

    def _unscored(self, run: Run, sums: ReferenceSums) -> Iterator[list[Record]]:
        """Yields the run's own batches, so that the first step repeats the reference's arithmetic bit for bit."""
        taken: set[bytes] = set()
        for batch in run.remaining_batches():
            for records in (batch, self.side_rows(batch)):
                new = [record for record in records if _key(record) not in taken and not sums.has(record)]
                taken.update(_key(record) for record in new)
                if new:
                    yield new


def _key(record: Record) -> bytes:
    return b"".join(stream.key for stream in record.streams)


def _stored_sums(run: Run) -> ReferenceSums:
    with run.world.raising_on_all_ranks():
        sums = ReferenceSums(run.identify_reference())
    if run.world.rank == 0:
        sums.load(run.folder)
        if run.resumed:
            sums.load(run.resumed)
    return run.world.all_gather(sums)[0]


def _score(run: Run, batches: Iterator[list[Record]], row_count: int, sums: ReferenceSums) -> None:
    """Adds the batches to `sums`, and saves those now and then, so that a stopped pass need not start again."""
    is_first_rank = run.world.rank == 0
    last_save = time.monotonic()
    with closing(run.score_with_reference(batches)) as scored, working("Scoring", row_count, "rows") as progress:
        for records, values in scored:
            is_finite = values.isfinite().all(dim=1).tolist()
            if not all(is_finite):
                names = [record.name for record, finite in zip(records, is_finite, strict=True) if not finite]
                raise UserError(f"The reference model's scores of {', '.join(names)} are not finite.")
            sums.add(records, values)
            progress.advance(len(records))
            if is_first_rank and time.monotonic() - last_save > _SECONDS_BETWEEN_SAVES:
                sums.save(run.folder)
                last_save = time.monotonic()
    with run.world.raising_on_all_ranks():
        if is_first_rank:
            sums.save(run.folder)
