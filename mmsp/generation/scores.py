"""Scores an answer's text against its label."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from statistics import fmean

# A label that names an option: "B", "(B)", "B." or "B. The dog".
_OPTION = re.compile(r"\(?([A-J])(?:[.):]|\)\.|[.):]\s.*)?", re.DOTALL)
# The lead-ins that Video-MME and LongVideoBench remove, of which only these hold an option's letter.
_LEAD_IN = re.compile(r"Best (?:answer|option):|Answer:")
_OVERLAPS = ("bleu-4", "rouge-1", "rouge-2", "rouge-l")
MISSING_PACKAGES = 'BLEU and ROUGE are left out. For those, run in a clone of mmsp: pip install ".[metrics]"'


def has_overlap_scores() -> bool:
    return all(map(find_spec, ("jieba", "nltk", "rouge_chinese")))


def without_thinking(prompt: str, answer: str) -> str:
    """Empty if the thinking, which the prompt may have opened, never ends."""
    _, closed, said = answer.rpartition("</think>")
    is_open = prompt.rstrip().endswith("<think>") or answer.lstrip().startswith("<think>")
    return "" if is_open and not closed else said.strip()


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".。")


def _overlaps(answer: str, label: str) -> dict[str, float]:
    """From 0 to 100, and as in LLaMA-Factory: BLEU on characters, and ROUGE on jieba's words."""
    import jieba
    from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu
    from rouge_chinese import Rouge

    jieba.setLogLevel(logging.WARNING)
    scores = dict.fromkeys(_OVERLAPS, 0.0)
    scores["bleu-4"] = 100 * sentence_bleu([list(label)], list(answer), smoothing_function=SmoothingFunction().method3)
    with suppress(ValueError):  # One of them has no word.
        (found,) = Rouge().get_scores(*(" ".join(jieba.cut(text)) for text in (answer, label)))
        scores |= {name: 100 * parts["f"] for name, parts in found.items()}
    return scores


def score_rows(pairs: Sequence[Sequence[str]]) -> list[dict[str, float]]:
    """For each answer and its label. The options run from A to the last that any label names, and at least to D."""
    options = [found[1] if (found := _OPTION.fullmatch(label)) else None for _, label in pairs]
    letter, overlaps, rows = re.compile(f"[A-{max(['D', *filter(None, options)])}]"), has_overlap_scores(), []
    for (answer, label), option in zip(pairs, options, strict=True):
        scores = {"exact_match": float(_plain(answer) == _plain(label))}
        if option:
            scores["choice_accuracy"] = float(letter.findall(_LEAD_IN.sub("", answer))[:1] == [option])
        rows.append(scores | (_overlaps(answer, label) if overlaps else {}))
    return rows


def mean_scores(rows: Sequence[dict[str, float]]) -> dict[str, float]:
    """Each over the rows that have it."""
    names = dict.fromkeys(name for scores in rows for name in scores)
    return {name: fmean(scores[name] for scores in rows if name in scores) for name in names}
