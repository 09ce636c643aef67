"""A frozen model that reads the policy's answers, under a prompt and with frames that may be its own."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from mmsp.data.batch import Batch, Batcher
from mmsp.data.teacher_rows import TeacherRows
from mmsp.methods.loaded_model import LoadedModel
from mmsp.sharded_model.token_states import TokenStates, compute_states
from mmsp_processors.samples.stream import Record


@dataclass(frozen=True)
class Teacher:
    """A teacher that has loaded. All ranks make the same calls, with the student's own records."""

    loaded: LoadedModel
    batcher: Batcher
    rows: TeacherRows
    words: int  # The first so many words of the vocabulary mean the same to both models.

    def batch(self, records: Sequence[Record], only: Sequence[int] | None = None) -> Batch:
        return self.batcher.batch([self.rows.seen(record) for record in records], only)

    def head(self) -> Tensor:
        """Returns the whole head as [words, width], on the device."""
        model = self.loaded.model
        weight = model.engine.whole(model.root.family.head_weight).detach()
        return weight[: self.words].to(model.world.device, model.root.dtype)

    def states(self, records: Sequence[Record]) -> TokenStates:
        batch = self.batch(records)
        with self.loaded.feeding(batch) as feed:
            return compute_states(self.loaded.model, batch, feed)

    def token_scores(self, of_student: Batch) -> Tensor:
        """Returns the log-probabilities of the planned rows' answers as [rows, answers in a row, tokens]."""
        batch = self.batch(of_student.records, only=of_student.planned_rows)
        return self.loaded.token_scores(replace(batch, temperature=of_student.temperature))


class TeacherOnDisk(Protocol):
    """A run's teacher before it has loaded."""

    @property
    def rows(self) -> TeacherRows: ...

    @property
    def width(self) -> int: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def identify(self) -> str:
        """Returns a digest of all that the teacher's results depend on, apart from a row's tokens."""

    def loading(self) -> AbstractContextManager[Teacher]:
        """Loads the teacher for the time of the body. All ranks call it."""
