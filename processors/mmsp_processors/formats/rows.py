"""Converts a row into a conversation. The format (Alpaca, ShareGPT, a pair and so on) is recognised row by row."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mmsp_processors.conversation import NO_ANSWER, Conversation, MediaFile, Role, RowKind
from mmsp_processors.errors import RowError
from mmsp_processors.formats.binding import Binder
from mmsp_processors.formats.catalogue import Dataset, Tags
from mmsp_processors.formats.columns import ColumnNames, Row
from mmsp_processors.formats.locating import Locator
from mmsp_processors.formats.messages import TRUTH, Inline, RawTurn, read_content, read_messages
from mmsp_processors.formats.objects import read_objects
from mmsp_processors.formats.readers import parse_json
from mmsp_processors.formats.values import prefer_text, with_plain_numbers, without_padding
from mmsp_processors.notes import Note, is_filled

_ORDER = re.compile(r"s?(?:u+a)+")  # Of the roles' initials.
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

    @cached_property
    def _bind(self) -> Binder:
        return Binder(self.locate, self.sees_media, self.dataset.media_options)

    def parse(self, values: Any, notes: set[Note] | None = None) -> Conversation:
        """Adds a note to `notes` for each part of the row that the conversation leaves out."""
        if not isinstance(values, dict):
            raise RowError(f"it is a {type(values).__name__}, not an object")
        for name in _AUDIO_COLUMNS:
            if is_filled(values.get(name)) and not self.dataset.described:
                raise RowError(f"it has audio in the column {name}, which mmsp does not train on")
        row = Row(without_padding(values), self._names, set() if notes is None else notes)
        if self.kind == "text":
            turns = self._bind([_document(row, self.dataset.tags)], row)
            conversation = Conversation(document=turns[0].parts, objects=(read_objects(turns, row),))
        else:
            conversation = self._conversation(row)
        row.note_the_rest()
        return conversation

    def _conversation(self, row: Row) -> Conversation:
        tags, turns, objects = self.dataset.tags, [], []
        read = _question if self.kind == "question" else _dialogue
        branches = _pair(row, tags) if self.kind == "pair" else [read(row, tags)]
        for messages, prefix in zip(branches, ("", "rejected_"), strict=False):
            _check_dialogue(messages, row.notes)
            if messages[0].role != "system" and (text := row.get("system")):
                messages = [RawTurn("system", read_content(text, row.notes)), *messages]
            turns.append(self._bind(messages, row, prefix))
            objects.append(read_objects(turns[-1], row, prefix))
            # These stages cut and swap a last answer as text.
            if self.kind != "dialogue" and any(isinstance(part, MediaFile) for part in turns[-1][-1].parts):
                raise RowError("its last answer holds an image or a video, which only stage sft trains on")
        tools = _tools(row.get("tools"))
        if self.kind == "pair" and (others := row.get("rejected_tools")) and _tools(others) != tools:
            raise RowError("its rejected_tools differ from its tools, and mmsp gives both answers the same tools")
        desirable = self.kind != "verdict" or _kto_label(row)
        return Conversation(tuple(turns), tools, desirable, objects=tuple(objects))


def _check_dialogue(messages: Sequence[RawTurn], notes: set[Note]) -> None:
    roles = [message.role for message in messages]
    if roles[-1:] != ["assistant"]:
        raise RowError("it does not end with an answer")
    if not _ORDER.fullmatch("".join(role[0] for role in roles)):
        rule = "each answer must follow a user's message, and a system message must come first"
        raise RowError(f"its roles are out of order: {', '.join(roles)}; {rule}")
    for message in messages:
        if message.role != "system" and not any(str(part).strip() for part in message.parts):
            name = "an empty answer" if message.role == "assistant" else "an empty prompt"
            notes.add(Note("{} is trained as it is", name, "Remove such rows if their text was lost."))


def _tools(value: Any) -> tuple[str, ...]:
    tools = parse_json(with_plain_numbers(value or []), "the column tools") or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise RowError("the column tools is not a list of objects")
    wrapped = [tool if tool.get("type") == "function" else {"type": "function", "function": tool} for tool in tools]
    return tuple(json.dumps(tool, ensure_ascii=False, default=str) for tool in wrapped)


def _is_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and (first.get("type") is None or first.get("role") is not None)


def _text_or_messages(value: Any, tags: Tags) -> Any:
    """Takes a cell that spells a list or an object for text, unless it holds messages with the entry's tags."""
    first = value[0] if isinstance(value, list) and value else value
    has_tags = isinstance(first, dict) and tags.role_tag in first and tags.content_tag in first
    return value if has_tags else prefer_text(value)


def _prompt(row: Row) -> tuple[str | Inline, ...]:
    parts = [read_content(value, row.notes) for value in (row.get("prompt"), row.get("query")) if value is not None]
    return (*parts[0], "\n", *parts[1]) if parts[1:] else parts[0] if parts else ()


def _document(row: Row, tags: Tags) -> RawTurn:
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
    return RawTurn("user", parts)


def _context(row: Row, tags: Tags) -> list[RawTurn]:
    """The row's messages, or its history and prompt."""
    if not row.prefers_prompt() and (listed := row.get("messages")) is not None:
        return read_messages(listed, tags, "its messages column", row.notes)
    if _is_messages(prompt := _text_or_messages(row.get("prompt"), tags)):
        return read_messages(prompt, tags, "its prompt", row.notes)
    if not (parts := _prompt(row)) and not row.is_blank("prompt"):
        return []
    try:
        history = parse_json(row.get("history") or [], "its history")
    except RowError:
        if not row.names.described:
            raise
        history = []  # LLaMA-Factory trains the row without it.
        row.notes.add(Note("{} is not read", "a history that is not JSON", "Write a list of [prompt, answer] pairs."))
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise RowError("its history is not a list of [prompt, answer] pairs")
    roles: tuple[Role, Role] = ("user", "assistant")
    earlier = [RawTurn(roles[side], read_content(pair[side], row.notes)) for pair in history for side in (0, 1)]
    return [*earlier, RawTurn("user", parts)]


def _answered(context: list[RawTurn], answer: Any, row: Row, tags: Tags) -> list[RawTurn]:
    answer = _text_or_messages(answer, tags)
    if not (isinstance(answer, dict) or _is_messages(answer)):
        return [*context, RawTurn("assistant", read_content(answer, row.notes))]
    messages = read_messages([answer] if isinstance(answer, dict) else answer, tags, "an answer", row.notes)
    if messages[0].role == "assistant":
        return context + messages
    if any(message not in messages for message in context if message.role != "assistant"):
        advice = "The answer holds a whole dialogue of its own, with another prompt."
        row.notes.add(Note("{} is not read", "the prompt", advice))
    return messages


def _dialogue(row: Row, tags: Tags) -> list[RawTurn]:
    if not (context := _context(row, tags)):
        raise row.lacks("prompt or messages", "messages", "prompt")
    if context[-1].role == "assistant":
        return context
    if (answer := row.get("response")) is not None:
        return _answered(context, answer, row, tags)
    if row.has("chosen"):
        raise RowError("it is a preference pair, which needs stage dpo or rm")
    if row.is_blank("response") and (row.has("prompt") or not row.has("messages")):
        return _answered(context, "", row, tags)
    raise RowError("it does not end with an answer") if row.has("messages") else row.lacks("answer", "response")


def _question(row: Row, tags: Tags) -> list[RawTurn]:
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
    return [*messages, RawTurn("assistant", tuple(map(str, NO_ANSWER.parts)), trained=False)]


def _pair(row: Row, tags: Tags) -> list[list[RawTurn]]:
    context, chosen = _context(row, tags), row.get("chosen")
    if chosen is None and row.is_blank("chosen") and context and context[-1].role == "user" and not row.has("response"):
        chosen = ""
    if chosen is not None:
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
    if any(map(row.has, ("rejected_images", "rejected_videos", "rejected_objects"))):
        return [best, best]
    if row.is_blank("rejected"):
        return [best, _answered(context, "", row, tags)]
    raise row.lacks("rejected answer", "rejected")


def is_marked_undesirable(dataset: Dataset, values: dict[str, Any]) -> bool:
    """Returns whether the row has a KTO label, and that is false."""
    row = Row(without_padding(values), ColumnNames(dataset, "verdict"), set())
    return TRUTH.get(str(row.get("kto_tag")).lower()) is False


def _kto_label(row: Row) -> bool:
    if (verdict := TRUTH.get(str(row.get("kto_tag")).lower())) is None:
        raise row.lacks("KTO label of true or false", "kto_tag")
    return verdict
