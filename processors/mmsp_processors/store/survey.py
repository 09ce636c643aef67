"""Decides once for a whole dataset what its typed boxes refer to, and how its `objects` are written."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mmsp_processors.conversation import BoxFormat, BoxUnits, Conversation, MediaFile, Turn
from mmsp_processors.errors import DataError, RowError
from mmsp_processors.formats.dataset import Dataset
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
    has_box_tag,
    has_name_tag,
    lies_within,
    typed_boxes,
    unmarked_in,
)

_ENOUGH_ROWS = 10_000  # The survey ends after this many rows with boxes, if they decide the question.
_STRAY_SHARE = 0.05  # A smaller share of the boxes may be mistakes, and decides nothing.
# Where both units are possible, it takes this many boxes to decide. They must reach this share of the picture in one
# of the units, and stay within that share in the other.
_LEAST_BOXES = 20
_FILLED = 0.9
_UNFILLED = 0.8
_AS_JSON_VALUE = re.compile(r"""["']\s*:\s*\[?\s*<bbox>""")


class Undecided(Exception):
    """A worker met boxes of a dataset that the main process has not surveyed yet."""


class _TypedBox(NamedTuple):
    numbers: tuple[float, ...]
    picture: Size
    row: int


@dataclass
class _Evidence:
    """The facts that a dataset's rows show about its boxes."""

    typed: list[_TypedBox] = field(default_factory=list)
    has_objects: bool = False  # Whether the column `objects` fills any <ref-object> or <bbox>.
    object_units: BoxUnits | None = None  # The units of the first box in that column.
    has_box_in_json: bool = False  # Whether a <bbox> stands as a value in JSON.


@dataclass
class Surveys:
    """The box styles by dataset. Each is surveyed when first needed, so a dataset without boxes is read only once."""

    styles: dict[str, BoxStyle] = field(default_factory=dict)
    may_read: bool = True
    # Questions that were held out of training data are read as training read them, from prompts and answers alike.
    # The style of any other question's prompt is decided without the labels.
    is_training_data: bool = False

    def style(self, parser: RowParser, conversation: Conversation) -> BoxStyle | None:
        """Returns the style of a row's boxes, or None if it neither has boxes nor may be answered with some."""
        dataset = parser.dataset
        if not any(conversation.objects):
            if not parser.sees_media or not conversation.has_media:
                return None
            if dataset.boxes:
                return BoxStyle(dataset.boxes, is_stated=True, format=dataset.bbox_format or "legacy")
            if parser.kind != "question" and not _has_typed_boxes(conversation):
                return None
        return self.dataset_style(parser)

    def dataset_style(self, parser: RowParser) -> BoxStyle:
        """Returns the style of the parser's dataset, and surveys the dataset if that is not known yet."""
        name = parser.dataset.name
        if name not in self.styles:
            if not self.may_read:
                raise Undecided
            hides_labels = parser.kind == "question" and not self.is_training_data
            self.styles[name] = _survey(parser, hides_labels)
        return self.styles[name]

    def notices(self, dataset: Dataset) -> list[str]:
        style = self.styles.get(dataset.name)
        if not style or not style.units or style.is_stated:
            return []
        finding = f"In the dataset {dataset.name}, the boxes are read as {UNIT_NAMES[style.units]}"
        return [f"{finding}. If they are not, set boxes in its entry in dataset_info.json."]


def _has_typed_boxes(conversation: Conversation) -> bool:
    return any(any(typed_boxes(turns, unmarked_in(turns, is_stated=False))) for turns in conversation.dialogues)


def _survey(parser: RowParser, hides_labels: bool) -> BoxStyle:
    """Returns the dataset's style. With `hides_labels`, the labels decide only what no prompt depends on."""
    dataset = parser.dataset
    evidence = _gather_evidence(parser, prompts_only=False)
    in_prompts = _gather_evidence(parser, prompts_only=True) if hides_labels else _Evidence()

    units = dataset.boxes
    typed = in_prompts.typed or evidence.typed
    if typed:
        units = _units(typed)
        if units is None:
            raise DataError(_undecidable_units(dataset, typed[0], in_prompts=bool(in_prompts.typed)))

    # A <bbox> that stands as a value in JSON needs a list, since Qwen's markers would break the JSON.
    is_in_json = evidence.has_box_in_json or in_prompts.has_box_in_json
    if is_in_json and in_prompts.has_objects and not in_prompts.has_box_in_json and not dataset.bbox_format:
        raise DataError(_undecidable_format(dataset))
    implied_format: BoxFormat = "new" if is_in_json else "legacy"
    return BoxStyle(
        units=units,
        is_stated=bool(dataset.boxes),
        format=dataset.bbox_format or implied_format,
        object_units=evidence.object_units,
        hides_label=hides_labels,
    )


def _gather_evidence(parser: RowParser, prompts_only: bool) -> _Evidence:
    """Reads the dataset from its start, so that the result does not depend on which of its rows a run takes."""
    dataset = parser.dataset
    evidence = _Evidence()
    size_of = lru_cache(maxsize=64)(_picture_size)
    rows_with_boxes = 0
    for number, row in enumerate(dataset.rows()):
        with suppress(RowError):  # Preprocessing reports a bad row.
            values = realise(row)
            if not may_hold_boxes(_as_json(values)):
                continue
            conversation = parser.parse(values)
            turns = conversation.dialogues[0]  # A rejected answer's boxes may be anywhere.
            if prompts_only:
                turns = turns[:-1]
            has_object_boxes = _note_objects(evidence, conversation, turns)
            unmarked: Unmarked = "none" if has_object_boxes else unmarked_in(turns, is_stated=False)
            boxes = [] if dataset.boxes else list(typed_boxes(turns, unmarked))
            for numbers, files in boxes:
                widths, heights = zip(*map(size_of, files), strict=True)
                evidence.typed.append(_TypedBox(numbers, Size(max(widths), max(heights)), number))
            if prompts_only and not boxes:
                continue  # A row must not count towards the limit because of its label.
            rows_with_boxes += 1
            if rows_with_boxes % _ENOUGH_ROWS == 0 and evidence.typed and _units(evidence.typed):
                break
    return evidence


def _as_json(values: Any) -> str:
    return json.dumps(values, ensure_ascii=False, skipkeys=True, default=lambda _: "")


def _note_objects(evidence: _Evidence, conversation: Conversation, turns: Sequence[Turn]) -> bool:
    """Adds what `turns` take from the column `objects` to the evidence. Returns whether they take a box."""
    if not conversation.objects:
        return False
    objects = conversation.objects[0]
    if objects.names and has_name_tag(turns):
        evidence.has_objects = True
    if not (objects.boxes and has_box_tag(turns)):
        return False
    evidence.has_objects = True
    evidence.object_units = evidence.object_units or objects.boxes[0].units
    if any(_AS_JSON_VALUE.search(text) for turn in turns for text in turn.texts):
        evidence.has_box_in_json = True
    return True


def _picture_size(file: MediaFile) -> Size:
    probed = probe(MediaFile(file.kind, file.source))
    return Size(probed.width, probed.height)


def _units(typed: list[_TypedBox]) -> BoxUnits | None:
    """Returns the only units that suit the boxes, or None."""
    distinct = {(box.numbers, box.picture): box for box in typed}
    boxes = [box for box in distinct.values() if any(box.numbers)]
    strays = _STRAY_SHARE * len(boxes)
    # Boxes with no number above 1 are fractions of the picture, if nearly all are so.
    fractions = sum(max(box.numbers) <= OVERSHOOT for box in boxes)
    if fractions > strays:
        return "norm1" if len(boxes) - fractions <= strays else None

    in_picture = [box for box in boxes if lies_within(box.numbers, box.picture, OVERSHOOT)]
    outside_picture = [box for box in boxes if not lies_within(box.numbers, box.picture, OVERSHOOT)]
    # A box that fits the picture and passes 1000 must be in pixels, and one that does the opposite in thousandths.
    only_pixels = sum(not lies_within(box.numbers, THOUSAND) for box in in_picture)
    only_thousandths = sum(lies_within(box.numbers, THOUSAND) for box in outside_picture)
    if only_pixels and only_thousandths <= _STRAY_SHARE * only_pixels:
        return "pixels"
    if only_thousandths > strays and only_pixels <= _STRAY_SHARE * only_thousandths:
        return "norm1000"
    return None if only_pixels else _units_by_extent(in_picture)


def _units_by_extent(boxes: list[_TypedBox]) -> BoxUnits | None:
    """Decides where both units are possible. Many boxes reach the right and lower edges only in the true units."""
    if len(boxes) < _LEAST_BOXES:
        return None
    corners = np.array([(max(box.numbers[::2]), max(box.numbers[1::2])) for box in boxes])
    extent_in_pixels = (corners / [box.picture for box in boxes]).max(axis=0).min()
    extent_in_thousandths = (corners / THOUSAND).max(axis=0).min()
    if extent_in_pixels >= _FILLED and extent_in_thousandths <= _UNFILLED:
        return "pixels"
    if extent_in_thousandths >= _FILLED and extent_in_pixels <= _UNFILLED:
        return "norm1000"
    return None


def _where_to_set(dataset: Dataset) -> str:
    if dataset.described:
        return "In its entry in dataset_info.json"
    return f'Give it an entry in dataset_info.json, such as "mine": {{"file_name": "{dataset.file_name}"}}. There'


def _undecidable_units(dataset: Dataset, example: _TypedBox, in_prompts: bool) -> str:
    numbers = ", ".join(f"{number:g}" for number in example.numbers[:4])
    subject = "The boxes in the prompts" if in_prompts else "The boxes"
    return (
        f"{subject} of the dataset {dataset.name} do not show what they refer to, such as [{numbers}] in row "
        f"{example.row}, whose picture is {example.picture.width} x {example.picture.height}. "
        f'{_where_to_set(dataset)}, set "boxes" to "pixels" (of the file), "norm1000" (from 0 to 1000), '
        '"norm1" (from 0 to 1), or "as_typed" to leave the numbers alone.'
    )


def _undecidable_format(dataset: Dataset) -> str:
    return (
        f"Only the labels of the dataset {dataset.name} show how its objects are written, and a label must not change "
        f'its prompt. {_where_to_set(dataset)}, set "bbox_format" to "new" (plain names and lists, which JSON needs) '
        'or "legacy" (in Qwen\'s markers).'
    )
