"""A row in any of the known shapes, as a conversation. The shape is recognised row by row."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mmsp_processors.catalogue import Dataset, Tags
from mmsp_processors.conversation import Conversation, MediaFile, MediaKind, RowKind, Turn
from mmsp_processors.errors import RowError
from mmsp_processors.locating import Locator
from mmsp_processors.messages import Inline, Message, check_order, parse_json, read_content, read_messages, read_tools

_PLACEHOLDER = re.compile(r"<(image|video)>")
_KINDS: tuple[MediaKind, ...] = ("image", "video")
# The usual names of each column, tried where `dataset_info.json` names none.
_USUAL = {
    "messages": ("conversations", "messages"),
    "prompt": ("instruction", "prompt", "query", "question", "text"),
    "query": ("input",),
    "response": ("output", "response", "completion", "answer"),
    "chosen": ("chosen",),
    "rejected": ("rejected", "rejected_response"),
    "kto_tag": ("kto_tag", "label"),
    "images": ("images", "image"),
    "videos": ("videos", "video"),
}
# LLaMA-Factory reads these only where an entry names them, so they are looked for in bare files alone.
_OPT_IN = {"system": ("system",), "history": ("history",), "tools": ("tools",)}
_VERDICTS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class _Row:
    def __init__(self, values: dict[str, Any], tags: Tags, names: dict[str, Sequence[str]]) -> None:
        self.values, self.tags, self._names = values, tags, names

    def get(self, column: str) -> Any:
        for name in self._names[column]:
            if (value := self.values.get(name)) is not None and value != "":
                return value
        return None

    def lacks(self, what: str, *columns: str) -> RowError:
        names = ", ".join(name for column in columns for name in self._names[column])
        return RowError(f"it has no {what} (looked for in {names}; its columns are {', '.join(map(str, self.values))})")


@dataclass(frozen=True)
class RowParser:
    dataset: Dataset
    kind: RowKind
    locate: Locator
    sees_media: bool

    @cached_property
    def _names(self) -> dict[str, Sequence[str]]:
        usual = _USUAL | (dict.fromkeys(_OPT_IN, ()) if self.dataset.described else _OPT_IN)
        stated = self.dataset.columns.model_dump(exclude_unset=True)
        return {**usual, **{column: [name] if name else [] for column, name in stated.items()}}

    def parse(self, values: Any) -> Conversation:
        if not isinstance(values, dict):
            raise RowError(f"it is a {type(values).__name__}, not an object")
        if values.get("audios") or values.get("audio"):
            raise RowError("it has audio, which mmsp does not train on")
        row = _Row(values, self.dataset.tags, self._names)
        if self.kind == "text":
            if not isinstance(text := row.get("prompt"), str) or not text.strip():
                raise row.lacks("text", "prompt")
            return Conversation(document=text)
        branches = _pair(row) if self.kind == "pair" else [_dialogue(row)]
        system = [Message("system", read_content(text))] if (text := row.get("system")) else []
        turns = []
        for messages, prefix in zip(branches, ("", "rejected_"), strict=False):
            check_order(messages)
            turns.append(self._bind(messages if messages[0].role == "system" else system + messages, row, prefix))
        return Conversation(tuple(turns), read_tools(row.get("tools")), self.kind != "verdict" or _verdict(row))

    def _bind(self, messages: list[Message], row: _Row, prefix: str) -> tuple[Turn, ...]:
        """Puts files in place of placeholders. In an answer, and for a text model, a placeholder is only text."""
        files = {kind: _listed(row.values.get(f"{prefix}{kind}s") if prefix else None, kind) for kind in _KINDS}
        files = {kind: own or _listed(row.get(f"{kind}s"), kind) for kind, own in files.items()}
        if not any(files.values()) and all(
            isinstance(part, str) and "<" not in part for m in messages for part in m.parts
        ):
            return tuple(Turn(m.role, m.parts, m.trained) for m in messages)  # type: ignore[arg-type]
        inline = any(isinstance(part, Inline) for message in messages for part in message.parts)
        if (inline and not any(files.values())) or not (self.sees_media or any(files.values())):
            split = [list(message.parts) for message in messages]
        else:
            split = [list(m.parts) if m.role == "assistant" else _split(m.parts) for m in messages]
        wanted = [part.kind for parts in split for part in parts if isinstance(part, Inline) and part.value is None]
        # LLaVA's video data marks its clip with <image>.
        as_video = wanted == ["image"] and not files["image"] and len(files["video"]) == 1 and "video" in row.values
        for kind in () if as_video else _KINDS:
            if wanted.count(kind) and not files[kind]:
                raise row.lacks(f"file for its <{kind}>", f"{kind}s")
            if wanted.count(kind) != len(files[kind]):
                raise RowError(f"it has {wanted.count(kind)} <{kind}> placeholders and {len(files[kind])} {kind}s")

        def bound(part: str | Inline) -> str | MediaFile:
            if isinstance(part, str):
                return part
            kind: MediaKind = "video" if as_video and part.value is None else part.kind
            value = files[kind].pop(0) if part.value is None else part.value
            frames = kind == "video" and isinstance(value, list) and value
            return MediaFile(kind, tuple(map(self.locate, value)) if frames else self.locate(value))

        return tuple(
            Turn(m.role, tuple(map(bound, parts)), m.trained) for m, parts in zip(messages, split, strict=True)
        )


def _split(parts: Sequence[str | Inline]) -> list[str | Inline]:
    result: list[str | Inline] = []
    for part in parts:
        pieces: list[Any] = _PLACEHOLDER.split(part) if isinstance(part, str) else [part]
        result += [Inline(piece) if place % 2 else piece for place, piece in enumerate(pieces)]
    return result


def _listed(value: Any, kind: MediaKind) -> list[Any]:
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        value = parse_json(value, f"its list of {kind}s")
    if not isinstance(value, list):
        return [value] if value else []
    pictures = all(str(item).lower().endswith((".jpg", ".jpeg", ".png", ".webp", ".bmp")) for item in value)
    return [value] if kind == "video" and value and pictures else list(value)


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "type" not in value[0]


def _opening(row: _Row) -> list[Message]:
    """The row's messages, or its history and prompt."""
    if (listed := row.get("messages")) is not None:
        return read_messages(listed, row.tags, "its messages column")
    prompt, query = row.get("prompt"), row.get("query")
    if _is_messages(prompt):
        return read_messages(prompt, row.tags, "its prompt")
    history = parse_json(row.get("history") or [], "its history")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise RowError("its history is not a list of [prompt, answer] pairs")
    messages = [
        m
        for asked, said in history
        for m in (Message("user", read_content(asked)), Message("assistant", read_content(said)))
    ]
    parts = [read_content(value) for value in (prompt, query) if value is not None]
    return [*messages, Message("user", (*parts[0], "\n", *parts[1]) if parts[1:] else parts[0])] if parts else []


def _answered(opening: list[Message], answer: Any, row: _Row) -> list[Message]:
    if isinstance(answer, dict) or _is_messages(answer):
        messages = read_messages([answer] if isinstance(answer, dict) else answer, row.tags, "an answer")
        # An answer may repeat the whole dialogue.
        return messages if messages[0].role != "assistant" else opening + messages
    return [*opening, Message("assistant", read_content(answer))]


def _dialogue(row: _Row) -> list[Message]:
    if not (opening := _opening(row)):
        raise row.lacks("prompt or messages", "messages", "prompt")
    if opening[-1].role == "assistant":
        return opening
    if (answer := row.get("response")) is not None:
        return _answered(opening, answer, row)
    if row.get("chosen") is not None:
        raise RowError("it is a preference pair, which needs stage dpo or rm")
    raise RowError("it does not end with an answer") if row.get("messages") else row.lacks("answer", "response")


def _pair(row: _Row) -> list[list[Message]]:
    opening, chosen, rejected = _opening(row), row.get("chosen"), row.get("rejected")
    best = _dialogue(row) if chosen is None else _answered(opening, chosen, row)
    if rejected is not None:
        return [best, _answered(best[:-1] if chosen is None else opening, rejected, row)]
    if listed := row.values.get("rejected_messages"):
        return [best, read_messages(listed, row.tags, "rejected_messages")]
    if row.values.get("rejected_images") or row.values.get("rejected_videos"):
        return [best, best]
    raise row.lacks("rejected answer", "rejected")


def _verdict(row: _Row) -> bool:
    if (verdict := _VERDICTS.get(str(row.get("kto_tag")).lower())) is None:
        raise row.lacks("true or false verdict", "kto_tag")
    return verdict
