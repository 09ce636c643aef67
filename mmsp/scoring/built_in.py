"""Computes the built-in scores, and finds those that suit a dataset's labels."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from mmsp.scoring.answers import Answer
from mmsp.scoring.boxes import box_scores, is_box_row
from mmsp.scoring.choices import Choice, read_choices
from mmsp.scoring.numbers import is_number_row, number_scores
from mmsp.scoring.solutions import solution_scores
from mmsp.scoring.texts import OVERLAPS, asks_for_format, exact_match, format_score, overlaps
from mmsp.scoring.time_r1 import time_r1_scores
from mmsp.scoring.time_ranges import is_grounding_row, read_grounding
from mmsp.scoring.video_r1 import video_r1_accuracy

TIME_SCORES = ("miou", "r@0.3", "r@0.5", "r@0.7")
_BOX_SCORES = ("box_iou", "box_accuracy")
_NUMBER_SCORES = ("number_accuracy", "relative_accuracy")
# Each of these functions gives the named scores, or none if the row's label is of another kind.
_AGAINST_LABELS: dict[tuple[str, ...], Callable[[Answer], dict[str, float]]] = {
    ("exact_match",): exact_match,
    OVERLAPS: overlaps,
    _BOX_SCORES: box_scores,
    _NUMBER_SCORES: number_scores,
    ("time_r1_iou", "time_r1_iou_v2"): time_r1_scores,
}
_LEAST_SHARE = 0.1  # A kind of label that is rarer than this in its dataset is taken for a coincidence.
_LONGEST_PHRASE = 20  # A label of more characters is a sentence, which few answers match exactly.


@dataclass
class RowScores:
    scores: dict[str, float] = field(default_factory=dict)
    readings: dict[str, Any] = field(default_factory=dict)  # The options or the ranges that the scores rest on.


def built_in_scores(answers: Sequence[Answer], names: Collection[str]) -> list[RowScores]:
    """Returns those of the named scores that apply to each answer."""
    wanted = set(names)
    choices: Sequence[Choice | None] = [None] * len(answers)
    if wanted & {"choice_accuracy", "video_r1"}:
        choices = read_choices(answers)
    rows = []
    for answer, choice in zip(answers, choices, strict=True):
        row = _against_label(answer, choice, wanted) if answer.label else RowScores()
        row.scores |= format_score(answer)
        if "solution_accuracy" in wanted:
            row.scores |= solution_scores(answer)
        row.scores = {name: row.scores[name] for name in names if name in row.scores}
        rows.append(row)
    return rows


def _against_label(answer: Answer, choice: Choice | None, wanted: set[str]) -> RowScores:
    row = RowScores()
    for names, function in _AGAINST_LABELS.items():
        if wanted.intersection(names):
            row.scores |= function(answer)
    if choice and "choice_accuracy" in wanted:
        row.scores["choice_accuracy"] = float(choice.is_right)
        row.readings |= choice._asdict()
    if wanted.intersection(TIME_SCORES) and (grounding := read_grounding(answer)):
        row.scores |= grounding.scores
        row.readings |= grounding._asdict()
    if "video_r1" in wanted and (accuracy := video_r1_accuracy(answer, choice)) is not None:
        row.scores["video_r1"] = accuracy
    return row


def _suiting_row(answer: Answer, choice: Choice | None) -> tuple[str, ...]:
    if choice:
        return ("choice_accuracy",)
    if is_box_row(answer):
        return _BOX_SCORES
    if is_grounding_row(answer):
        return TIME_SCORES
    if is_number_row(answer):
        return ("number_accuracy",)
    return OVERLAPS if len(answer.expected) > _LONGEST_PHRASE else ("exact_match",)


def suiting_scores(answers: Sequence[Answer]) -> list[str]:
    """Returns the scores that suit the labels of one dataset. The answers themselves have no part in that."""
    labelled = [answer for answer in answers if answer.label]
    kinds = Counter(map(_suiting_row, labelled, read_choices(labelled)))
    names: list[str] = []
    for of_kind, count in kinds.most_common():
        if count >= _LEAST_SHARE * len(labelled):
            names += of_kind
    if sum(map(asks_for_format, answers)) > len(answers) / 2:
        names.append("format")
    return names
