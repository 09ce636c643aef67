"""Reads ms-swift's column `objects`, which holds the names and boxes for a row's <ref-object> and <bbox> tags."""

from collections.abc import Sequence
from typing import Any

from mmsp_processors.conversation import BOX_TAG, NAME_TAG, Box, BoxUnits, Objects, Turn
from mmsp_processors.errors import RowError
from mmsp_processors.formats.columns import Row
from mmsp_processors.formats.values import parse_json, with_plain_numbers
from mmsp_processors.notes import note_unread

_UNITS: dict[str, BoxUnits] = {"real": "pixels", "norm1": "norm1"}
_LARGEST = 10**9


def read_objects(turns: Sequence[Turn], row: Row, prefix: str = "") -> Objects:
    """Returns as many names and boxes as the turns have tags. `prefix` starts the name of the column to prefer."""
    column = row.preferred_column("objects", prefix)
    if not row.has(column):
        return Objects()
    texts = [text for turn in turns for text in turn.texts]
    names_wanted = sum(len(NAME_TAG.findall(text)) for text in texts)
    boxes_wanted = sum(len(BOX_TAG.findall(text)) for text in texts)
    if not names_wanted and not boxes_wanted:
        return Objects()
    objects = with_plain_numbers(parse_json(row.get(column), f"its column {column}"))
    if not isinstance(objects, dict):
        raise RowError(f"its column {column} is not an object with the lists ref and bbox")
    note_unread(objects, ("ref", "bbox", "bbox_type", "image_id"), "objects field", row.notes)
    names = _first_values(objects, "ref", names_wanted, "<ref-object>")
    boxes = _first_values(objects, "bbox", boxes_wanted, "<bbox>")
    bbox_type = str(objects.get("bbox_type") or "real")
    if bbox_type not in _UNITS:
        raise RowError(f"its bbox_type is {bbox_type}, and must be real or norm1")
    images = objects.get("image_id") or []
    if not isinstance(images, list) or not all(isinstance(image, int) and image >= 0 for image in images):
        raise RowError("its image_id is not a list of whole numbers from 0")
    placed = []
    for number, box in enumerate(boxes):
        image = images[number] if number < len(images) else 0
        placed.append(Box(_corners(box), _UNITS[bbox_type], image))
    return Objects(tuple(map(str, names)), tuple(placed))


def _first_values(objects: dict[str, Any], field: str, count: int, tag: str) -> list[Any]:
    """Returns the first `count` values of a field, one for each `tag` in the row."""
    values = objects.get(field) or []
    if not isinstance(values, list):
        raise RowError(f"the field {field} of its objects is not a list")
    if len(values) < count:
        raise RowError(f"it has {count} {tag} tags, and its objects have {len(values)} in {field}; give one for each")
    return values[:count]


def _is_coordinate(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < _LARGEST


def _corners(box: Any) -> tuple[float, ...]:
    """Returns a point as it is, and a box with its upper left corner first."""
    is_numbers = isinstance(box, list) and all(map(_is_coordinate, box))
    if not is_numbers or len(box) not in (2, 4):
        raise RowError(f"its objects hold the box {str(box)[:60]}; write [x, y] or [x1, y1, x2, y2]")
    if len(box) == 2:
        return tuple(box)
    left, right = sorted(box[::2])
    top, bottom = sorted(box[1::2])
    return left, top, right, bottom
