"""Decides once for a whole dataset what its typed boxes refer to, and how its `objects` are written."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mmsp_processors.conversation import BoxUnits, Conversation, MediaFile
from mmsp_processors.errors import DataError, RowError
from mmsp_processors.formats.catalogue import Dataset
from mmsp_processors.formats.readers import realise
from mmsp_processors.formats.rows import RowParser
from mmsp_processors.media.description import probe
from mmsp_processors.text.coordinates import Unmarked, may_hold_boxes
from mmsp_processors.text.grounding import (
    OVERSHOOT,
    THOUSAND,
    UNIT_NAMES,
    BoxStyle,
    Size,
    lies_within,
    typed_boxes,
    unmarked_in,
)

_ENOUGH_ROWS = 10_000  # The survey ends after this many rows with boxes, if they decide the question.
_STRAY_SHARE = 0.05  # Fewer boxes than this may be mistakes, and decide nothing.
_LEAST_BOXES, _FILLED, _UNFILLED = 20, 0.9, 0.8
_AS_JSON_VALUE = re.compile(r"""["']\s*:\s*\[?\s*<bbox>""")


class Undecided(Exception):
    """A worker met boxes of a dataset that the main process has not surveyed yet."""


class _Found(NamedTuple):
    numbers: tuple[float, ...]
    picture: Size
    row: int


@dataclass
class Surveys:
    """The box styles by dataset. Each is surveyed when first needed, so a dataset without boxes is read only once."""

    styles: dict[str, BoxStyle] = field(default_factory=dict)
    may_read: bool = True

    def style(self, parser: RowParser, conversation: Conversation) -> BoxStyle | None:
        """Returns None for a row that neither has boxes nor may be answered with some."""
        dataset = parser.dataset
        if not any(conversation.objects):
            if not parser.sees_media or not conversation.has_media:
                return None
            if dataset.boxes:
                return _stated(dataset)
            if parser.kind != "question" and not _has_typed_boxes(conversation):
                return None
        return self.of(parser)

    def of(self, parser: RowParser) -> BoxStyle:
        name = parser.dataset.name
        if name not in self.styles:
            if not self.may_read:
                raise Undecided
            self.styles[name] = _survey(parser)
        return self.styles[name]

    def notices(self, dataset: Dataset) -> list[str]:
        style = self.styles.get(dataset.name)
        if not style or not style.units or style.is_stated:
            return []
        finding = f"In the dataset {dataset.name}, the boxes are read as {UNIT_NAMES[style.units]}"
        return [f"{finding}. If they are not, set boxes in its entry in dataset_info.json."]


def _stated(dataset: Dataset) -> BoxStyle:
    return BoxStyle(dataset.boxes, is_stated=bool(dataset.boxes), format=dataset.bbox_format or "legacy")


def _has_typed_boxes(conversation: Conversation) -> bool:
    return any(any(typed_boxes(turns, unmarked_in(turns, is_stated=False))) for turns in conversation.dialogues)


def _survey(parser: RowParser) -> BoxStyle:
    """Reads the dataset from its start, so that the result does not depend on which of its rows a run takes."""
    dataset, found, rows = parser.dataset, list[_Found](), 0
    style, size_of = _stated(dataset), lru_cache(maxsize=64)(_size)
    for number, row in enumerate(dataset.rows()):
        with suppress(RowError):  # Preprocessing reports a bad row.
            values = realise(row)
            if not may_hold_boxes(json.dumps(values, ensure_ascii=False, skipkeys=True, default=lambda _: "")):
                continue
            conversation = parser.parse(values)
            turns = conversation.dialogues[0]  # A rejected answer's boxes may be anywhere.
            has_objects = bool(conversation.objects and conversation.objects[0].boxes)
            if has_objects:
                style = _with_objects(style, conversation, dataset)
            unmarked: Unmarked = "none" if has_objects else unmarked_in(turns, is_stated=False)
            for numbers, files in () if dataset.boxes else typed_boxes(turns, unmarked):
                widths, heights = zip(*map(size_of, files), strict=True)
                found.append(_Found(numbers, Size(max(widths), max(heights)), number))
            rows += 1
            if rows % _ENOUGH_ROWS == 0 and found and _units(found):
                break
    if not found:
        return style
    if (units := _units(found)) is None:
        raise DataError(_undecidable(dataset, found[0]))
    return replace(style, units=units)


def _size(file: MediaFile) -> Size:
    found = probe(MediaFile(file.kind, file.source))
    return Size(found.width, found.height)


def _with_objects(style: BoxStyle, conversation: Conversation, dataset: Dataset) -> BoxStyle:
    """A <bbox> that stands as a value in JSON needs a list, since Qwen's markers would break the JSON."""
    style = replace(style, object_units=style.object_units or conversation.objects[0].boxes[0].units)
    texts = (part for turn in conversation.dialogues[0] for part in turn.parts if isinstance(part, str))
    if not dataset.bbox_format and any(map(_AS_JSON_VALUE.search, texts)):
        return replace(style, format="new")
    return style


def _units(found: list[_Found]) -> BoxUnits | None:
    """Returns the only units that suit the boxes, or None."""
    boxes = [box for box in {(box.numbers, box.picture): box for box in found}.values() if any(box.numbers)]
    strays = _STRAY_SHARE * len(boxes)
    fractions = sum(max(box.numbers) <= OVERSHOOT for box in boxes)
    if fractions > strays:
        return "norm1" if len(boxes) - fractions <= strays else None
    in_picture = [box for box in boxes if lies_within(box.numbers, box.picture, OVERSHOOT)]
    only_pixels = sum(not lies_within(box.numbers, THOUSAND) for box in in_picture)
    only_thousandths = sum(
        lies_within(box.numbers, THOUSAND) and not lies_within(box.numbers, box.picture, OVERSHOOT) for box in boxes
    )
    if only_pixels and only_thousandths <= _STRAY_SHARE * only_pixels:
        return "pixels"
    if only_thousandths > strays and only_pixels <= _STRAY_SHARE * only_thousandths:
        return "norm1000"
    return None if only_pixels else _units_by_reach(in_picture)


def _units_by_reach(boxes: list[_Found]) -> BoxUnits | None:
    """Where both units are possible, many boxes reach the right and lower edges in the true ones, and not in others."""
    if len(boxes) < _LEAST_BOXES:
        return None
    corners = np.array([(max(box.numbers[::2]), max(box.numbers[1::2])) for box in boxes])
    in_pixels = (corners / [box.picture for box in boxes]).max(axis=0).min()
    in_thousandths = (corners / THOUSAND).max(axis=0).min()
    if in_pixels >= _FILLED and in_thousandths <= _UNFILLED:
        return "pixels"
    if in_thousandths >= _FILLED and in_pixels <= _UNFILLED:
        return "norm1000"
    return None


def _undecidable(dataset: Dataset, first: _Found) -> str:
    numbers = ", ".join(f"{number:g}" for number in first.numbers[:4])
    place = "In its entry in dataset_info.json"
    if not dataset.described:
        place = f'Give it an entry in dataset_info.json, such as "mine": {{"file_name": "{dataset.file_name}"}}. There'
    return (
        f"The boxes of the dataset {dataset.name} do not show what they refer to, such as [{numbers}] in row "
        f"{first.row}, whose picture is {first.picture.width} x {first.picture.height}. {place}, "
        'set "boxes" to "pixels" (of the file), "norm1000" (from 0 to 1000), "norm1" (from 0 to 1), '
        'or "as_typed" to leave the numbers alone.'
    )
