"""Scores an answer's text against its label."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from statistics import fmean
from typing import NamedTuple

from mmsp.generation.options import LETTERS, listed_options, read_label, read_option

_OVERLAPS = ("bleu-4", "rouge-1", "rouge-2", "rouge-l")
MISSING_PACKAGES = 'BLEU and ROUGE are left out. For those, run in a clone of mmsp: pip install ".[metrics]"'


def has_overlap_scores() -> bool:
    return all(map(find_spec, ("jieba", "nltk", "rouge_chinese")))


def without_thinking(prompt: str, answer: str) -> str:
    """Returns what follows the thinking, which the prompt may have opened. That is empty if the thinking never ends."""
    _, closing_tag, reply = answer.rpartition("</think>")
    is_opened = prompt.rstrip().endswith("<think>") or answer.lstrip().startswith("<think>")
    return "" if is_opened and not closing_tag else reply.strip()


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".。")


def _overlaps(answer: str, label: str) -> dict[str, float]:
    """Returns scores from 0 to 100, as in LLaMA-Factory: BLEU on characters, and ROUGE on jieba's words."""
    import jieba
    from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu
    from rouge_chinese import Rouge

    jieba.setLogLevel(logging.WARNING)
    scores = dict.fromkeys(_OVERLAPS, 0.0)
    scores["bleu-4"] = 100 * sentence_bleu([list(label)], list(answer), smoothing_function=SmoothingFunction().method3)
    answer_words = " ".join(jieba.cut(answer))
    label_words = " ".join(jieba.cut(label))
    with suppress(ValueError):  # ROUGE raises this if either text has no word.
        (rouge,) = Rouge().get_scores(answer_words, label_words)
        scores |= {name: 100 * measures["f"] for name, measures in rouge.items()}
    return scores


class Texts(NamedTuple):
    """The texts that a row is scored by, without any thinking."""

    answer: str
    label: str
    question: str = ""


class Choice(NamedTuple):
    """The letters that a multiple-choice row's answer and label name."""

    option: str | None
    label_option: str


def read_choices(rows: Sequence[Texts]) -> list[Choice | None]:
    """Returns the options that each row's answer and label name, or None for a row whose label is no option.

    Where a question lists no options, they run from A to the last that any label names, and at least to D.
    """
    listed = [listed_options(row.question) for row in rows]
    labels = [read_label(row.label, options) for row, options in zip(rows, listed, strict=True)]
    last_letter = max(["D", *filter(None, labels)])
    unlisted = dict.fromkeys(LETTERS[: LETTERS.index(last_letter) + 1], "")
    choices: list[Choice | None] = []
    for row, options, label in zip(rows, listed, labels, strict=True):
        if label:
            option = read_option(row.answer, options if label in options else unlisted)
            choices.append(Choice(option, label))
        else:
            choices.append(None)
    return choices


def score_rows(rows: Sequence[Texts]) -> list[dict[str, float]]:
    has_overlaps = has_overlap_scores()
    scored = []
    for row, choice in zip(rows, read_choices(rows), strict=True):
        scores = {"exact_match": float(_plain(row.answer) == _plain(row.label))}
        if choice:
            scores["choice_accuracy"] = float(choice.option == choice.label_option)
        if has_overlaps:
            scores |= _overlaps(row.answer, row.label)
        scored.append(scores)
    return scored


def mean_scores(rows: Sequence[dict[str, float]]) -> dict[str, float]:
    """Returns each score's mean over the rows that have it."""
    names = dict.fromkeys(name for scores in rows for name in scores)
    return {name: fmean(scores[name] for scores in rows if name in scores) for name in names}
