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
        sizes = {"pixels": self.file, "norm1000": THOUSAND, "norm1": Size(1, 1), "as_typed": self.model}
        return sizes[units]


class _Scale(NamedTuple):
    """The size of one picture in the dataset's coordinates, and in the model's."""

    dataset: Size
    model: Size


@dataclass(frozen=True)
class BoxStyle:
    """Says how all the boxes of a dataset are read and written."""

    units: BoxUnits | None = None  # What typed boxes refer to. It is None if the dataset has none.
    is_stated: bool = False  # Whether the dataset's entry gives the units.
    format: BoxFormat = "legacy"  # How a column `objects` is written into the text.
    object_units: BoxUnits | None = None  # The units of the first row with `objects`, for the rows without a label.
    hides_label: bool = False  # Whether the last answer is a label, which must not change how the prompt is read.


def unmarked_in(turns: Sequence[Turn], is_stated: bool) -> Unmarked:
    """Says which lists of numbers without a key or a tag are coordinates. Only the entry or a prompt makes them so."""
    if is_stated:
        return "all"
    prompts = (text for turn in turns if turn.role != "assistant" for text in turn.texts)
    return "boxes" if any(map(asks_for_boxes, prompts)) else "none"


def typed_boxes(turns: Sequence[Turn], unmarked: Unmarked) -> Iterator[tuple[tuple[float, ...], list[MediaFile]]]:
    """Yields the numbers of each typed box or point, and the files that it may lie in."""
    for turn, files in zip(turns, _files_in_view(turns), strict=True):
        if not files:
            continue
        for text in turn.texts:
            for numbers in find_coordinates(text, unmarked):
                yield numbers, files


def has_box_tag(turns: Sequence[Turn]) -> bool:
    return any(BOX_TAG.search(text) for turn in turns for text in turn.texts)


def has_name_tag(turns: Sequence[Turn]) -> bool:
    return any(NAME_TAG.search(text) for turn in turns for text in turn.texts)


def lies_within(numbers: Sequence[float], size: Size, margin: float = 1) -> bool:
    """Whether no x passes the width, and no y the height, times `margin`. The numbers are x and y in turn."""
    return all(number <= side * margin for number, side in zip(numbers, cycle(size)))


def with_names(turns: Sequence[Turn], objects: Objects, box_format: BoxFormat) -> list[Turn]:
    """Returns the turns with a name in place of each <ref-object>."""
    names = objects.names
    if box_format == "legacy":
        names = tuple(f"<|object_ref_start|>{name}<|object_ref_end|>" for name in names)
    return _filled(turns, NAME_TAG, names)


class Branch(NamedTuple):
    """A dialogue whose boxes are still the dataset's. With `is_strict`, one outside its picture makes a bad row."""

    turns: Sequence[Turn]
    objects: Objects
    style: BoxStyle | None
    is_strict: bool

    @property
    def files(self) -> list[MediaFile]:
        return [file for turn in self.turns for file in turn.files]

    def placed(self, pictures: Mapping[MediaFile, Picture]) -> Sequence[Turn]:
        """Returns the turns with their boxes in the model's coordinates."""
        return _Converter(self, self.style, pictures).turns() if self.style else self.turns

    def way_back(self, pictures: Mapping[MediaFile, Picture], pixel_boxes: bool) -> BoxScale | None:
        """Returns how an answer's boxes map back to the dataset's coordinates, or None if they stay as they are.

        For a dataset without any boxes, a model that counts resized pixels is mapped back to the file's.
        """
        if not self.style:
            return None
        return _Converter(self, self.style, pictures).way_back(default_units="pixels" if pixel_boxes else None)


class _Converter:
    """Converts the boxes of one branch, for one choice of its pictures' sizes."""

    def __init__(self, branch: Branch, style: BoxStyle, pictures: Mapping[MediaFile, Picture]) -> None:
        self._branch = branch
        self._style = style
        self._pictures = pictures
        self._originals: dict[str, Sequence[str]] = {}  # The row's own numbers, by those that were written for them.
        # Beside boxes from the column `objects`, an unmarked list of numbers is something else.
        self._unmarked: Unmarked = "none" if branch.objects.boxes else unmarked_in(branch.turns, style.is_stated)
        self._unmarked_in_prompt = self._unmarked
        if style.hides_label and not has_box_tag(branch.turns[:-1]):
            self._unmarked_in_prompt = unmarked_in(branch.turns, style.is_stated)

    def turns(self) -> list[Turn]:
        turns = self._with_typed_boxes_converted()
        return _filled(turns, BOX_TAG, [self._write_object_box(box) for box in self._branch.objects.boxes])

    def way_back(self, default_units: BoxUnits | None) -> BoxScale | None:
        self.turns()  # Converting collects the originals.
        style = self._style
        objects = self._branch.objects
        units: BoxUnits | None
        if objects.boxes:
            units = objects.boxes[-1].units
            files = self._files_of(objects.boxes[-1])
        else:
            units = style.units or style.object_units or default_units
            files = _files_in_view(self._branch.turns)[-1]
        scales = self._scales(files, units) if units else set()
        if len(scales) != 1:
            return None
        (scale,) = scales
        if scale.dataset == scale.model and not self._originals:
            return None
        writes_plain_lists = style.format == "new" and (objects or style.object_units)
        return BoxScale(
            factors=(scale.dataset.width / scale.model.width, scale.dataset.height / scale.model.height),
            decimals=_FRACTION_DECIMALS if units == "norm1" else 0,
            unmarked="all" if writes_plain_lists else self._unmarked,
            originals=self._originals,
        )

    def _with_typed_boxes_converted(self) -> list[Turn]:
        turns = list(self._branch.turns)
        units = self._style.units
        if not units or units == "as_typed":
            return turns
        for index, files in enumerate(_files_in_view(turns)):
            if files:
                unmarked = self._unmarked if index == len(turns) - 1 else self._unmarked_in_prompt
                rewrite = partial(self._convert_typed_box, files, units)
                turns[index] = _rewritten(
                    turns[index], partial(rewrite_coordinates, rewrite=rewrite, unmarked=unmarked)
                )
        return turns

    def _scales(self, files: Sequence[MediaFile], units: BoxUnits) -> set[_Scale]:
        pictures = [self._pictures[file] for file in files]
        return {_Scale(picture.size_in(units), picture.model) for picture in pictures}

    def _convert_typed_box(self, files: Sequence[MediaFile], units: BoxUnits, typed: Sequence[str]) -> Sequence[str]:
        scales = self._scales(files, units)
        if len(scales) > 1:
            raise RowError(
                f"its box [{', '.join(typed)}] could lie in any of {len(files)} pictures of different sizes; "
                "write <bbox>, and give the box with its image_id in the column objects"
            )
        (scale,) = scales
        size = scale.dataset
        numbers = list(map(float, typed))
        if self._branch.is_strict and not lies_within(numbers, size, OVERSHOOT):
            raise RowError(
                f"its box [{', '.join(typed)}] lies outside {size.width} x {size.height}, in {UNIT_NAMES[units]}; "
                "correct it, or set boxes in the dataset's entry"
            )
        if scale.dataset == scale.model:
            return typed
        clamped = [min(max(number, 0), side) for number, side in zip(numbers, cycle(size))]
        return self._convert(clamped, typed, scale)

    def _files_of(self, box: Box) -> list[MediaFile]:
        """Returns the image that a box of `objects` lies in, if any. A row without images counts its videos."""
        images = [file for file in self._branch.files if file.kind == "image"]
        files = images or self._branch.files
        if not files:
            return []
        if box.image >= len(files):
            problem = f"its objects have the image_id {box.image}"
            raise RowError(f"{problem}, and its images count from 0 to {len(files) - 1}")
        return [files[box.image]]

    def _write_object_box(self, box: Box) -> str:
        numbers = list(map(str, box.numbers))
        if files := self._files_of(box):
            (scale,) = self._scales(files, box.units)
            numbers = self._convert(box.numbers, numbers, scale)
        if self._style.format == "new":
            return f"[{', '.join(numbers)}]"
        points = ",".join(f"({x},{y})" for x, y in zip(numbers[::2], numbers[1::2], strict=True))
        return f"<|box_start|>{points}<|box_end|>"

    def _convert(self, numbers: Sequence[float], typed: Sequence[str], scale: _Scale) -> list[str]:
        """Returns the numbers in the model's coordinates, and remembers how they were `typed`."""
        sides = zip(numbers, cycle(scale.dataset), cycle(scale.model))
        converted = [str(round(number / dataset_side * model_side)) for number, dataset_side, model_side in sides]
        self._originals[" ".join(converted)] = typed
        return converted


def in_dataset_coordinates(text: str, scale: BoxScale, is_label: bool) -> str:
    """Maps an answer's boxes back to the dataset's coordinates. A label gets the very numbers that its row has."""

    def rewrite(typed: Sequence[str]) -> Sequence[str]:
        if is_label and (original := scale.originals.get(" ".join(typed))):
            return original
        return [f"{float(number) * factor:.{scale.decimals}f}" for number, factor in zip(typed, cycle(scale.factors))]

    return rewrite_coordinates(text, rewrite, scale.unmarked)


def _files_in_view(turns: Sequence[Turn]) -> list[list[MediaFile]]:
    """Returns for each turn the files of the latest turn that has any. Turns before the first such get its files."""
    files_by_turn = [turn.files for turn in turns]
    latest = next((files for files in files_by_turn if files), [])
    in_view = []
    for files in files_by_turn:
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
    filled = []
    start = 0
    for turn in turns:
        count = sum(len(tag.findall(text)) for text in turn.texts)
        filled.append(_filled_turn(turn, tag, values[start : start + count]))
        start += count
    return filled


def _filled_turn(turn: Turn, tag: re.Pattern[str], values: Sequence[str]) -> Turn:
    def fill(text: str, remaining: Iterator[str]) -> str:
        return tag.sub(lambda match: next(remaining, match[0]), text)

    remaining = iter(values)
    parts = tuple(fill(part, remaining) if isinstance(part, str) else part for part in turn.parts)
    if not turn.answer:
        return replace(turn, parts=parts)
    remaining = iter(values)  # The answer's fields hold the same text once more.
    thought = fill(turn.answer.thought, remaining)
    text = fill(turn.answer.text, remaining)
    # In a call, a value stands inside a JSON string, which already has its quotes.
    escaped_for_json = (json.dumps(value, ensure_ascii=False)[1:-1] for value in remaining)
    calls = tuple(fill(call, escaped_for_json) for call in turn.answer.calls)
    return replace(turn, parts=parts, answer=Answer(text, thought, calls))
