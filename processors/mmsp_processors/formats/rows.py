"""Converts a row into a conversation. The format (Alpaca, ShareGPT, a pair and so on) is recognised row by row."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mmsp_processors.conversation import NO_ANSWER, Conversation, MediaFile, MediaKind, Role, RowKind, Turn
from mmsp_processors.errors import RowError
from mmsp_processors.formats.catalogue import Dataset, Tags
from mmsp_processors.formats.columns import ColumnNames, Row
from mmsp_processors.formats.locating import Locator
from mmsp_processors.formats.markup import PLACEHOLDER, check_markup
from mmsp_processors.formats.messages import TRUTH, Inline, Message, note_media_fields, read_content, read_messages
from mmsp_processors.formats.readers import parse_json
from mmsp_processors.notes import Note

_KINDS: tuple[MediaKind, ...] = ("image", "video")
_AUDIO_COLUMNS = ("audios", "audio", "rejected_audios")


@dataclass(frozen=True)
class RowParser:
    dataset: Dataset
    kind: RowKind
    locate: Locator
    sees_media: bool

    @cached_property
    def _names(self) -> ColumnNames:
        return ColumnNames(self.dataset, self.kind)

    def parse(self, values: Any, notes: set[Note] | None = None) -> Conversation:
        """Adds a note to `notes` for each part of the row that the conversation leaves out."""
        if not isinstance(values, dict):
            raise RowError(f"it is a {type(values).__name__}, not an object")
        for name in _AUDIO_COLUMNS:
            if values.get(name) and name not in self._names.stated:
                raise RowError(f"it has audio in the column {name}, which mmsp does not train on")
        row = Row(values, self._names, set() if notes is None else notes)
        if self.kind == "text":
            conversation = Conversation(document=self._bind([_document(row, self.dataset.tags)], row, "")[0].parts)
        else:
            conversation = self._conversation(row)
        row.note_the_rest()
        return conversation

    def _conversation(self, row: Row) -> Conversation:
        tags, turns = self.dataset.tags, []
        read = _question if self.kind == "question" else _dialogue
        branches = _pair(row, tags) if self.kind == "pair" else [read(row, tags)]
        for messages, prefix in zip(branches, ("", "rejected_"), strict=False):
            _check_order(messages)
            if messages[0].role != "system" and (text := row.get("system")):
                messages = [Message("system", read_content(text, row.notes)), *messages]
            turns.append(self._bind(messages, row, prefix))
        tools = _tools(row.get("tools"))
        if self.kind == "pair" and (others := row.get("rejected_tools")) and _tools(others) != tools:
            raise RowError("its rejected_tools differ from its tools, and mmsp gives both answers the same tools")
        return Conversation(tuple(turns), tools, self.kind != "verdict" or _kto_label(row))

    def _bind(self, messages: list[Message], row: Row, prefix: str) -> tuple[Turn, ...]:
        """Puts files in place of placeholders. In an answer, and for a text model, a placeholder is only text."""
        files = {
            kind: _listed((prefix and row.get(f"{prefix}{kind}s")) or row.get(f"{kind}s"), kind) for kind in _KINDS
        }
        is_plain = all(isinstance(part, str) and "<" not in part for m in messages for part in m.parts)
        if is_plain and not any(files.values()):
            return tuple(_turn(message, message.parts) for message in messages)
        split, has_objects = [], bool(row.values.get(f"{prefix}objects") or row.values.get("objects"))
        for message in messages:
            takes_media = message.role != "assistant" and (self.sees_media or any(files.values()))
            split.append(_split(message.parts) if takes_media else list(message.parts))
            for part in split[-1]:
                if isinstance(part, str):
                    check_markup(part, takes_media, has_objects, row.notes)
        wanted = [part.kind for parts in split for part in parts if isinstance(part, Inline) and part.value is None]
        # LLaVA's video data marks its clip with <image>.
        as_video = wanted == ["image"] and not files["image"] and len(files["video"]) == 1 and "video" in row.values
        for kind in () if as_video else _KINDS:
            if wanted.count(kind) and not files[kind]:
                raise row.lacks(f"file for its <{kind}>", f"{kind}s")
            if wanted.count(kind) != len(files[kind]):
                raise RowError(f"it has {wanted.count(kind)} <{kind}> placeholders and {len(files[kind])} {kind}s")

        def located(value: Any) -> str:
            if isinstance(value, dict):
                # Beside bytes, a path is only the name that the file once had.
                note_media_fields(value, ("bytes", "path") if value.get("path") else ("bytes", "url"), row.notes)
            return self.locate(value)

        def bound(part: str | Inline) -> str | MediaFile:
            if isinstance(part, str):
                return part
            kind: MediaKind = "video" if as_video and part.value is None else part.kind
            value = files[kind].pop(0) if part.value is None else part.value
            frames = kind == "video" and isinstance(value, list) and value
            return MediaFile(kind, tuple(map(located, value)) if frames else located(value))

        pairs = zip(messages, split, strict=True)
        return tuple(_turn(message, tuple(map(bound, parts))) for message, parts in pairs)


def _turn(message: Message, parts: tuple[Any, ...]) -> Turn:
    return Turn(message.role, parts, message.trained, message.answer, message.is_result)


def _check_order(messages: Sequence[Message]) -> None:
    roles = [message.role for message in messages]
    dialogue = roles[1:] if roles[:1] == ["system"] else roles
    if roles[-1:] != ["assistant"]:
        raise RowError("it does not end with an answer")
    if dialogue != ["user", "assistant"] * (len(dialogue) // 2):
        raise RowError(f"its roles are out of order: {', '.join(roles)}; user and assistant must alternate")
    answers = [message for message in messages if message.role == "assistant"]
    if any(isinstance(part, Inline) for message in answers for part in message.parts):
        raise RowError("an answer holds an image or a video; media can only be part of a prompt")
    if not any(str(part).strip() for part in messages[-1].parts):
        raise RowError("its answer is empty, so it has no supervised token")


def _tools(value: Any) -> tuple[str, ...]:
    tools = parse_json(value, "the column tools") if value else []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise RowError("the column tools is not a list of objects")
    wrapped = [tool if tool.get("type") == "function" else {"type": "function", "function": tool} for tool in tools]
    return tuple(json.dumps(tool, ensure_ascii=False, default=str) for tool in wrapped)


def _split(parts: Sequence[str | Inline]) -> list[str | Inline]:
    result: list[str | Inline] = []
    for part in parts:
        pieces: list[Any] = PLACEHOLDER.split(part) if isinstance(part, str) else [part]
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


def _prompt(row: Row) -> tuple[str | Inline, ...]:
    parts = [read_content(value, row.notes) for value in (row.get("prompt"), row.get("query")) if value is not None]
    return (*parts[0], "\n", *parts[1]) if parts[1:] else parts[0] if parts else ()


def _document(row: Row, tags: Tags) -> Message:
    """The text to pre-train on. It gets the user's role, since media placeholders count only outside answers."""
    parts: tuple[str | Inline, ...] = ()
    if row.has("prompt") and not (row.names.messages_stated and row.has("messages")):
        parts = _prompt(row)
    elif (listed := row.get("messages")) is not None:  # ms-swift's form is an answer with no prompt.
        messages = read_messages(listed, tags, "its messages column", row.notes)
        if len(messages) > 1:
            raise RowError("it is a dialogue, which needs stage sft; stage pt reads text, or a single message")
        if not all(message.trained for message in messages):
            raise RowError("its message is left out of the loss, so it has no supervised token")
        parts = messages[0].parts if messages else ()
    if not any(isinstance(part, Inline) or (part and not part.isspace()) for part in parts):
        raise row.lacks("text", "prompt", "messages")
    return Message("user", parts)


def _context(row: Row, tags: Tags) -> list[Message]:
    """The row's messages, or its history and prompt."""
    if not (row.names.prompt_first and row.has("prompt")) and (listed := row.get("messages")) is not None:
        return read_messages(listed, tags, "its messages column", row.notes)
    if _is_messages(prompt := row.get("prompt")):
        return read_messages(prompt, tags, "its prompt", row.notes)
    if not (parts := _prompt(row)):
        return []
    history = parse_json(row.get("history") or [], "its history")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise RowError("its history is not a list of [prompt, answer] pairs")
    roles: tuple[Role, Role] = ("user", "assistant")
    earlier = [Message(roles[side], read_content(pair[side], row.notes)) for pair in history for side in (0, 1)]
    return [*earlier, Message("user", parts)]


def _answered(context: list[Message], answer: Any, row: Row, tags: Tags) -> list[Message]:
    if not (isinstance(answer, dict) or _is_messages(answer)):
        return [*context, Message("assistant", read_content(answer, row.notes))]
    messages = read_messages([answer] if isinstance(answer, dict) else answer, tags, "an answer", row.notes)
    if messages[0].role == "assistant":
        return context + messages
    if any(message not in messages for message in context if message.role != "assistant"):
        advice = "The answer holds a whole dialogue of its own, with another prompt."
        row.notes.add(Note("{} is not read", "the prompt", advice))
    return messages


def _dialogue(row: Row, tags: Tags) -> list[Message]:
    if not (context := _context(row, tags)):
        raise row.lacks("prompt or messages", "messages", "prompt")
    if context[-1].role == "assistant":
        return context
    if (answer := row.get("response")) is not None:
        return _answered(context, answer, row, tags)
    if row.has("chosen"):
        raise RowError("it is a preference pair, which needs stage dpo or rm")
    raise RowError("it does not end with an answer") if row.has("messages") else row.lacks("answer", "response")


def _question(row: Row, tags: Tags) -> list[Message]:
    """Its label is its answer, or a pair's chosen one. An empty answer counts as none."""
    messages = _context(row, tags)
    answer = row.get("chosen") if row.has("chosen") else None
    if answer is None and messages and messages[-1].role != "assistant":
        answer = row.get("response")
    if answer is not None:
        messages = _answered(messages, answer, row, tags)
    if not messages:
        raise row.lacks("prompt or messages", "messages", "prompt")
    if messages[-1].role == "assistant":
        if any(str(part).strip() for part in messages[-1].parts):
            return messages
        messages = messages[:-1]
    return [*messages, Message("assistant", tuple(map(str, NO_ANSWER.parts)), trained=False)]


def _pair(row: Row, tags: Tags) -> list[list[Message]]:
    if (chosen := row.get("chosen")) is not None:
        context = _context(row, tags)
        best = _answered(context, chosen, row, tags)
    else:
        best = _dialogue(row, tags)
        # As in ms-swift, a rejected answer replaces all that follows the user's last message, tool calls included.
        asked = [place for place, message in enumerate(best) if message.role == "user" and not message.is_result]
        context = best[: max(asked, default=len(best) - 2) + 1]
    if (rejected := row.get("rejected")) is not None:
        return [best, _answered(context, rejected, row, tags)]
    if listed := row.get("rejected_messages"):
        return [best, read_messages(listed, tags, "rejected_messages", row.notes)]
    if row.has("rejected_images") or row.has("rejected_videos"):
        return [best, best]
    raise row.lacks("rejected answer", "rejected")


def _kto_label(row: Row) -> bool:
    if (verdict := TRUTH.get(str(row.get("kto_tag")).lower())) is None:
        raise row.lacks("KTO label of true or false", "kto_tag")
    return verdict
