"""Defines a generated answer, and its name among those of a prediction."""

from dataclasses import dataclass, field
from typing import NamedTuple


class AnswerId(NamedTuple):
    place: int  # The place of its row among the rows that are answered.
    sample: int  # Its number among that row's answers, from 0.


@dataclass(frozen=True)
class Answer:
    tokens: list[int] = field(default_factory=list)
    # There is one for each token. They are the model's own, before any temperature, penalty or truncation.
    log_probabilities: list[float] = field(default_factory=list)
