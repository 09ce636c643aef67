"""Runs a teacher on the dataset's answers before the policy loads, and gives its results back in each step.

Only the first rank reads and writes them, so the other nodes need not see `output_dir`.
"""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mmsp.checkpoints.teacher_states import HEAD, StoredStates
from mmsp.console import counted, say
from mmsp.distributed.world import World
from mmsp.errors import UserError
from mmsp.methods.base import Run
from mmsp.methods.teacher import Teacher, TeacherOnDisk
from mmsp.progress import working
from mmsp.sharded_model.token_states import TokenStates, compute_states
from mmsp_processors.samples.stream import Record


@dataclass(frozen=True)
class StoredTeacher:
    """Has the `head` and the `states` of a `Teacher`. All ranks make the same calls."""

    teacher: TeacherOnDisk
    stored: StoredStates | None  # Only the first rank has it.
    world: World

    def head(self) -> Tensor:
        whole = self._read([HEAD])
        words = self.world.all_gather(len(whole))[0]
        if not self.stored:
            whole = whole.new_zeros(words, self.teacher.width)
        return self.world.sum_over_ranks(whole.to(self.world.device))

    def states(self, records: Sequence[Record]) -> TokenStates:
        values = self._read([self._name(record) for record in records])
        return TokenStates(np.arange(len(values)), values)

    def complete(self, run: Run) -> None:
        """Computes what the run will need and has not stored. The teacher loads only if there is any."""
        names = self.world.all_gather(self.stored.names if self.stored else set())[0]
        row_count = 0
        tokens = 0
        with working("Looking for rows that the teacher has not read"):
            for records in self._unread(run, names):
                row_count += len(records)
                tokens += sum(record.streams[0].targets for record in records)
        if not row_count and HEAD in names:
            say("The teacher's results are stored, so it does not load.")
            return
        self._check_room(row_count, tokens)
        with self.teacher.loading() as teacher, working("Running the teacher", row_count, "rows") as progress:
            self._add({HEAD: teacher.head().cpu()})
            for done in self._compute(teacher, self._unread(run, names)):
                progress.advance(len(done))
            del teacher  # The end of its loading frees it.

    def _name(self, record: Record) -> str:
        return self.teacher.rows.seen(record).streams[0].key.hex()

    def _read(self, names: Sequence[str]) -> Tensor:
        with self.world.raising_on_all_ranks():
            if self.stored:
                return self.stored.read(names)
        return torch.empty(0, self.teacher.width, dtype=self.teacher.dtype)

    def _add(self, tensors: dict[str, Tensor]) -> None:
        with self.world.raising_on_all_ranks():
            if self.stored:
                self.stored.add(tensors)

    def _unread(self, run: Run, stored: set[str]) -> Iterator[list[Record]]:
        """Yields the run's own batches, in which the rows that share a video stand together."""
        taken = set(stored)
        for batch in run.remaining_batches():
            named = {self._name(record): record for record in batch}
            if new := [record for name, record in named.items() if name not in taken]:
                yield new
            taken.update(named)

    def _check_room(self, row_count: int, tokens: int) -> None:
        needed = tokens * self.teacher.width * self.teacher.dtype.itemsize
        with self.world.raising_on_all_ranks():
            if not self.stored:
                return
            folder = self.stored.folder.parent
            about = f"The teacher's results for {counted(row_count, 'row')} take {needed / 1e9:,.2f} GB in {folder}"
            free = shutil.disk_usage(folder).free
            if needed > free:
                raise UserError(
                    f"{about}, whose disk has {free / 1e9:,.2f} GB free. Choose another output_dir, or set lmbda above "
                    "0, with which the teacher stays in memory and nothing is stored."
                )
            say(f"{about}, beside its head.")

    def _compute(self, teacher: Teacher, batches: Iterator[list[Record]]) -> Iterator[Sequence[Record]]:
        """Stores each batch as soon as it is done, so that a stopped pass goes on where it was."""
        loaded = teacher.loaded
        with loaded.feeder.feeding(teacher.batch(records) for records in batches) as feed:
            for batch in feed:
                wanted = np.arange(batch.counts.sum() if self.stored else 0)
                states = compute_states(loaded.model, batch, feed).moved(wanted, self.world)
                with self.world.raising_on_all_ranks():
                    if self.stored:
                        self.stored.add(_by_name(batch.records, states.values))
                yield batch.records


def _by_name(seen: Sequence[Record], values: Tensor) -> dict[str, Tensor]:
    by_name = {}
    for record, of_answer in zip(seen, values.split([record.streams[0].targets for record in seen]), strict=True):
        if not of_answer.isfinite().all():
            raise UserError(
                f"The teacher's results for {record.name} are not finite. Use bf16, or list it in skip_rows."
            )
        by_name[record.streams[0].key.hex()] = of_answer
    return by_name


def run_teacher_ahead(run: Run) -> StoredTeacher:
    assert run.teacher
    with run.world.raising_on_all_ranks():
        stored = StoredStates(run.folder, run.teacher.identify()) if run.world.rank == 0 else None
    results = StoredTeacher(run.teacher, stored, run.world)
    results.complete(run)
    return results
