"""Scores an answer's wording: against its label's, or against the format of thinking and answering."""

import logging
import re
from contextlib import suppress
from importlib.util import find_spec

from mmsp.scoring.answers import Answer, without_thinking

OVERLAPS = ("bleu-4", "rouge-1", "rouge-2", "rouge-l")
OVERLAP_PACKAGES = ("jieba", "nltk", "rouge_chinese")
_FORMAT = re.compile(r"\s*<think>.*</think>\s*<answer>.*</answer>\s*", re.DOTALL)
_FORMAT_TAGS = ("<think>", "</think>", "<answer>", "</answer>")


def has_overlap_packages() -> bool:
    return all(map(find_spec, OVERLAP_PACKAGES))


def _as_trained(answer: Answer) -> tuple[str, str]:
    """Returns the reply and the label with the boxes that the model reads, since mapping them back rounds them."""
    return without_thinking(answer.model_text or answer.text), without_thinking(answer.model_label or answer.label)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".。")


def plain_reply(answer: Answer) -> str:
    """Returns the reply as `exact_match` compares it."""
    reply, _ = _as_trained(answer)
    return _plain(reply)


def exact_match(answer: Answer) -> dict[str, float]:
    reply, label = _as_trained(answer)
    return {"exact_match": float(_plain(reply) == _plain(label))}


def overlaps(answer: Answer) -> dict[str, float]:
    """Returns scores from 0 to 100, as in LLaMA-Factory: BLEU on characters, and ROUGE on jieba's words."""
    import jieba
    from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu
    from rouge_chinese import Rouge

    jieba.setLogLevel(logging.WARNING)
    reply, label = _as_trained(answer)
    scores = dict.fromkeys(OVERLAPS, 0.0)
    scores["bleu-4"] = 100 * sentence_bleu([list(label)], list(reply), smoothing_function=SmoothingFunction().method3)
    reply_words = " ".join(jieba.cut(reply))
    label_words = " ".join(jieba.cut(label))
    with suppress(ValueError):  # ROUGE raises this if either text has no word.
        (rouge,) = Rouge().get_scores(reply_words, label_words)
        scores |= {name: 100 * measures["f"] for name, measures in rouge.items()}
    return scores


def has_format(text: str) -> bool:
    """Whether the text is one `<think>` block and then one `<answer>` block, with nothing else around them."""
    has_each_tag_once = all(text.count(tag) == 1 for tag in _FORMAT_TAGS)
    return has_each_tag_once and bool(_FORMAT.fullmatch(text))


def format_score(answer: Answer) -> dict[str, float]:
    return {"format": float(has_format(answer.text))}


def asks_for_format(answer: Answer) -> bool:
    return has_format(answer.label) or all(tag in answer.question for tag in _FORMAT_TAGS)
