"""Generates an evaluation's answers, keeps them in the run's folder, and scores them."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmsp.console import say
from mmsp.errors import writing
from mmsp.generation.answering import Answerer
from mmsp.generation.answers import Answer, AnswerId
from mmsp.generation.questions import Answers, Questions
from mmsp.scoring.coverage import describe_gaps
from mmsp.scoring.folder import evaluation_folder
from mmsp.scoring.functions import TrainerState
from mmsp.scoring.metrics import Scores


@dataclass(frozen=True)
class AnswerScores:
    questions: Questions
    answerer: Answerer
    skip_special_tokens: bool
    origin: dict[str, Any]  # The run's model and settings, for the file of scores.
    # It returns the folder of the run's evaluations, which moves when the run replaces another. Only the first rank,
    # which scores, has it.
    find_folder: Callable[[], Path] | None
    _said: set[str] = field(default_factory=set)

    def answer(self, before_batch: Callable[[], None]) -> Answers:
        """All ranks call it."""
        answers: dict[AnswerId, Answer] = {}
        with closing(self.answerer.answers(self.questions)) as parts:
            for part in parts:
                answers |= part
                before_batch()
        return answers

    def score(self, answers: Answers, state: TrainerState) -> tuple[Scores, dict[str, int]]:
        """Returns the scores, and the counts of the rows that they cover. Only the first rank calls it."""
        folder = self.folder(state.global_step)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        lines = self.questions.lines(answers, self.skip_special_tokens)
        origin = self.origin | {"model": self.origin["model"] | {"step": state.global_step}}
        self.questions.keep(lines, folder, origin)
        return self.questions.score(lines, folder, state)

    def folder(self, step: int) -> Path:
        assert self.find_folder
        return evaluation_folder(self.find_folder(), step)

    def report_failures(self, scores: Scores, step: int, is_fatal: bool) -> None:
        """Says once in a run what is missing from its scores. A run goes on without a metric that it can spare."""
        kept = f"The answers are in {self.folder(step)}."
        if is_fatal:
            scores.raise_failures(kept)
        for name, failure in scores.failures.items():
            self._say_once(name, f"Warning: {failure} The run goes on without it. {kept}")
        for sentence in describe_gaps(scores):
            self._say_once(sentence, sentence)

    def _say_once(self, subject: str, message: str) -> None:
        if subject not in self._said:
            self._said.add(subject)
            say(message)
