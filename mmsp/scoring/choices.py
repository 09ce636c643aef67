"""Scores the answers to multiple-choice questions."""

from collections.abc import Sequence
from typing import NamedTuple

from mmsp.scoring.answers import Answer
from mmsp.scoring.options import LETTERS, listed_options, read_label, read_option


class Choice(NamedTuple):
    """The letters that a multiple-choice row's answer and label name."""

    option: str | None
    label_option: str

    @property
    def is_right(self) -> bool:
        return self.option == self.label_option


def read_choices(answers: Sequence[Answer]) -> list[Choice | None]:
    """Returns the options that each answer and its label name, or None for a row whose label is no option.

    Where a question lists no options, they run from A to the last that any label names, and at least to D.
    """
    listed = [listed_options(answer.question) for answer in answers]
    labels = [read_label(answer.expected, options) for answer, options in zip(answers, listed, strict=True)]
    last_letter = max(["D", *filter(None, labels)])
    unlisted = dict.fromkeys(LETTERS[: LETTERS.index(last_letter) + 1], "")
    choices: list[Choice | None] = []
    for answer, options, label in zip(answers, listed, labels, strict=True):
        if label:
            option = read_option(answer.reply, options if label in options else unlisted)
            choices.append(Choice(option, label))
        else:
            choices.append(None)
    return choices
