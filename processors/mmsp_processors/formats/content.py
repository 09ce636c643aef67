"""Parses the content of one message: a text, or a list of texts, images and videos."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mmsp_processors.conversation import MediaKind
from mmsp_processors.errors import RowError
from mmsp_processors.formats.markup import Written
from mmsp_processors.formats.values import prefer_text, with_plain_numbers
from mmsp_processors.notes import Note, note_unread

_MEDIA_PARTS: dict[str, MediaKind] = {"image": "image", "image_url": "image", "video": "video", "video_url": "video"}


@dataclass(frozen=True)
class Inline:
    """An image or a video within a message. With no `value`, it is the next file of the row's media column."""

    kind: MediaKind
    value: Any = None
    fields: Mapping[str, Any] = field(default_factory=dict)  # What else its content part holds, such as `fps`.


def read_content(content: Any, notes: set[Note]) -> tuple[str | Inline, ...]:
    if isinstance(content, Written):
        return content.pieces
    if isinstance(content, str):
        return (content,)
    content = prefer_text(content)
    if isinstance(content, str | int | float):
        return (str(with_plain_numbers(content)),)
    if not isinstance(content, list):
        raise RowError("a message has no text")
    if len(content) > 1 and all(isinstance(part, str) for part in content):
        advice = "If they are alternatives, keep one of them."
        notes.add(Note("{} is joined into one text", "a list of texts", advice))
    parts: list[str | Inline] = []
    for item in content:
        part = _read_part(item, notes)
        parts += part.pieces if isinstance(part, Written) else [part]
    return tuple(parts)


def pop_first(unread: dict[str, Any], *keys: str | None) -> Any:
    """Removes and returns the first of `keys` that has a value. What stays in `unread` is reported later."""
    for key in keys:
        if key and unread.get(key) is not None:
            return unread.pop(key)
    return None


def _read_part(part: Any, notes: set[Note]) -> str | Inline:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise RowError("a content list holds something that is neither text nor an object")
    unread = dict(part)
    part_type = unread.pop("type", None)
    if not part_type:  # Then its first field says what it is.
        part_type = next((key for key, value in unread.items() if value is not None), None)
    part_type = str(part_type)
    if part_type == "text" and isinstance(part.get("text"), str):
        note_unread(unread, ("text",), "content field", notes)
        return part["text"]
    if part_type not in _MEDIA_PARTS:
        raise RowError(f"a content list holds a part of type {part_type}; mmsp reads text, image and video")
    value = pop_first(unread, part_type, "path", "url")
    if value is None and unread.get("source"):
        problem = f"a content part gives its {part_type} as source, which mmsp does not read"
        raise RowError(f"{problem}; put it under {part_type}")
    return Inline(_MEDIA_PARTS[part_type], value, unread)
