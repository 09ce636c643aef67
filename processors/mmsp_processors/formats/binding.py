"""Matches a dialogue's media placeholders to the row's files, and gives each file its options."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmsp_processors.conversation import MediaFile, MediaKind, MediaOptions, Turn
from mmsp_processors.errors import RowError
from mmsp_processors.formats.columns import Row
from mmsp_processors.formats.content import Inline
from mmsp_processors.formats.locating import PICTURE_SUFFIXES, Locator
from mmsp_processors.formats.markup import PLACEHOLDER, Verbatim, check_markup
from mmsp_processors.formats.messages import RawTurn
from mmsp_processors.formats.options import NAMES, combine, object_names, read_options
from mmsp_processors.formats.values import parse_json
from mmsp_processors.notes import Note, is_filled, note_unread

KINDS: tuple[MediaKind, ...] = ("image", "video")
# The roles in whose text a placeholder may stand for a file, the usual ones first. The others are LLaMA-Factory's.
_MEDIA_ROLES = (("system", "user"), ("user",), ("user", "assistant"))
_Parts = list[str | Inline]
_Files = dict[MediaKind, list[Any]]  # The values in a row's media columns, for each kind.


@dataclass(frozen=True)
class Binder:
    locate: Locator
    sees_media: bool
    options: Mapping[str, Mapping[str, Any]]  # The dataset's options for each kind of media.

    def bind(self, messages: Sequence[RawTurn], row: Row, prefix: str = "") -> tuple[Turn, ...]:
        """Returns the turns with a file in place of each placeholder.

        A media column whose name starts with `prefix`, such as rejected_images, takes the place of the usual one.
        """
        columns = {kind: row.preferred_column(f"{kind}s", prefix) for kind in KINDS}
        if _is_plain_text(messages) and not any(map(row.has, columns.values())):
            return tuple(_turn(message, message.parts) for message in messages)

        files = {kind: self._unplaced_files(messages, row, column, kind) for kind, column in columns.items()}
        roles: Collection[str] = ()
        if self.sees_media or any(files.values()):
            roles = _media_roles(messages, files, has_entry=row.names.described)
        parts_by_message = _split_messages(messages, roles)
        has_objects = row.has(row.preferred_column("objects", prefix))
        for message, parts in zip(messages, parts_by_message, strict=True):
            for part in parts:
                if isinstance(part, str):
                    check_markup(part, message.role in roles, has_objects, row.names.described, row.notes)

        placeholders = _placeholders(parts_by_message)
        # LLaVA's video data marks its clip with <image>.
        has_llava_clip = len(files["video"]) == 1 and is_filled(row.values.get("video"))
        image_means_video = placeholders == ["image"] and not files["image"] and has_llava_clip
        if not image_means_video:
            first_prompt = next(index for index, message in enumerate(messages) if message.role == "user")
            parts_by_message[first_prompt][:0] = _missing_placeholders(placeholders, files, row)

        turns = []
        for message, parts in zip(messages, parts_by_message, strict=True):
            bound = tuple(self._bind_part(part, files, image_means_video, row) for part in parts)
            turns.append(_turn(message, bound))
        return tuple(turns)

    def _bind_part(self, part: str | Inline, files: _Files, image_means_video: bool, row: Row) -> str | MediaFile:
        """Returns a part as text or as a file. A placeholder removes the next file of its kind from `files`."""
        if isinstance(part, str):
            return part
        if part.value is not None:
            return self.file(part.kind, part.value, part.fields, row)
        kind: MediaKind = "video" if image_means_video else part.kind
        return self.file(kind, files[kind].pop(0), part.fields, row)

    def _unplaced_files(self, messages: Sequence[RawTurn], row: Row, column: str, kind: MediaKind) -> list[Any]:
        """Returns the files of a media column that the messages do not hold themselves."""
        all_media = [
            part for message in messages for part in split_placeholders(message.parts) if isinstance(part, Inline)
        ]
        if not self.sees_media and not all_media and row.names.is_guess(column):
            return []  # Neither the entry nor the text asks a text model to look at them.
        files = column_files(row.get(column), kind)
        media = [part for part in all_media if part.kind == kind]
        embedded = [part.value for part in media if part.value is not None]
        if not embedded:
            is_one_list = len(files) == 1 and isinstance(files[0], list)
            if is_one_list and len(files[0]) == len(media) > 1:
                return list(files[0])  # Pictures with a placeholder each are not the frames of one video.
            return files
        placeholders = len(media) - len(embedded)
        if len(files) <= placeholders:
            return files
        return self._without_embedded(files, embedded, kind, row)

    def _without_embedded(self, files: list[Any], embedded: list[Any], kind: MediaKind, row: Row) -> list[Any]:
        """Leaves out the files of a column that only repeat those within the messages."""
        embedded_sources = [self.file(kind, value, {}, row).source for value in embedded]
        others = []
        for value in files:
            source = self.file(kind, value, {}, row).source
            if source not in embedded_sources:
                others.append(value)
                continue
            embedded_sources.remove(source)
            if isinstance(value, dict) and value not in embedded:
                note_unread(value, ("bytes", "path", "url", kind), "media field", row.notes)
        return others

    def file(self, kind: MediaKind, value: Any, part_fields: Mapping[str, Any], row: Row) -> MediaFile:
        """Locates a file. `part_fields` are the other fields of the content part that stands for it."""
        value, fields = _unwrapped(value, kind)
        fields |= {name: field for name, field in part_fields.items() if is_filled(field)}
        options = self._options(kind, fields, row)
        if kind == "image":
            return MediaFile(kind, self.locate(value), options)
        if not isinstance(value, list) or not value:
            return MediaFile(kind, self.locate.video(value), options)
        frames = [_unwrapped(frame, "image") for frame in value]
        for _, frame_fields in frames:
            note_unread(frame_fields, (), "frame field", row.notes)
        return MediaFile(kind, tuple(self.locate(frame) for frame, _ in frames), options)

    def _options(self, kind: MediaKind, fields: Mapping[str, Any], row: Row) -> MediaOptions:
        """Combines the options of the dataset, of the row's columns and of a file's own `fields`."""
        frame_bounds = [name for name in ("start_frame", "end_frame") if name in fields]
        if frame_bounds:
            problem = f"a video has {' and '.join(frame_bounds)}"
            raise RowError(f"{problem}; give its range as video_start and video_end, in seconds")
        field_names = object_names(kind)
        note_unread(fields, field_names, "media field", row.notes)
        columns = {name: row.get(name) for name in NAMES[kind]}
        for name in ("fps", "nframes"):
            if columns.get(name):
                advice = "It overrides the config. If the column only describes the file, rename it."
                row.notes.add(Note("the column {} is followed", name, advice))
        return combine(
            self.options.get(kind, {}), read_options(columns, NAMES[kind]), read_options(fields, field_names)
        )


def _is_plain_text(messages: Sequence[RawTurn]) -> bool:
    return all(isinstance(part, str) and "<" not in part for message in messages for part in message.parts)


def _missing_placeholders(placeholders: list[MediaKind], files: _Files, row: Row) -> list[Inline]:
    """Returns a placeholder for each file that has none, videos first. A placeholder without a file is an error."""
    missing: list[Inline] = []
    for kind in KINDS:
        placeholder_count = placeholders.count(kind)
        file_count = len(files[kind])
        if placeholder_count and not file_count:
            raise row.lacks(f"file for its <{kind}>", f"{kind}s")
        if placeholder_count > file_count:
            raise RowError(f"it has {placeholder_count} <{kind}> placeholders and {file_count} {kind}s")
        if placeholder_count < file_count:
            advice = "Write a placeholder for each file to choose its place."
            row.notes.add(Note("the missing placeholder {} is put before the first prompt", f"<{kind}>", advice))
            missing = [Inline(kind)] * (file_count - placeholder_count) + missing
    return missing


def _unwrapped(value: Any, kind: MediaKind) -> tuple[Any, dict[str, Any]]:
    """Returns the file that a media object names or holds, and the object's other fields."""
    if not isinstance(value, dict):
        return value, {}
    key = next((key for key in ("bytes", "path", "url", kind) if value.get(key)), None)
    if key is None:
        raise RowError(f"one of its {kind}s is an object without a path (its fields are {', '.join(map(str, value))})")
    # Beside bytes, a path is only the name that the file once had.
    read = (key, "bytes", "path", "type")
    return value[key], {name: field for name, field in value.items() if name not in read and is_filled(field)}


def _media_roles(messages: Sequence[RawTurn], files: _Files, has_entry: bool) -> tuple[str, ...]:
    """Returns the first of `_MEDIA_ROLES` that gives each file a placeholder, and each placeholder a file."""
    file_kinds = [kind for kind in KINDS for _ in files[kind]]
    if file_kinds or has_entry:
        for roles in _MEDIA_ROLES:
            if sorted(_placeholders(_split_messages(messages, roles))) == file_kinds:
                return roles
    return _MEDIA_ROLES[0]


def _placeholders(parts_by_message: Sequence[_Parts]) -> list[MediaKind]:
    """Returns the kind of each part that still needs a file."""
    media = [part for parts in parts_by_message for part in parts if isinstance(part, Inline)]
    return [part.kind for part in media if part.value is None]


def _turn(message: RawTurn, parts: tuple[Any, ...]) -> Turn:
    return Turn(message.role, parts, message.trained, message.answer, message.is_result)


def _split_messages(messages: Sequence[RawTurn], media_roles: Collection[str]) -> list[_Parts]:
    """Returns each message's parts. Only in the messages of `media_roles` are the placeholders cut out."""
    return [
        split_placeholders(message.parts) if message.role in media_roles else list(message.parts)
        for message in messages
    ]


def split_placeholders(parts: Sequence[str | Inline]) -> _Parts:
    """Cuts each <image> and <video> out of the texts, as a part of its own."""
    result: _Parts = []
    for part in parts:
        if isinstance(part, Inline | Verbatim):
            result.append(part)
            continue
        pieces: list[Any] = PLACEHOLDER.split(part)
        pieces[1::2] = [Inline(kind) for kind in pieces[1::2]]
        result += pieces
    return result


def column_files(value: Any, kind: MediaKind) -> list[Any]:
    """Returns a media column's value as a list. In a column of videos, a list of pictures is one video."""
    if isinstance(value, str) and value[:1] + value[-1:] in ("[]", "{}"):
        value = parse_json(value, f"its list of {kind}s")
    if not value:
        return []
    if not isinstance(value, list):
        return [value]
    if kind == "video" and all(str(item).lower().endswith(PICTURE_SUFFIXES) for item in value):
        return [value]
    return list(value)
