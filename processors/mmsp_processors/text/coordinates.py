"""Finds and rewrites the boxes and points that are typed into a text."""

import re
from collections.abc import Callable, Sequence
from typing import Literal

# Which lists of numbers count as coordinates although no key or tag marks them: none, those of four, or also pairs.
Unmarked = Literal["none", "boxes", "all"]
# A rewrite gets the numbers of a box, of a point or of a list of them as x and y in turn, and returns new ones.
Rewrite = Callable[[Sequence[str]], Sequence[str]]

_NUMBER = r"-?\d{1,9}(?:\.\d+)?(?:e-\d\d)?"
_NUMBERS = re.compile(rf"(?<![\w.]){_NUMBER}(?!\d)")
_FLAT = r"[-\d\s.,e]"
_LIST = rf"\[(?:{_FLAT}|\[{_FLAT}*+\]|\({_FLAT}*+\))*+\]|\({_FLAT}*+\)(?:,\s?\({_FLAT}*+\))?"
_QUOTE = r"""\\?["']"""
_QWEN_KEYS = "bbox_2d|point_2d|start_box|end_box"
# These are ordinary words too, so they count only as the key of an object or the name of an argument.
_COMMON_KEYS = "bbox|bboxes|box|boxes|bounding_box|point|coordinate|coordinate2"
_KEY = (
    rf"(?:\b(?:{_QWEN_KEYS})(?:{_QUOTE})?|{_QUOTE}(?:{_COMMON_KEYS}){_QUOTE})\s*+[:=]"
    rf"|<parameter=(?:{_QWEN_KEYS}|{_COMMON_KEYS})>"
)
_TAG = r"<\|(?:box|quad)_start\|>|<(?:box|bbox|point|quad)>"
# Each of these four forms has one group, which holds its numbers.
_MARKED = re.compile(
    rf"(?:{_KEY})\s*+(?:{_QUOTE})?({_LIST})"
    rf"|(?:{_TAG})((?:{_FLAT}|[()\[\]])++)(?=</|<\|(?:box|quad)_end)"
    rf"|<points?((?:\s+[xy]\d*={_QUOTE}{_NUMBER}{_QUOTE})++)"
    rf"|data-bbox={_QUOTE}({_FLAT}++)"
)
_STEMS = ("box", "point", "coordinate", "quad")  # Every key and tag has one, and they are far quicker to look for.
_PAIR = rf"\s*{_NUMBER}\s*,\s*{_NUMBER}\s*"
_BOX = rf"\[{_PAIR},{_PAIR}\]|\({_PAIR},{_PAIR}\)|\({_PAIR}\),\s?\({_PAIR}\)"
_UNMARKED = {"boxes": re.compile(f"({_BOX})"), "all": re.compile(rf"({_BOX}|\[{_PAIR}\]|\({_PAIR}\))")}
_ASKS_FOR_BOXES = re.compile(r"bounding[- ]?box|\bbbox|\bbox coordinates|边界框|坐标框|检测框", re.IGNORECASE)
_SIGNS = re.compile(
    rf"{_KEY}|{_TAG}|<point|<ref-object>|\\+\"(?:{_COMMON_KEYS})\\|_2d|{_ASKS_FOR_BOXES.pattern}", re.IGNORECASE
)


def asks_for_boxes(prompt: str) -> bool:
    may_ask = "box" in prompt.lower() or "框" in prompt  # This is far quicker than the pattern.
    return may_ask and bool(_ASKS_FOR_BOXES.search(prompt))


def may_hold_boxes(row_as_json: str) -> bool:
    """Rules out most rows that have no box, without parsing them."""
    return bool(_SIGNS.search(row_as_json))


def rewrite_coordinates(text: str, rewrite: Rewrite, unmarked: Unmarked) -> str:
    """Rewrites the numbers of each box and point. In a text that marks some, unmarked lists are something else."""

    def rewritten(match: re.Match[str]) -> str:
        start, stop = match.span(match.lastindex or 0)
        numbers = _NUMBERS.findall(text[start:stop])
        is_absent = all(number.startswith("-") for number in numbers)  # Some datasets write [-1, -1] for no point.
        if is_absent or len(numbers) % 2:
            return match[0]
        new_numbers = iter(rewrite(numbers))
        coordinates = _NUMBERS.sub(lambda _: next(new_numbers), text[start:stop])
        return text[match.start() : start] + coordinates + text[stop : match.end()]

    if any(stem in text for stem in _STEMS) and _MARKED.search(text):
        return _MARKED.sub(rewritten, text)
    return text if unmarked == "none" else _UNMARKED[unmarked].sub(rewritten, text)


def find_coordinates(text: str, unmarked: Unmarked) -> list[tuple[float, ...]]:
    """Returns the numbers of each box, point or list of them that `rewrite_coordinates` would change."""
    coordinates = []

    def collect(numbers: Sequence[str]) -> Sequence[str]:
        coordinates.append(tuple(map(float, numbers)))
        return numbers

    rewrite_coordinates(text, collect, unmarked)
    return coordinates
