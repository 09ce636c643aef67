"""Chooses among a row's scored samples: the best one to imitate, and the best and the worst as a preference pair."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Candidate(NamedTuple):
    sample: int
    text: str
    score: float
    is_usable: bool  # Whether it is an answer that a model could be trained on.


class LeftOut(Exception):
    """A row gives nothing to train on. The message follows a number of rows, as in "3 rows whose samples all tie"."""


@dataclass(frozen=True)
class Ranking:
    """Of samples with equal scores, the one with the lowest number is taken."""

    greater_is_better: bool = True
    threshold: float | None = None  # The score that a row's best sample must reach.

    def best(self, candidates: Sequence[Candidate]) -> Candidate:
        """Returns the best usable sample. Without a threshold it must beat another, since all may be wrong."""
        best = self._best_usable(candidates)
        if self.threshold is None and all(self._merit(best.score) <= self._merit(each.score) for each in candidates):
            raise LeftOut("in which no finished answer beats another")
        return best

    def pair(self, candidates: Sequence[Candidate]) -> tuple[Candidate, Candidate]:
        """Returns the best and the worst usable sample."""
        best = self._best_usable(candidates)
        others = [each for each in candidates if each.is_usable and each.text != best.text]
        worst = min(others, key=lambda each: self._merit(each.score), default=best)
        if worst.score == best.score:
            raise LeftOut("in which no finished answer beats another")
        return best, worst

    def _best_usable(self, candidates: Sequence[Candidate]) -> Candidate:
        if not candidates:
            raise LeftOut("without that score")
        usable = [each for each in candidates if each.is_usable]
        if not usable:
            raise LeftOut("without a finished answer")
        best = max(usable, key=lambda each: self._merit(each.score))
        if self.threshold is not None and self._merit(best.score) < self._merit(self.threshold):
            raise LeftOut("whose best answer misses best_of_n_threshold")
        return best

    def _merit(self, score: float) -> float:
        return score if self.greater_is_better else -score
