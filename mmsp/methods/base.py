"""What the trainer asks of a training method, and what a run offers it.

A step calls a method in this order:

1. `batch` makes the step's batch from its rows. The policy scores any `side_rows` first, without gradients.
2. `collect` may replace that batch, as by one of the policy's own answers to its rows.
3. `constants` gives what is known of each row before the forward pass.
4. `terms` turns the model's output for this rank's tokens into values that add up over an answer.
5. `losses` gets each row's constants and summed terms, and gives its loss.

Ranks contribute only sums, so no method has to know how a step is divided.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol, Self

from torch import Tensor

from mmsp.data.batch import Batch, Batcher
from mmsp.distributed.world import World
from mmsp.methods.online import Online
from mmsp.methods.teacher import TeacherOnDisk
from mmsp.scoring.functions import TrainerState
from mmsp.sharded_model.feed import Feed
from mmsp.sharded_model.inputs import ReadOut
from mmsp.sharded_model.outputs import TokenScores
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


class Collected(NamedTuple):
    """What a step computes its loss on."""

    batch: Batch  # Its plan may leave out rows that would give no gradient.
    feed: Feed
    constants: Mapping[str, Tensor] = {}  # These join those that `Method.constants` gives.
    metrics: Mapping[str, float] = {}  # These describe the collecting, and go into a step's log as they are.
    read_out: ReadOut | None = None  # With it, `Method.terms` gets other values than the log-probabilities.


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

    @property
    def teacher(self) -> TeacherOnDisk | None: ...

    def remaining_batches(self) -> Iterator[list[Record]]:
        """Yields the rows of each step that is still to come, and then those of each evaluation batch."""

    def identify_reference(self) -> str:
        """Returns a digest of all that the reference model's scores depend on, apart from a row's tokens."""

    def score_with_reference(self, batches: Iterable[Sequence[Record]]) -> Generator[Scored]:
        """Loads the reference model, scores each batch, and frees the model at the end."""


class Method(ABC):
    averages_tokens: ClassVar[bool] = False  # Whether the loss is a mean over supervised tokens, and not over rows.
    metric_names: ClassVar[tuple[str, ...]] = ()
    main_metric: ClassVar[str] = "loss"  # By default it chooses the best checkpoint.

    @property
    def needs_reference(self) -> bool:
        return False

    @property
    def sampled_share(self) -> float:
        """The share of the steps that learn from the policy's own answers."""
        return 0

    @property
    def samples_answers(self) -> bool:
        """Whether any step does. The method then gets `go_online`."""
        return self.sampled_share > 0

    @property
    def steps_per_batch(self) -> int:
        """The steps in a row that get the same rows. `batch` is called only for the first."""
        return 1

    def reported_metrics(self, rewards: Sequence[str]) -> list[str]:
        """Returns the names of all metrics that `losses` gives, in a run that has these rewards."""
        return list(self.metric_names)

    def longest_sample(self, longest_row: int, shares_prefix: bool) -> int:
        """Returns the most tokens that a row of that many can have in the batch that `collect` gives."""
        return longest_row

    def prepare(self, run: Run) -> Self:
        """Does the work that comes before the policy loads, and returns the method with its outcome."""
        return self

    def go_online(self, online: Online) -> Self:
        """Returns the method with the means to sample from the policy, which has loaded by now."""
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

    def collect(self, batch: Batch, feed: Feed, state: TrainerState, trains: bool) -> AbstractContextManager[Collected]:
        """`batch` is what the method of that name has made. `trains` is false in an evaluation."""
        return nullcontext(Collected(batch, feed))

    def constants(self, records: Sequence[Record], side: Scored | None) -> dict[str, Tensor]:
        """`records` are the whole global batch, and `side` holds the policy's scores of its side batch."""
        return {}

    def terms(self, scores: TokenScores, constants: RowValues) -> dict[str, Tensor]:
        """Returns tensors of [tokens]. `constants` are those of the whole batch, on the device."""
        return {"score": scores.values}

    @abstractmethod
    def losses(self, rows: RowValues) -> Losses: ...

    def losses_without_pass(self, rows: RowValues) -> Losses:
        """Returns the same for rows that `collect` has left out of its plan, from their constants alone."""
        raise NotImplementedError

    def extra_forward_passes(self, new_share: float) -> float:
        """Returns the passes without gradients that a row costs, if `new_share` of the rows are new."""
        return 0

    def warnings(self, batch_size: int) -> list[str]:
        return []
