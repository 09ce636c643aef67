"""Reads ms-swift's column `objects`, which holds the names and boxes for a row's <ref-object> and <bbox> tags."""

from collections.abc import Sequence
from typing import Any

from mmsp_processors.conversation import BOX_TAG, NAME_TAG, Box, BoxUnits, Objects, Turn
from mmsp_processors.errors import RowError
from mmsp_processors.formats.columns import Row
from mmsp_processors.formats.readers import parse_json
from mmsp_processors.formats.values import with_plain_numbers
from mmsp_processors.notes import note_unread

_UNITS: dict[str, BoxUnits] = {"real": "pixels", "norm1": "norm1"}
_LARGEST = 10**9


def read_objects(turns: Sequence[Turn], row: Row, prefix: str = "") -> Objects:
    """Returns as many names and boxes as the turns have tags. `prefix` starts the name of the column to prefer."""
    column = f"{prefix}objects" if row.has(f"{prefix}objects") else "objects"
    if not row.has(column):
        return Objects()
    texts = [part for turn in turns for part in turn.parts if isinstance(part, str)]
    names_wanted = sum(len(NAME_TAG.findall(text)) for text in texts)
    boxes_wanted = sum(len(BOX_TAG.findall(text)) for text in texts)
    if not names_wanted and not boxes_wanted:
        return Objects()
    objects = with_plain_numbers(parse_json(row.get(column), f"its column {column}"))
    if not isinstance(objects, dict):
        raise RowError(f"its column {column} is not an object with the lists ref and bbox")
    note_unread(objects, ("ref", "bbox", "bbox_type", "image_id"), "objects field", row.notes)
    names = _first(objects, "ref", names_wanted, "<ref-object>")
    boxes = _first(objects, "bbox", boxes_wanted, "<bbox>")
    kind = str(objects.get("bbox_type") or "real")
    if kind not in _UNITS:
        raise RowError(f"its bbox_type is {kind}, and must be real or norm1")
    images = objects.get("image_id") or []
    if not isinstance(images, list) or not all(isinstance(image, int) and image >= 0 for image in images):
        raise RowError("its image_id is not a list of whole numbers from 0")
    images = images + [0] * (len(boxes) - len(images))
    placed = (Box(_corners(box), _UNITS[kind], image) for box, image in zip(boxes, images, strict=False))
    return Objects(tuple(map(str, names)), tuple(placed))


def _first(objects: dict[str, Any], field: str, count: int, tag: str) -> list[Any]:
    values = objects.get(field) or []
    if not isinstance(values, list):
        raise RowError(f"the field {field} of its objects is not a list")
    if len(values) < count:
        raise RowError(f"it has {count} {tag} tags, and its objects have {len(values)} in {field}; give one for each")
    return values[:count]


def _corners(box: Any) -> tuple[float, ...]:
    """A point, or a box with its upper left corner first."""
    is_numbers = isinstance(box, list) and all(isinstance(each, int | float) and abs(each) < _LARGEST for each in box)
    if not is_numbers or len(box) not in (2, 4):
        raise RowError(f"its objects hold the box {str(box)[:60]}; write [x, y] or [x1, y1, x2, y2]")
    if len(box) == 2:
        return tuple(box)
    left, right = sorted(box[::2])
    top, bottom = sorted(box[1::2])
    return left, top, right, bottom
