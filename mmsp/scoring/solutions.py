"""Compares an answer with its row's solution, whether that is an option, a number or a text."""

from dataclasses import replace

from mmsp.scoring.answers import Answer, final_part
from mmsp.scoring.choices import read_choices
from mmsp.scoring.numbers import number_scores
from mmsp_processors.notes import is_filled


def _plain(text: str) -> str:
    return "".join(final_part(text).casefold().split()).strip("$.。")


def solution_scores(answer: Answer) -> dict[str, float]:
    """The solution is in the column `solution`, or else it is the label."""
    solution = answer.columns.get("solution")
    if is_filled(solution):
        answer = replace(answer, label=str(solution))
    if not answer.expected:
        return {}
    (choice,) = read_choices([answer])
    if choice:
        return {"solution_accuracy": float(choice.is_right)}
    if of_number := number_scores(answer):
        return {"solution_accuracy": of_number["number_accuracy"]}
    return {"solution_accuracy": float(_plain(answer.reply) == _plain(answer.expected))}
