"""Rows in the alpaca and sharegpt formats, as conversations."""

import os
import re
from pathlib import Path
from typing import Any

from mmsp_processors.catalogue import Dataset
from mmsp_processors.conversation import Conversation, MediaFile, MediaKind, Role, Turn
from mmsp_processors.errors import RowError

_PLACEHOLDER = re.compile(r"<(image|video)>")
_KINDS: tuple[MediaKind, ...] = ("image", "video")
_Message = tuple[Role, Any]


def parse_row(row: Any, dataset: Dataset, media_dir: Path, sees_media: bool) -> Conversation:
    if not isinstance(row, dict):
        raise RowError(f"it is a {type(row).__name__}, not an object")
    messages = _alpaca(row, dataset) if dataset.formatting == "alpaca" else _sharegpt(row, dataset)
    if (system := row.get(dataset.columns.system)) and not (messages and messages[0][0] == "system"):
        messages.insert(0, ("system", system))
    _check(messages)
    files = {kind: _media(row, kind, getattr(dataset.columns, f"{kind}s"), media_dir) for kind in _KINDS}
    return Conversation((_turns(messages, files, sees_media),))


def _alpaca(row: dict[Any, Any], dataset: Dataset) -> list[_Message]:
    columns = dataset.columns
    messages: list[_Message] = []
    for exchange in row.get(columns.history) or []:
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise RowError(f"{columns.history} must be a list of [prompt, answer] pairs")
        messages += [("user", exchange[0]), ("assistant", exchange[1])]
    for column in (columns.prompt, columns.response):
        if row.get(column) is None:
            raise RowError(f"it has no column {column}; its columns are {', '.join(row)}")
    prompt = "\n".join(str(row[column]) for column in (columns.prompt, columns.query) if row.get(column))
    return [*messages, ("user", prompt), ("assistant", row[columns.response])]


def _sharegpt(row: dict[Any, Any], dataset: Dataset) -> list[_Message]:
    tags, listed = dataset.tags, row.get(dataset.columns.messages)
    if not isinstance(listed, list) or not all(isinstance(message, dict) for message in listed):
        raise RowError(f"it has no list of messages in {dataset.columns.messages}; its columns are {', '.join(row)}")
    roles: dict[Any, Role] = {tags.system_tag: "system", tags.user_tag: "user", tags.assistant_tag: "assistant"}
    for message in listed:
        if str(message.get(tags.role_tag)) not in roles:
            raise RowError(f"a message's {tags.role_tag} is {message.get(tags.role_tag)}, not {', '.join(roles)}")
    return [(roles[message[tags.role_tag]], message.get(tags.content_tag)) for message in listed]


def _check(messages: list[_Message]) -> None:
    roles = [role for role, _ in messages]
    dialogue = roles[1:] if roles[:1] == ["system"] else roles
    if roles[-1:] != ["assistant"]:
        raise RowError("it does not end with an answer")
    if dialogue != ["user", "assistant"] * (len(dialogue) // 2):
        raise RowError(f"its roles are out of order: {', '.join(roles)}")
    if not all(isinstance(content, str) for _, content in messages):
        raise RowError("a message's content is not text")


def _media(row: dict[Any, Any], kind: MediaKind, column: str | None, media_dir: Path) -> list[MediaFile]:
    def path(value: Any) -> str:
        if not isinstance(value, str):
            raise RowError(f"one of its {kind}s is a {type(value).__name__}, not a path")
        return os.path.abspath(media_dir / value)

    values = row.get(column or f"{kind}s") or []
    return [
        MediaFile(
            kind, tuple(map(path, value)) if kind == "video" and isinstance(value, list) and value else path(value)
        )
        for value in (values if isinstance(values, list) else [values])
    ]


def _turns(messages: list[_Message], files: dict[MediaKind, list[MediaFile]], sees_media: bool) -> tuple[Turn, ...]:
    """Puts the files in place of their placeholders. In an answer, and for a text model, a placeholder is text."""
    if not sees_media and not any(files.values()):
        return tuple(Turn(role, (text,)) for role, text in messages)
    found = [kind for role, text in messages if role != "assistant" for kind in _PLACEHOLDER.findall(text)]
    for kind in _KINDS:
        if found.count(kind) != len(files[kind]):
            raise RowError(
                f"it has {found.count(kind)} <{kind}> placeholders and {len(files[kind])} in its {kind}s column"
            )
    waiting = {str(kind): iter(listed) for kind, listed in files.items()}
    turns = []
    for role, text in messages:
        pieces = [text] if role == "assistant" else _PLACEHOLDER.split(text)
        turns.append(Turn(role, tuple(next(waiting[piece]) if at % 2 else piece for at, piece in enumerate(pieces))))
    return tuple(turns)
