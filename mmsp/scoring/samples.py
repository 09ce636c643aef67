"""Joins the scores of a row's samples into the row's own: their mean, their highest, and that of their majority.

The samples of one row are not independent, so intervals and tests are computed from rows, and never from samples.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import fmean

from mmsp.scoring.answers import Answer, Line
from mmsp.scoring.numbers import read_number
from mmsp.scoring.texts import plain_reply

# These are 0 or 1 for each answer, so that their highest value among n samples is pass@n.
_RIGHT_OR_WRONG = (
    "exact_match",
    "choice_accuracy",
    "solution_accuracy",
    "number_accuracy",
    "r@0.3",
    "r@0.5",
    "r@0.7",
    "format",
)


def _option_in(line: Line) -> str | None:
    return line.get("option")


def _number_in(line: Line) -> float | None:
    number = read_number(Answer.of(line, {}).reply)
    return None if number is None else number.value


def _text_in(line: Line) -> str | None:
    return plain_reply(Answer.of(line, {})) or None


# Each function returns what an answer votes for, or None if nothing can be read from it.
_VOTES: dict[str, Callable[[Line], Hashable]] = {
    "choice_accuracy": _option_in,
    "number_accuracy": _number_in,
    "relative_accuracy": _number_in,
    "exact_match": _text_in,
}


def samples_by_row(lines: Sequence[Line]) -> list[list[Line]]:
    """Returns the lines of each row. A line that does not name its row is a row by itself."""
    rows = defaultdict(list)
    for place, line in enumerate(lines):
        rows[line.get("dataset"), line.get("row", place)].append(line)
    return list(rows.values())


def samples_per_row(lines: Sequence[Line]) -> int:
    return max(map(len, samples_by_row(lines)), default=1)


def _name_of_highest(score: str, count: int) -> str:
    return f"{score}_pass@{count}" if score in _RIGHT_OR_WRONG else f"{score}_max@{count}"


def _name_of_majority(score: str, count: int) -> str:
    return f"{score}_maj@{count}"


def names_for_samples(scores: Iterable[str], count: int) -> list[str]:
    """Returns the names of all that a row with `count` samples gets from these scores, each mean first."""
    names = []
    for score in scores:
        names.append(score)
        if count > 1:
            names.append(_name_of_highest(score, count))
        if count > 1 and score in _VOTES:
            names.append(_name_of_majority(score, count))
    return names


def row_lines(lines: Sequence[Line]) -> list[Line]:
    """Returns the first line of each row, with the scores of the whole row in place of its own."""
    count = samples_per_row(lines)
    if count == 1:
        return list(lines)
    return [samples[0] | {"scores": _scores_of_row(samples, count)} for samples in samples_by_row(lines)]


def _scores_of_row(samples: Sequence[Line], count: int) -> dict[str, float]:
    scores = {}
    for score in dict.fromkeys(name for line in samples for name in line["scores"]):
        scored = [line for line in samples if score in line["scores"]]
        values = [line["scores"][score] for line in scored]
        scores[score] = fmean(values)
        scores[_name_of_highest(score, count)] = max(values)
        if score in _VOTES:
            votes = [_VOTES[score](line) for line in scored]
            scores[_name_of_majority(score, count)] = _score_of_majority(votes, values)
    return scores


def _score_of_majority(votes: Sequence[Hashable], values: Sequence[float]) -> float:
    """Returns the score of the commonest vote. A tie gets the mean, which is what a random choice would expect."""
    counts = Counter(vote for vote in votes if vote is not None)
    most = max(counts.values(), default=0)  # If no answer can be read, all of them tie.
    return fmean(value for vote, value in zip(votes, values, strict=True) if counts[vote] == most)
