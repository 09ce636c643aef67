"""Reads the time ranges that a text names, and scores an answer's by their overlap with its label's."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mmsp.scoring.answers import Answer, final_part, tagged_part

THRESHOLDS = (0.3, 0.5, 0.7)
_ROUNDING = 1e-9  # An IoU that is a threshold on paper may fall short of it by this much.

_UNIT_WORDS = {
    3600.0: r"h(?:ours?|rs?)?|小时",
    60.0: r"min(?:utes?|s)?|m(?=\s?\d)|分钟?",
    1.0: r"s(?:ec(?:ond)?s?)?|秒钟?",
    0.001: r"ms|milliseconds?|毫秒",
}
_UNITS = {seconds: rf"(?:{words})(?![a-z])" for seconds, words in _UNIT_WORDS.items()}
_ANY_UNIT = f"(?:{'|'.join(_UNITS.values())})"
_NUMBER = r"\d{1,9}(?:\.\d+)?"
_AMOUNT = re.compile(rf"({_NUMBER})(?:st|nd|rd|th)?[\s-]?({_ANY_UNIT})?")
_CLOCK = r"\d{1,3}:\d\d:\d\d,\d{3}|\d{1,3}(?::\d\d){1,2}(?:\.\d+)?"
# As in "1 h 2 min" and "1 minute and 5 seconds". A smaller unit's number is below 60.
_SMALLER = r"\s?(?:and\s)?[0-5]?\d(?:\.\d+)?\s?"
_HOURS = rf"{_NUMBER}\s?{_UNITS[3600]}(?:{_SMALLER}(?:m(?![a-z])|{_UNITS[60]}))?(?:{_SMALLER}{_UNITS[1]})?"
_MINUTES = rf"{_NUMBER}\s?{_UNITS[60]}(?:{_SMALLER}{_UNITS[1]})?"
_TIME = re.compile(
    rf"(?<![\d.])(?:(?P<clock>{_CLOCK})(?:\s?{_ANY_UNIT})?|{_HOURS}|{_MINUTES}|{_AMOUNT.pattern})(?<!\s)(?<!-)"
)

# These describe the text between two times, and the text before the first.
_JOINS = re.compile(r"(?:mark)?(?:[-–—~→]+|(?:up)?to|until|till|through|(?:开始,?)?[到至])(?:the|about|around|t=|第)?")  # noqa: RUF001
_DECORATION = re.compile(r"</?[a-z_]+>|[\s<>*\"'`]")
_STARTS = re.compile(r"(?:start|begin|开始|起始)\D{0,40}$")
_ENDS = re.compile(r"(?:\bend|finish|\bstop|\buntil|结束)\D{0,40}$")
_TABLE_HEAD = re.compile(r"start[^|]*\|\s*end")
_DENIED = re.compile(
    r"(?:\bnot|n't|never) (?:appear|occur|happen|take place|visible|present|shown) "
    r"(?:in|within|during|between|from|at) (?:the )?$"
)
_SEPARATE_TIMES = re.compile(r"\b(?:again|or|also)\b|^[ ,]*and(?: at)? $")
_WHOLE_VIDEO = re.compile(r"\b(?:video|clip) (?:runs|lasts|spans|covers|ranges|goes)(?: from)?\s$")
_FROM_BEGINNING = re.compile(r"(?:\bthe first|(?:beginning|start)(?: of the \w+)?,? (?:up )?(?:to|until))\D{1,15}$")
_NAMES_VIDEO = re.compile(r"[ -](?:long|video|clip)\b")
_LASTS = re.compile(r"\b(?:for|last(?:s|ing))(?: about| around| approximately| roughly)?\s$")
_BETWEEN = re.compile(r"between\D{0,12}$")
# A bare pair of numbers before a noun, a per cent sign or another number is something else, as in "3 to 5 people".
_COUNTS = re.compile(r"\s?%|-\d|[ -](?!(?:in|of|and|or|is|when|where|as|with|the|then|frames?)\b)[a-z]")
_IN_DATE = re.compile(r"\d-$")
_CONCLUSION = re.compile(r"\b(?:answer|therefore|thus|so|final|actually|wait|correction)\b|答案|所以|因此")
_ASKS_FOR_TIMES = re.compile(r"\b(?:when|seconds?|times?|timestamps?|moment|start)\b|秒|时间|时候", re.IGNORECASE)
_LOOK_BACK = 120  # The words that introduce a time stand within this many characters before it.
_LONGEST_LABEL = 40  # A label of more words is a description, even if it names a time range.


class TimeRange(NamedTuple):
    start: float  # Both are in seconds.
    end: float


class _Mention(NamedTuple):
    range: TimeRange
    position: int
    has_unit: bool


class _Time(NamedTuple):
    seconds: float
    unit: float | None  # The seconds in its smallest unit. A bare number has none.


def _read_time(match: re.Match[str]) -> _Time:
    if match["clock"]:
        fields = [float(field) for field in match["clock"].replace(",", ".").split(":")]
        return _Time(sum(field * 60**power for power, field in enumerate(reversed(fields))), unit=1)
    seconds = 0.0
    unit = None
    for number, word in re.findall(rf"({_NUMBER})(?:st|nd|rd|th)?[\s-]?((?!and)[^\W\d]*)", match[0]):
        unit = _unit_named(word)
        seconds += float(number) * (unit or 1)
    return _Time(seconds, unit)


def _unit_named(word: str) -> float | None:
    if word == "m":
        return 60
    return next((seconds for seconds, pattern in _UNITS.items() if re.fullmatch(pattern, word)), None)


def _before(text: str, position: int) -> str:
    return text[max(0, position - _LOOK_BACK) : position]


def _forms_range(before: str, between: str, after: str) -> bool:
    """Whether the words around two times make them the start and the end of one range."""
    joint = _DECORATION.sub("", between)
    if _JOINS.fullmatch(joint):
        return True
    if joint in ("and", "andthe"):
        return bool(_BETWEEN.search(before))
    if joint == "|":
        return bool(_TABLE_HEAD.search(before))
    if joint == ",":
        opening = before.rstrip(" \n\"'")[-1:]
        closing = after.lstrip(" \n\"'")[:1]
        return opening + closing in ("[]", "()", "", ".")
    return bool(_STARTS.search(before) and _ENDS.search(between))


def _mentions(text: str) -> Iterator[_Mention]:
    """Yields the ranges of a text in lower case, in order."""
    times = list(_TIME.finditer(text))
    index = 0
    while index + 1 < len(times):
        first, second = times[index : index + 2]
        before = _before(text, first.start())
        between = text[first.end() : second.start()]
        after = text[second.end() : second.end() + 20]
        start = _read_time(first)
        end = _read_time(second)
        has_unit = bool(start.unit or end.unit)
        is_something_else = not has_unit and (_COUNTS.match(after) or _IN_DATE.search(before))
        if is_something_else or not _forms_range(before, between, after):
            index += 1
            continue
        # In "2 to 3 minutes" the start has the end's unit.
        start_seconds = start.seconds if start.unit else start.seconds * (end.unit or 1)
        if not _DENIED.search(before):
            yield _Mention(TimeRange(start_seconds, end.seconds), first.start(), has_unit)
        index += 2


def _normalised(text: str) -> str:
    return unicodedata.normalize("NFKC", final_part(text)).casefold().strip()


def _read(text: str) -> list[_Mention]:
    """Returns the ranges that have a unit, or else the bare ones."""
    mentions = list(_mentions(text))
    return [mention for mention in mentions if mention.has_unit] or mentions


def read_ranges(text: str) -> list[TimeRange]:
    """Returns the different ranges that a text names."""
    return list(dict.fromkeys(mention.range for mention in _read(_normalised(text))))


def _implied_range(text: str) -> TimeRange | None:
    """Reads an answer that spells out no range, and names only one or two times."""
    times = [match for match in _TIME.finditer(text) if _read_time(match).unit]
    if len(times) not in (1, 2) or _DENIED.search(_before(text, times[0].start())):
        return None
    first = _read_time(times[0]).seconds
    if len(times) == 1:
        return TimeRange(0, first) if _FROM_BEGINNING.search(_before(text, times[0].start())) else None
    between = text[times[0].end() : times[1].start()]
    if _SEPARATE_TIMES.search(between) or any(_is_video_length(time) for time in times):
        return None
    second = _read_time(times[1]).seconds
    if _LASTS.search(between):
        return TimeRange(first, first + second)
    return TimeRange(first, second) if first < second else None


def _is_video_length(time: re.Match[str]) -> bool:
    text = time.string
    return bool(_WHOLE_VIDEO.search(_before(text, time.start())) or _NAMES_VIDEO.match(text, time.end()))


def read_range(text: str) -> TimeRange | None:
    """Returns the one range that an answer settles on.

    Inside `<answer>` that is the last. Elsewhere it is the first, unless a word such as "so" announces a later one.
    """
    normalised = _normalised(text)
    mentions = _read(normalised)
    if not mentions:
        return _implied_range(normalised)
    of_events = [mention for mention in mentions if not _WHOLE_VIDEO.search(_before(normalised, mention.position))]
    mentions = of_events or mentions
    if tagged_part(text) is not None:
        return mentions[-1].range
    conclusions = [match.start() for match in _CONCLUSION.finditer(normalised, 0, mentions[-1].position)]
    concluded_at = max(conclusions, default=0)
    return next(mention.range for mention in mentions if mention.position >= concluded_at)


def _length(ranges: Sequence[TimeRange]) -> float:
    """Returns the seconds that any of the ranges covers. A range that ends before it starts covers none."""
    seconds = 0.0
    covered_to = 0.0
    for start, end in sorted(ranges):
        seconds += max(0, end - max(start, covered_to))
        covered_to = max(covered_to, end) if end > start else covered_to
    return seconds


def temporal_iou(first: Sequence[TimeRange], second: Sequence[TimeRange]) -> float:
    union = _length([*first, *second])
    if not union:
        return float(list(first) == list(second))
    return max(0, _length(first) + _length(second) - union) / union


class Grounding(NamedTuple):
    """The ranges that a row's answer and label name."""

    time_ranges: list[TimeRange]
    label_time_ranges: list[TimeRange]

    @property
    def scores(self) -> dict[str, float]:
        iou = temporal_iou(self.time_ranges, self.label_time_ranges)
        recalls = {f"r@{threshold}": float(iou >= threshold - _ROUNDING) for threshold in THRESHOLDS}
        return {"miou": iou, **recalls}


def read_grounding(answer: Answer) -> Grounding | None:
    """Returns None if the label names no range. Only where it names several do all of the answer's count."""
    label = read_ranges(answer.expected)
    if not label:
        return None
    if len(label) > 1:
        return Grounding(read_ranges(answer.reply), label)
    settled = read_range(answer.reply)
    return Grounding([settled] if settled else [], label)


def is_grounding_row(answer: Answer) -> bool:
    """Whether the label is clearly a time range, and neither a pair of other numbers nor a long description."""
    label = _normalised(answer.expected)
    mentions = _read(label)
    if not mentions or len(label.split()) > _LONGEST_LABEL:
        return False
    return mentions[0].has_unit or bool(_ASKS_FOR_TIMES.search(answer.question))
