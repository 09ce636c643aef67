"""Rewrites a dialogue as the teacher sees it, by the columns teacher_prompt, teacher_images and teacher_videos."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mmsp_processors.conversation import MediaFile, MediaKind, Turn
from mmsp_processors.errors import RowError
from mmsp_processors.formats.binding import KINDS, Binder, column_files, split_placeholders
from mmsp_processors.formats.columns import Row
from mmsp_processors.formats.content import Inline, read_content

_Parts = list[str | Inline | MediaFile]  # An `Inline` is a place that still needs its file.
_FILE_FIELDS = ("bytes", "path", "url", "video")


def teacher_view(turns: Sequence[Turn], row: Row, binder: Binder) -> tuple[Turn, ...]:
    """teacher_prompt replaces the user's last message, and a teacher's media column all the row's files of its kind."""
    prompt = row.get("teacher_prompt")
    if not prompt and not any(row.has(f"teacher_{kind}s") for kind in KINDS):
        return tuple(turns)
    dialogue = [_without_files(turn) for turn in turns]
    asked = max(place for place, turn in enumerate(turns) if turn.role == "user" and not turn.is_result)
    if prompt:
        dialogue[asked] = _prompt_parts(prompt, row, binder)

    for kind in KINDS:
        own = [file for turn in turns for file in turn.files if file.kind == kind]
        stated = row.get(f"teacher_{kind}s")
        files = [_teacher_file(kind, value, own, row, binder) for value in column_files(stated, kind)]
        places = _places(dialogue, kind)
        is_meant_to_see_none = prompt and not places and (stated == [] or not binder.sees_media)
        if not files and not is_meant_to_see_none:
            files = own
        if prompt and len(places) > len(files):
            raise RowError(f"its teacher_prompt leaves {len(places)} <{kind}> placeholders for {len(files)} {kind}s")
        _fill(dialogue, places, files, asked)
    return tuple(_with_parts(turn, parts) for turn, parts in zip(turns, dialogue, strict=True))


def _without_files(turn: Turn) -> _Parts:
    return [Inline(part.kind) if isinstance(part, MediaFile) else part for part in turn.parts]


def _prompt_parts(prompt: Any, row: Row, binder: Binder) -> _Parts:
    parts: _Parts = []
    for part in split_placeholders(read_content(prompt, row.notes)):
        if isinstance(part, Inline) and part.value is not None:
            parts.append(binder.file(part.kind, part.value, part.fields, row))
        else:
            parts.append(Inline(part.kind) if isinstance(part, Inline) else part)
    return parts


def _teacher_file(kind: MediaKind, value: Any, own: Sequence[MediaFile], row: Row, binder: Binder) -> MediaFile:
    """An object that names no file, such as a bare time range, stands for the row's own video."""
    if kind == "image" or not isinstance(value, dict) or any(value.get(name) for name in _FILE_FIELDS):
        return binder.file(kind, value, {}, row)
    if len(own) != 1:
        raise RowError(f"one of its teacher_videos has no path, and the row has {len(own)} videos that it could mean")
    source = own[0].source
    return binder.file(kind, list(source) if isinstance(source, tuple) else source, value, row)


def _places(dialogue: Sequence[_Parts], kind: MediaKind) -> list[tuple[int, int]]:
    """Returns the number of the message and of the part for each open place of that kind."""
    places = []
    for message, parts in enumerate(dialogue):
        places += [(message, index) for index, part in enumerate(parts) if part == Inline(kind)]
    return places


def _fill(dialogue: Sequence[_Parts], places: list[tuple[int, int]], files: Sequence[MediaFile], asked: int) -> None:
    """The last place takes all files that are left. Without any place they go before the message `asked`."""
    if not places:
        dialogue[asked][:0] = files
        return
    for number, (message, index) in reversed(list(enumerate(places))):
        stop = None if number == len(places) - 1 else number + 1
        dialogue[message][index : index + 1] = files[number:stop]


def _with_parts(turn: Turn, parts: Any) -> Turn:
    return replace(turn, parts=tuple(parts))
