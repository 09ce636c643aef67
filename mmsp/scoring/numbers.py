"""Reads the number that an answer settles on, and scores it against a label that is a number."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from mmsp.scoring.answers import Answer, final_part

_WORDS = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty"
).split()
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_CHINESE_DIGITS = "零一二三四五六七八九"


def _word_values() -> dict[str, int]:
    """Returns the English and the Chinese words for the numbers below 100."""
    values = {word: value for value, word in enumerate(_WORDS)} | {"once": 1, "twice": 2, "两": 2}
    for value in range(100):
        tens, ones = divmod(value, 10)
        if tens >= 2:
            values[_TENS[tens - 2] + (f"-{_WORDS[ones]}" if ones else "")] = value
        chinese = f"{_CHINESE_DIGITS[tens]}十{_CHINESE_DIGITS[ones]}"
        values[chinese.removeprefix("零十").replace("一十", "十").replace("十零", "十")] = value
    return values


_WORD_VALUES = _word_values()
_ENGLISH = "|".join(word for word in _WORD_VALUES if word.isascii())
_CHINESE = "|".join(word for word in _WORD_VALUES if not word.isascii())
_LEAST_DECIMALS = 2
# As in 1,234.5, -3, .5, 1e-3 and 3/4. A number before a hyphen and a word describes it, as in "a 10-second clip".
_NUMBER = re.compile(
    r"(?<![a-z\d.])(?P<digits>-?(?:\d{1,3}(?:,\d{3}){1,6}(?!\d)|\d{1,30}+|(?=\.\d))(?:\.(?P<decimals>\d++))?+"
    r"(?:e(?P<exponent>[-+]?\d{1,2})\b)?+)(?:\s?/\s?(?P<divisor>[1-9]\d{0,30}))?+(?!\d|-[a-z])"
)
# A Chinese numeral is a part of many words, so it counts only before a measure word.
_WORD = re.compile(rf"(?<!-)\b(?:{_ENGLISH})\b(?!-)|(?<![第百千万])(?:{_CHINESE})(?=[个只次人辆条张件本种位名])")
_ASIDE = re.compile(r"\d+(?::\d\d)+(?:\.\d+)?|(?<=[a-z] )\([^()]*\)")  # A time of the clock, or a remark in brackets.
_SENTENCE_END = re.compile(r"[.!?]\s|[。\n]")
_COUNT = re.compile(r"\bthere (?:is|are|was|were) (?:only |about |exactly )?")
_DETAILS = re.compile(r"\D{0,40}?(?::|\b(?:including|of which|of whom|in the)\b)")
_SUM = re.compile(r"=|\b(?:total|so|mak(?:es|ing)|giv(?:es|ing)|leav(?:es|ing)|altogether|but|remains?)\b")
_NONE = re.compile(r"\bthere (?:are|were) no(?:ne)?\b|^none\b")
_FRACTION = re.compile(r"\\d?frac\{(\d+)\}\{(\d+)\}")
_ANNOUNCEMENT = re.compile(r"answer(?: is|:)|答案[是为:]|####")
_UNIT = re.compile(r"\s?(?:%|°\w?|[^\W\d]{1,15}\d?)?[.。]?")


class Number(NamedTuple):
    value: float
    decimals: int  # It is written to this many.


def _normalised(text: str) -> str:
    """Drops currency signs and Markdown's marks, and writes a fraction and a minus plainly."""
    text = unicodedata.normalize("NFKC", final_part(text)).casefold().replace("\N{MINUS SIGN}", "-")
    return _FRACTION.sub(r"\1/\2", re.sub(r"[*`$€£¥]|\\[()]", "", text)).strip()


def _number_of(match: re.Match[str]) -> Number:
    if match[0] in _WORD_VALUES:
        return Number(_WORD_VALUES[match[0]], decimals=0)
    value = float(match["digits"].replace(",", "")) / int(match["divisor"] or 1)
    return Number(value, decimals=len(match["decimals"] or "") - int(match["exponent"] or 0))


def read_number(text: str) -> Number | None:
    """Returns the number that follows the last "the answer is", or else the one that the text ends on."""
    *earlier, last_part = _ANNOUNCEMENT.split(_normalised(text))
    matches = _numbers_in(_ASIDE.sub(" ", last_part)) or _numbers_in(last_part)
    if not matches:
        return Number(0, decimals=0) if _NONE.search(last_part.strip()) else None
    return _number_of(matches[0] if earlier else _concluding(matches))


def _numbers_in(text: str) -> list[re.Match[str]]:
    """Digits win over words."""
    return list(_NUMBER.finditer(text)) or list(_WORD.finditer(text))


def _concluding(matches: Sequence[re.Match[str]]) -> re.Match[str]:
    """Returns the last number, unless its sentence states a count first, as in "There are 3 cars: 2 red, 1 blue"."""
    last = matches[-1]
    text = last.string
    sentence_start = max((end.end() for end in _SENTENCE_END.finditer(text, 0, last.start())), default=0)
    lead_in = _COUNT.search(text, sentence_start)
    count = next((match for match in matches if lead_in and match.start() == lead_in.end()), None)
    if count and _DETAILS.match(text, count.end()) and not _SUM.search(text, count.end()):
        return count
    return last


def read_number_label(label: str) -> Number | None:
    """Returns the label's number if it is nothing else, apart from a unit or a lead-in such as "the answer is"."""
    text = _ANNOUNCEMENT.split(_normalised(label))[-1].strip()
    if match := _NUMBER.match(text):
        return _number_of(match) if _UNIT.fullmatch(text, match.end()) else None
    word = _WORD.fullmatch(text.removesuffix("."))
    return _number_of(word) if word else None


def number_scores(answer: Answer) -> dict[str, float]:
    """The two numbers must agree to the label's decimals, and to at least two."""
    label = read_number_label(answer.expected)
    if label is None:
        return {}
    given = read_number(answer.reply)
    if given is None:
        return {"number_accuracy": 0.0, "relative_accuracy": 0.0}
    decimals = max(_LEAST_DECIMALS, label.decimals)
    is_equal = round(given.value, decimals) == round(label.value, decimals)
    relative_error = abs(given.value - label.value) / abs(label.value) if label.value else float(not is_equal)
    return {"number_accuracy": float(is_equal), "relative_accuracy": max(0.0, 1 - relative_error)}


def is_number_row(answer: Answer) -> bool:
    return read_number_label(answer.expected) is not None
