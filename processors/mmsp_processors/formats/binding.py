"""Matches a dialogue's media placeholders to the row's files, and gives each file its options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmsp_processors.conversation import MediaFile, MediaKind, Turn
from mmsp_processors.errors import RowError
from mmsp_processors.formats.columns import Row
from mmsp_processors.formats.locating import PICTURE_SUFFIXES, Locator
from mmsp_processors.formats.markup import PLACEHOLDER, check_markup
from mmsp_processors.formats.messages import Inline, RawTurn
from mmsp_processors.formats.options import NAMES, combine, object_names, read_options
from mmsp_processors.formats.readers import parse_json
from mmsp_processors.notes import Note, is_filled, note_unread

_KINDS: tuple[MediaKind, ...] = ("image", "video")
# The roles in whose text a placeholder may stand for a file, the usual ones first. The others are LLaMA-Factory's.
_MEDIA_ROLES = (("system", "user"), ("user",), ("user", "assistant"))
_Parts = list[str | Inline]


@dataclass(frozen=True)
class Binder:
    locate: Locator
    sees_media: bool
    options: Mapping[str, Mapping[str, Any]]  # The dataset's, for each kind of media.

    def __call__(self, messages: Sequence[RawTurn], row: Row, prefix: str = "") -> tuple[Turn, ...]:
        """`prefix` starts the names of the media columns that take the place of the usual ones."""
        columns = {kind: f"{prefix}{kind}s" if row.has(f"{prefix}{kind}s") else f"{kind}s" for kind in _KINDS}
        is_plain = all(isinstance(part, str) and "<" not in part for m in messages for part in m.parts)
        if is_plain and not any(map(row.has, columns.values())):
            return tuple(_turn(message, message.parts) for message in messages)
        files = {kind: self._files(messages, row, column, kind) for kind, column in columns.items()}
        roles = _media_roles(messages, files, row.names.described) if self.sees_media or any(files.values()) else ()
        split = [_split(message.parts) if message.role in roles else list(message.parts) for message in messages]
        has_objects = row.has(f"{prefix}objects") or row.has("objects")
        for message, parts in zip(messages, split, strict=True):
            for text in (part for part in parts if isinstance(part, str)):
                check_markup(text, message.role in roles, has_objects, row.names.described, row.notes)
        wanted = _wanted(split)
        # LLaVA's video data marks its clip with <image>.
        has_llava_clip = len(files["video"]) == 1 and is_filled(row.values.get("video"))
        as_video = wanted == ["image"] and not files["image"] and has_llava_clip
        first = next(parts for message, parts in zip(messages, split, strict=True) if message.role == "user")
        for kind in () if as_video else _KINDS:
            if wanted.count(kind) and not files[kind]:
                raise row.lacks(f"file for its <{kind}>", f"{kind}s")
            if (missing := len(files[kind]) - wanted.count(kind)) < 0:
                raise RowError(f"it has {wanted.count(kind)} <{kind}> placeholders and {len(files[kind])} {kind}s")
            if missing:
                advice = "Write a placeholder for each file to choose its place."
                row.notes.add(Note("the missing placeholder {} is put before the first prompt", f"<{kind}>", advice))
                first[:0] = [Inline(kind)] * missing

        def bound(part: str | Inline) -> str | MediaFile:
            if isinstance(part, str):
                return part
            kind: MediaKind = "video" if as_video and part.value is None else part.kind
            return self._file(kind, files[kind].pop(0) if part.value is None else part.value, part.fields, row)

        pairs = zip(messages, split, strict=True)
        return tuple(_turn(message, tuple(map(bound, parts))) for message, parts in pairs)

    def _files(self, messages: Sequence[RawTurn], row: Row, column: str, kind: MediaKind) -> list[Any]:
        """The files of a media column that the messages do not hold themselves."""
        marks = [part for message in messages for part in _split(message.parts) if isinstance(part, Inline)]
        if not self.sees_media and not marks and row.names.is_guess(column):
            return []  # Neither the entry nor the text asks a text model to look at them.
        files, own = _listed(row.get(column), kind), [mark for mark in marks if mark.kind == kind]
        held = [mark.value for mark in own if mark.value is not None]
        if not held and len(files) == 1 and isinstance(files[0], list) and len(files[0]) == len(own) > 1:
            return list(files[0])  # Pictures with a placeholder each are not the frames of one video.
        if not held or len(files) <= len(own) - len(held):
            return files
        sources, others = [self._file(kind, value, {}, row).source for value in held], []
        for value in files:
            if (file := self._file(kind, value, {}, row)).source not in sources:
                others.append(value)
            elif isinstance(value, dict) and value not in held:
                note_unread(value, ("bytes", "path", "url", kind), "media field", row.notes)
            if file.source in sources:
                sources.remove(file.source)
        return others

    def _file(self, kind: MediaKind, value: Any, beside: Mapping[str, Any], row: Row) -> MediaFile:
        """`beside` holds the other fields of the content part that stands for it."""
        value, fields = _unwrapped(value, kind)
        fields |= {name: field for name, field in beside.items() if is_filled(field)}
        if bounds := [name for name in ("start_frame", "end_frame") if name in fields]:
            raise RowError(
                f"a video has {' and '.join(bounds)}; give its range as video_start and video_end, in seconds"
            )
        note_unread(fields, names := object_names(kind), "media field", row.notes)
        stated = {name: row.get(name) for name in NAMES[kind]}
        advice = "It overrides the config. If the column only describes the file, rename it."
        row.notes.update(
            Note("the column {} is followed", name, advice) for name in ("fps", "nframes") if stated.get(name)
        )
        options = combine(self.options.get(kind, {}), read_options(stated, NAMES[kind]), read_options(fields, names))
        if kind == "image":
            return MediaFile(kind, self.locate(value), options)
        if not isinstance(value, list) or not value:
            return MediaFile(kind, self.locate.video(value), options)
        frames = [_unwrapped(frame, "image") for frame in value]
        for _, unread in frames:
            note_unread(unread, (), "frame field", row.notes)
        return MediaFile(kind, tuple(self.locate(frame) for frame, _ in frames), options)


def _unwrapped(value: Any, kind: MediaKind) -> tuple[Any, dict[str, Any]]:
    """The file that a media object names or holds, and the object's other fields."""
    if not isinstance(value, dict):
        return value, {}
    key = next(filter(value.get, ("bytes", "path", "url", kind)), None)
    if key is None:
        raise RowError(f"one of its {kind}s is an object without a path (its fields are {', '.join(map(str, value))})")
    # Beside bytes, a path is only the name that the file once had.
    read = (key, "bytes", "path", "type")
    return value[key], {name: field for name, field in value.items() if name not in read and is_filled(field)}


def _media_roles(
    messages: Sequence[RawTurn], files: Mapping[MediaKind, Sequence[Any]], has_entry: bool
) -> tuple[str, ...]:
    """The first of `_MEDIA_ROLES` that gives each file a placeholder, and each placeholder a file."""
    listed = [kind for kind in _KINDS for _ in files[kind]]
    for roles in _MEDIA_ROLES if listed or has_entry else ():
        if sorted(_wanted([_split(m.parts) if m.role in roles else list(m.parts) for m in messages])) == listed:
            return roles
    return _MEDIA_ROLES[0]


def _wanted(split: Sequence[_Parts]) -> list[MediaKind]:
    return [part.kind for parts in split for part in parts if isinstance(part, Inline) and part.value is None]


def _turn(message: RawTurn, parts: tuple[Any, ...]) -> Turn:
    return Turn(message.role, parts, message.trained, message.answer, message.is_result)


def _split(parts: Sequence[str | Inline]) -> _Parts:
    result: _Parts = []
    for part in parts:
        pieces: list[Any] = PLACEHOLDER.split(part) if isinstance(part, str) else [part]
        result += [Inline(piece) if place % 2 else piece for place, piece in enumerate(pieces)]
    return result


def _listed(value: Any, kind: MediaKind) -> list[Any]:
    if isinstance(value, str) and value[:1] + value[-1:] in ("[]", "{}"):
        value = parse_json(value, f"its list of {kind}s")
    if not isinstance(value, list):
        return [value] if value else []
    pictures = all(str(item).lower().endswith(PICTURE_SUFFIXES) for item in value)
    return [value] if kind == "video" and value and pictures else list(value)
