"""Writes a row's boxes and points in the model's coordinates, for the picture as it is resized."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import NamedTuple

from mmsp_processors.conversation import (
    BOX_TAG,
    NAME_TAG,
    Answer,
    Box,
    BoxFormat,
    BoxUnits,
    MediaFile,
    Objects,
    Turn,
)
from mmsp_processors.errors import RowError
from mmsp_processors.samples.stream import BoxScale
from mmsp_processors.text.coordinates import Unmarked, asks_for_boxes, find_coordinates, rewrite_coordinates

OVERSHOOT = 1.05  # Annotations often pass a picture's edge a little.
_FRACTION_DECIMALS = 3
UNIT_NAMES = {
    "pixels": "pixels of the file",
    "norm1000": "thousandths of the picture",
    "norm1": "fractions of the picture",
}


class Size(NamedTuple):
    width: int
    height: int


THOUSAND = Size(1000, 1000)


class Picture(NamedTuple):
    """The size of an image or of a video's frames, in the file's pixels and in the model's coordinates."""

    file: Size
    model: Size

    def size_in(self, units: BoxUnits) -> Size:
        return {"pixels": self.file, "norm1000": THOUSAND, "norm1": Size(1, 1), "as_typed": self.model}[units]


@dataclass(frozen=True)
class BoxStyle:
    """What holds for all the boxes of a dataset."""

    units: BoxUnits | None = None  # What typed boxes refer to. None if the dataset has none.
    is_stated: bool = False  # Whether the dataset's entry gives the units.
    format: BoxFormat = "legacy"  # How a column `objects` is written into the text.
    object_units: BoxUnits | None = None  # Those of the first row with `objects`, for the rows without a label.
    hides_label: bool = False  # Whether the last answer is a label, which must not change how the prompt is read.


def unmarked_in(turns: Sequence[Turn], is_stated: bool) -> Unmarked:
    """Lists of numbers without a key or a tag are coordinates only if the entry or a prompt says so."""
    if is_stated:
        return "all"
    prompts = (text for turn in turns if turn.role != "assistant" for text in _texts(turn))
    return "boxes" if any(map(asks_for_boxes, prompts)) else "none"


def typed_boxes(turns: Sequence[Turn], unmarked: Unmarked) -> Iterator[tuple[tuple[float, ...], list[MediaFile]]]:
    """Yields the numbers of each typed box or point, and the files that it may lie in."""
    for turn, files in zip(turns, _files_in_view(turns), strict=True):
        for text in _texts(turn) if files else ():
            yield from ((numbers, files) for numbers in find_coordinates(text, unmarked))


def has_box_tag(turns: Sequence[Turn]) -> bool:
    return any(BOX_TAG.search(text) for turn in turns for text in _texts(turn))


def has_name_tag(turns: Sequence[Turn]) -> bool:
    return any(NAME_TAG.search(text) for turn in turns for text in _texts(turn))


def lies_within(numbers: Sequence[float], size: Size, margin: float = 1) -> bool:
    return all(number <= side * margin for number, side in zip(numbers, cycle(size)))


def with_names(turns: Sequence[Turn], objects: Objects, box_format: BoxFormat) -> list[Turn]:
    """Fills each <ref-object>."""
    written = objects.names
    if box_format == "legacy":
        written = tuple(f"<|object_ref_start|>{name}<|object_ref_end|>" for name in written)
    return _filled(turns, NAME_TAG, written)


class Branch(NamedTuple):
    """A dialogue whose boxes are still the dataset's. With `is_strict`, one outside its picture makes a bad row."""

    turns: Sequence[Turn]
    objects: Objects
    style: BoxStyle | None
    is_strict: bool

    def placed(self, pictures: Mapping[MediaFile, Picture]) -> Sequence[Turn]:
        """Returns the turns with their boxes in the model's coordinates."""
        return _Converter(self, self.style, pictures).turns() if self.style else self.turns

    def way_back(self, pictures: Mapping[MediaFile, Picture], pixel_boxes: bool) -> BoxScale | None:
        """For a dataset without any boxes, a model that counts resized pixels is mapped back to the file's."""
        if not self.style:
            return None
        return _Converter(self, self.style, pictures).way_back("pixels" if pixel_boxes else None)


class _Converter:
    def __init__(self, branch: Branch, style: BoxStyle, pictures: Mapping[MediaFile, Picture]) -> None:
        self._turns, self._objects, _, self._is_strict = branch
        self._style, self._pictures = style, pictures
        self._unmarked: Unmarked = "none" if self._objects.boxes else unmarked_in(self._turns, style.is_stated)
        self._originals: dict[str, Sequence[str]] = {}

    def turns(self) -> list[Turn]:
        turns, units = list(self._turns), self._style.units
        in_prompt = self._unmarked
        if self._style.hides_label and not has_box_tag(turns[:-1]):
            in_prompt = unmarked_in(turns, self._style.is_stated)
        for place, files in enumerate(_files_in_view(turns)):
            unmarked = self._unmarked if place == len(turns) - 1 else in_prompt
            if files and units and units != "as_typed":
                rewrite = partial(self._typed, files, units)
                change = partial(rewrite_coordinates, rewrite=rewrite, unmarked=unmarked)
                turns[place] = _rewritten(turns[place], change)
        return _filled(turns, BOX_TAG, [self._written(box) for box in self._objects.boxes])

    def way_back(self, default: BoxUnits | None) -> BoxScale | None:
        self.turns()  # It collects the originals.
        units = self._style.units or self._style.object_units or default
        files, unmarked = _files_in_view(self._turns)[-1], self._unmarked
        if self._objects.boxes:
            last = self._objects.boxes[-1]
            units, files = last.units, self._files_of(last)
        if self._style.format == "new" and (self._objects or self._style.object_units):
            unmarked = "all"
        scales = self._scales(files, units) if units else set()
        if len(scales) != 1:
            return None
        ((own, model),) = scales
        if own == model and not self._originals:
            return None
        factors = own.width / model.width, own.height / model.height
        decimals = _FRACTION_DECIMALS if units == "norm1" else 0
        return BoxScale(factors, decimals, unmarked, self._originals)

    def _scales(self, files: Sequence[MediaFile], units: BoxUnits) -> set[tuple[Size, Size]]:
        return {(self._pictures[file].size_in(units), self._pictures[file].model) for file in files}

    def _typed(self, files: Sequence[MediaFile], units: BoxUnits, typed: Sequence[str]) -> Sequence[str]:
        scales = self._scales(files, units)
        if len(scales) > 1:
            raise RowError(
                f"its box [{', '.join(typed)}] could lie in any of {len(files)} pictures of different sizes; "
                "write <bbox>, and give the box with its image_id in the column objects"
            )
        ((own, model),) = scales
        numbers = list(map(float, typed))
        if self._is_strict and not lies_within(numbers, own, OVERSHOOT):
            raise RowError(
                f"its box [{', '.join(typed)}] lies outside {own.width} x {own.height}, in {UNIT_NAMES[units]}; "
                "correct it, or set boxes in the dataset's entry"
            )
        if own == model:
            return typed
        inside = [min(max(number, 0), side) for number, side in zip(numbers, cycle(own))]
        return self._converted(inside, typed, own, model)

    def _files_of(self, box: Box) -> list[MediaFile]:
        """The image that a box of `objects` lies in. A row without images counts its videos."""
        files = [part for turn in self._turns for part in turn.parts if isinstance(part, MediaFile)]
        files = [file for file in files if file.kind == "image"] or files
        if files and box.image >= len(files):
            raise RowError(
                f"its objects have the image_id {box.image}, and its images count from 0 to {len(files) - 1}"
            )
        return files[box.image : box.image + 1]

    def _written(self, box: Box) -> str:
        numbers: Sequence[str] = list(map(str, box.numbers))
        for own, model in self._scales(self._files_of(box), box.units):
            numbers = self._converted(box.numbers, numbers, own, model)
        if self._style.format == "new":
            return f"[{', '.join(numbers)}]"
        points = ",".join(f"({x},{y})" for x, y in zip(numbers[::2], numbers[1::2], strict=True))
        return f"<|box_start|>{points}<|box_end|>"

    def _converted(self, numbers: Sequence[float], typed: Sequence[str], own: Size, model: Size) -> list[str]:
        sides = zip(numbers, cycle(own), cycle(model))
        converted = [str(round(number / side * new_side)) for number, side, new_side in sides]
        self._originals[" ".join(converted)] = typed
        return converted


def in_own_coordinates(text: str, scale: BoxScale, is_label: bool) -> str:
    """Maps an answer's boxes back to the dataset's coordinates. A label gets the very numbers that its row has."""

    def rewrite(typed: Sequence[str]) -> Sequence[str]:
        if is_label and (original := scale.originals.get(" ".join(typed))):
            return original
        return [f"{float(number) * factor:.{scale.decimals}f}" for number, factor in zip(typed, cycle(scale.factors))]

    return rewrite_coordinates(text, rewrite, scale.unmarked)


def _texts(turn: Turn) -> list[str]:
    return [part for part in turn.parts if isinstance(part, str)]


def _files_in_view(turns: Sequence[Turn]) -> list[list[MediaFile]]:
    """For each turn, the files of the latest turn that has any. Turns before the first of those get its files."""
    own = [[part for part in turn.parts if isinstance(part, MediaFile)] for turn in turns]
    latest = next(filter(None, own), [])
    in_view = []
    for files in own:
        latest = files or latest
        in_view.append(latest)
    return in_view


def _rewritten(turn: Turn, change: Callable[[str], str]) -> Turn:
    parts = tuple(change(part) if isinstance(part, str) else part for part in turn.parts)
    answer = turn.answer
    if answer:
        answer = Answer(change(answer.text), change(answer.thought), tuple(map(change, answer.calls)))
    return replace(turn, parts=parts, answer=answer)


def _filled(turns: Sequence[Turn], tag: re.Pattern[str], values: Sequence[str]) -> list[Turn]:
    """Puts the values in place of the tags, in order."""
    if not values:
        return list(turns)
    filled, done = [], 0
    for turn in turns:
        count = sum(len(tag.findall(text)) for text in _texts(turn))
        filled.append(_filled_turn(turn, tag, values[done : done + count]))
        done += count
    return filled


def _filled_turn(turn: Turn, tag: re.Pattern[str], values: Sequence[str]) -> Turn:
    def fill(text: str, remaining: Iterator[str]) -> str:
        return tag.sub(lambda found: next(remaining, found[0]), text)

    remaining = iter(values)
    parts = tuple(fill(part, remaining) if isinstance(part, str) else part for part in turn.parts)
    if not turn.answer:
        return replace(turn, parts=parts)
    remaining = iter(values)  # The answer's fields hold the same text once more.
    thought = fill(turn.answer.thought, remaining)
    text = fill(turn.answer.text, remaining)
    in_json = (json.dumps(value, ensure_ascii=False)[1:-1] for value in remaining)
    calls = tuple(fill(call, in_json) for call in turn.answer.calls)
    return replace(turn, parts=parts, answer=Answer(text, thought, calls))
