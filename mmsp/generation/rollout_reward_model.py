"""Has a reward model, which stays loaded beside the policy, score the completions of a step."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mmsp.console import counted, say
from mmsp.data.batch import Batch
from mmsp.errors import UserError
from mmsp.generation.rewards import Rewarder, Rewards
from mmsp.sharded_model.feed import Feed
from mmsp_processors.conversation import Conversation
from mmsp_processors.errors import RowError
from mmsp_processors.samples.stream import Record
from mmsp_processors.text.answered import AnswerEncoder, with_answer
from mmsp_processors.text.grounding import BoxStyle

RowName = tuple[str, int]


class Asked(NamedTuple):
    """A row before any model's template, so that a reward model can apply its own."""

    question: Conversation
    boxes: BoxStyle | None  # The style of the policy's answers.


@dataclass(frozen=True)
class CompletionRewarder:
    rewarder: Rewarder
    feeding: Callable[[Batch], AbstractContextManager[Feed]]  # Its feed takes the frames that the step has kept.
    encoder: AnswerEncoder
    rows: Mapping[RowName, Asked]

    def __call__(self, questions: Sequence[Record], texts: Sequence[Sequence[str]]) -> np.ndarray:
        """Returns [rows, completions], with NaN for one that the model cannot read. All ranks call it."""
        with self.rewarder.model.world.raising_on_all_ranks():
            encoded = [self._encode(question, of_row) for question, of_row in zip(questions, texts, strict=True)]
        records = []
        for of_row in encoded:
            if readable := [record for record in of_row if record]:
                distinct = {record.streams[0].key: record.streams[0] for record in readable}
                records.append(replace(readable[0], streams=tuple(distinct.values())))
        rewards: Rewards = {}
        for batch in self.rewarder.batches(records):
            with self.feeding(batch) as feed:
                rewards |= self.rewarder.rewards_of_batch(batch, feed)
        return np.array([[rewards[record.streams[0].key] if record else np.nan for record in row] for row in encoded])

    def _encode(self, question: Record, texts: Sequence[str]) -> list[Record | None]:
        """Returns a record of one stream for each completion."""
        asked = self.rows[question.dataset, question.row]
        records: list[Record | None] = []
        problems = []
        for text in texts:
            answered = with_answer(asked.question, text)
            try:
                records.append(self.encoder.encode(answered, question.dataset, question.row, asked.boxes))
            except RowError as error:
                records.append(None)
                problems.append(str(error))
        if problems:
            unread = counted(len(problems), "completion")
            say(f"Warning: the reward model cannot read {unread} of {question.name}: {problems[0]}.")
        longest = max((len(record.streams[0]) for record in records if record), default=0)
        room = self.rewarder.batcher.room
        if longest > room:
            raise UserError(
                f"For the reward model, {question.name} has {longest} tokens with a completion, and a group holds at "
                f"most {room}. Raise sequence_parallel_size or max_tokens_per_rank."
            )
        return records
