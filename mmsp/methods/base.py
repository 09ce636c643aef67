"""What the trainer asks of a training method, and what a run offers it.

A step calls a method in this order:

1. `batch` makes the step's batch from its rows. The policy scores any `side_rows` first, without gradients.
2. `constants` gives what is known of each row before the forward pass.
3. `terms` turns the model's output for this rank's tokens into values that add up over an answer.
4. `losses` gets each row's constants and summed terms, and gives its loss.

Ranks contribute only sums, so no method has to know how a step is divided.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol, Self

from torch import Tensor

from mmsp.data.batch import Batch, Batcher
from mmsp.distributed.world import World
from mmsp.sharded_model.outputs import TokenScores
from mmsp_processors.conversation import RowKind
from mmsp_processors.samples.stream import Record

# Each tensor is [rows] or [rows, answers in a row]. `tokens` is always there, and counts an answer's supervised tokens.
RowValues = Mapping[str, Tensor]


class Losses(NamedTuple):
    """Each tensor is [rows]. A metric is NaN for a row that it does not apply to."""

    losses: Tensor
    metrics: dict[str, Tensor]


class Scored(NamedTuple):
    records: Sequence[Record]
    sums: Tensor  # [rows, answers in a row]: each answer's log-probability.


class Run(Protocol):
    """What a run offers a method before its policy loads. All ranks make the same calls."""

    @property
    def world(self) -> World: ...

    @property
    def folder(self) -> Path:
        """The run's `output_dir`."""

    @property
    def resumed(self) -> Path | None:
        """The checkpoint that the run goes on from, which holds what `Method.save` wrote."""

    def remaining_batches(self) -> Iterator[list[Record]]:
        """Yields the rows of each step that is still to come, and then those of each evaluation batch."""

    def identify_reference(self) -> str:
        """Returns a digest of all that the reference model's scores depend on, apart from a row's tokens."""

    def score_with_reference(self, batches: Iterable[Sequence[Record]]) -> Generator[Scored]:
        """Loads the reference model, scores each batch, and frees the model at the end."""


class Method(ABC):
    row_kind: ClassVar[RowKind]  # What preprocessing reads from a dataset's row.
    averages_tokens: ClassVar[bool] = False  # Whether the loss is a mean over supervised tokens, and not over rows.
    has_value_head: ClassVar[bool] = False  # Whether the model scores an answer's last token with a value head.
    metric_names: ClassVar[tuple[str, ...]] = ()

    @property
    def needs_reference(self) -> bool:
        return False

    def prepare(self, run: Run) -> Self:
        """Does the work that comes before the policy loads, and returns the method with its outcome."""
        return self

    def save(self, checkpoint: Path) -> None:  # noqa: B027
        """Adds to a checkpoint what `prepare` would otherwise have to compute again. Only the first rank calls it."""

    def side_rows(self, records: Sequence[Record]) -> Sequence[Record]:
        """Returns rows that the policy scores before `records`, without gradients."""
        return ()

    def batch(self, records: Sequence[Record], batcher: Batcher) -> Batch:
        """Makes the batch of one step or of one part of an evaluation. It runs in a thread, ahead of that step."""
        side_rows = self.side_rows(records)
        side = batcher.batch(side_rows) if side_rows else None
        return replace(batcher.batch(records), side=side)

    def constants(self, records: Sequence[Record], side: Scored | None) -> dict[str, Tensor]:
        """`records` are the whole global batch, and `side` holds the policy's scores of its side batch."""
        return {}

    def terms(self, scores: TokenScores, constants: RowValues) -> dict[str, Tensor]:
        """Returns tensors of [tokens]. `constants` are those of the whole batch, on the device."""
        return {"score": scores.values}

    @abstractmethod
    def losses(self, rows: RowValues) -> Losses: ...

    def extra_forward_passes(self, new_share: float) -> float:
        """Returns the passes without gradients that a row costs, if `new_share` of the rows are new."""
        return 0

    def warnings(self, batch_size: int) -> list[str]:
        return []
