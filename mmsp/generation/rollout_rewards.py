"""Gives the completions of a step their rewards, from built-in scores, the user's functions and a reward model."""

from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from mmsp.config.keys.metrics import REWARD_MODEL
from mmsp.distributed.world import World
from mmsp.generation.answers import AnswerId
from mmsp.generation.questions import Questions
from mmsp.generation.rollout_reward_model import CompletionRewarder, RowName
from mmsp.progress import working
from mmsp.scoring.answers import Answer
from mmsp.scoring.functions import TrainerState
from mmsp.scoring.reward_functions import AnsweredRow, RewardFunctions, in_thread
from mmsp_processors.samples.stream import Record

Completions = Sequence[Sequence[list[int]]]  # The tokens of each completion of each row.
_POLL_SECONDS = 0.25


class Rewarded(NamedTuple):
    values: np.ndarray  # [rows, completions, rewards]. It is NaN where a reward does not apply.
    texts: list[list[str]]  # The completions as the functions got them.


@dataclass(frozen=True)
class RolloutRewards:
    functions: RewardFunctions
    reward_model: CompletionRewarder | None
    weights: Sequence[float]
    questions: Sequence[Questions]  # Together they hold the rows of training and of evaluation.
    world: World

    @property
    def names(self) -> list[str]:
        return [*self.functions.names, REWARD_MODEL] if self.reward_model else list(self.functions.names)

    @cached_property
    def _places(self) -> dict[RowName, tuple[Questions, int]]:
        places: dict[RowName, tuple[Questions, int]] = {}
        for questions in self.questions:
            names = [(dataset, row) for dataset, rows in questions.rows.by_dataset().items() for row in rows]
            places |= {name: (questions, place) for place, name in enumerate(names)}
        return places

    def question(self, name: RowName) -> Record:
        questions, place = self._places[name]
        return questions.rows[place]

    def __call__(self, records: Sequence[Record], completions: Completions, state: TrainerState) -> Rewarded:
        """All ranks call it and get the same."""
        with working("Computing the rewards"):
            values, texts = self._from_first_rank(records, completions, state)
            if self.reward_model:
                values = np.dstack([values, self.reward_model(records, texts)])
        return Rewarded(values, texts)

    def _from_first_rank(self, records: Sequence[Record], completions: Completions, state: TrainerState) -> Rewarded:
        """Only the first rank has the user's functions. The ranks meet while those run, so no collective times out."""
        world = self.world
        computing = in_thread(partial(self._of_functions, records, completions, state)) if world.rank == 0 else None
        is_done = False
        while not world.max_over_ranks(is_done):
            if computing:
                is_done = bool(wait([computing], _POLL_SECONDS).done)
        with world.raising_on_all_ranks():
            rewarded = computing.result() if computing else None
        return next(filter(None, world.all_gather(rewarded)))

    def _of_functions(self, records: Sequence[Record], completions: Completions, state: TrainerState) -> Rewarded:
        rows = [self._answered(record, of_row) for record, of_row in zip(records, completions, strict=True)]
        texts = [[answer.text for answer in row.answers] for row in rows]
        return Rewarded(self.functions(rows, state), texts)

    def _answered(self, record: Record, completions: Sequence[list[int]]) -> AnsweredRow:
        questions, place = self._places[record.dataset, record.row]
        answers = []
        for sample, tokens in enumerate(completions):
            line = questions.line(AnswerId(place, sample), tokens, skip_special_tokens=True)
            answers.append(Answer.of(line, questions.columns[place]))
        return AnsweredRow(record.dataset, record.name, answers)
