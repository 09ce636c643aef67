"""Converts a row into a conversation. The format (Alpaca, ShareGPT, a pair and so on) is recognised row by row."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mmsp_processors.conversation import NO_ANSWER, Conversation, RowKind, Turn
from mmsp_processors.errors import RowError
from mmsp_processors.formats.binding import Binder
from mmsp_processors.formats.choices import check_choices
from mmsp_processors.formats.columns import ColumnNames, Row
from mmsp_processors.formats.content import Inline, read_content
from mmsp_processors.formats.dataset import Dataset, Tags
from mmsp_processors.formats.locating import Locator
from mmsp_processors.formats.messages import RawTurn, read_messages
from mmsp_processors.formats.objects import read_objects
from mmsp_processors.formats.subtitles import with_subtitles
from mmsp_processors.formats.teacher_view import teacher_view
from mmsp_processors.formats.values import parse_json, prefer_text, read_flag, with_plain_numbers, without_padding
from mmsp_processors.notes import Note, is_filled

_VALID_ORDER = re.compile(r"s?(?:u+a)+")  # It matches the initials of the roles: system, user and assistant.
_AUDIO_COLUMNS = ("audios", "audio", "rejected_audios")


@dataclass(frozen=True)
class RowParser:
    """Reads a dataset's rows as the `kind` of row that a stage needs."""

    dataset: Dataset
    kind: RowKind
    locate: Locator
    sees_media: bool
    checks_choices: bool = True
    for_teacher: bool = False  # Whether the teacher's columns take the place of the others.

    @cached_property
    def _names(self) -> ColumnNames:
        return ColumnNames(self.dataset, self.kind)

    def _binder(self, row: Row) -> Binder:
        locate = self.locate
        if self.dataset.media_folders or self.dataset.video_extensions:
            locate = locate.searching(row.media_folders(), self.dataset.video_extensions)
        return Binder(locate, self.sees_media, self.dataset.media_options)

    def parse(self, values: Any, notes: set[Note] | None = None) -> Conversation:
        """Returns the row's conversation, and adds a note to `notes` for each part of the row that it leaves out."""
        if not isinstance(values, dict):
            raise RowError(f"it is a {type(values).__name__}, not an object")
        for name in _AUDIO_COLUMNS:
            if is_filled(values.get(name)) and not self.dataset.described:
                raise RowError(f"it has audio in the column {name}, which mmsp does not train on")
        row = Row(without_padding(values), self._names, set() if notes is None else notes)
        if self.kind == "text":
            turns = self._binder(row).bind([_document(row, self.dataset.tags)], row)
            conversation = Conversation(document=turns[0].parts, objects=(read_objects(turns, row),))
        else:
            conversation = self._conversation(row)
            if self.checks_choices and not self.for_teacher:
                check_choices(conversation.branches[0], row, self.sees_media)
        row.note_the_rest()
        return conversation

    def _conversation(self, row: Row) -> Conversation:
        tags = self.dataset.tags
        if self.kind == "pair":
            chosen, rejected = _pair(row, tags)
            messages_by_prefix = {"": chosen, "rejected_": rejected}
        elif self.kind == "question":
            messages_by_prefix = {"": _question(row, tags)}
        else:
            messages_by_prefix = {"": _dialogue(row, tags)}

        branches = []
        objects = []
        for prefix, messages in messages_by_prefix.items():
            turns = self._turns(messages, row, prefix)
            branches.append(turns)
            objects.append(read_objects(turns, row, prefix))
            # The other stages cut and swap a last answer as text.
            if self.kind != "dialogue" and turns[-1].files:
                raise RowError("its last answer holds an image or a video, which only stage sft trains on")

        tools = _tools(row.get("tools"))
        if self.kind == "pair":
            rejected_tools = row.get("rejected_tools")
            if rejected_tools and _tools(rejected_tools) != tools:
                raise RowError("its rejected_tools differ from its tools, and mmsp gives both answers the same tools")
        desirable = _kto_label(row) if self.kind == "verdict" else True
        return Conversation(tuple(branches), tools, desirable, objects=tuple(objects))

    def _turns(self, messages: list[RawTurn], row: Row, prefix: str) -> tuple[Turn, ...]:
        """Checks one branch, and gives it the row's system message and files. `prefix` starts its columns' names."""
        _check_dialogue(messages, row.notes)
        if messages[0].role != "system" and (system := row.get("system")):
            messages = [RawTurn("system", read_content(system, row.notes)), *messages]
        binder = self._binder(row)
        turns = binder.bind(messages, row, prefix)
        if self.for_teacher:
            turns = teacher_view(turns, row, binder)
        if self.dataset.subtitles == "none":
            return turns
        return with_subtitles(turns, row, self.dataset, binder.locate)


def is_marked_undesirable(dataset: Dataset, values: dict[str, Any]) -> bool:
    """Returns whether the row has a KTO label, and that is false."""
    row = Row(without_padding(values), ColumnNames(dataset, "verdict"), notes=set())
    return read_flag(row.get("kto_tag")) is False


def has_rejected_answer(dataset: Dataset, values: dict[str, Any]) -> bool:
    """Returns whether the row is a preference pair."""
    row = Row(without_padding(values), ColumnNames(dataset, "pair"), notes=set())
    columns = ("rejected", "rejected_messages", "rejected_images", "rejected_videos", "rejected_objects")
    return any(map(row.has, columns)) or (row.has("chosen") and row.is_blank("rejected"))


def _kto_label(row: Row) -> bool:
    is_desirable = read_flag(row.get("kto_tag"))
    if is_desirable is None:
        raise row.lacks("KTO label of true or false", "kto_tag")
    return is_desirable


def _is_empty(message: RawTurn) -> bool:
    return not any(str(part).strip() for part in message.parts)


def _check_dialogue(messages: Sequence[RawTurn], notes: set[Note]) -> None:
    roles = [message.role for message in messages]
    if roles[-1:] != ["assistant"]:
        raise RowError("it does not end with an answer")
    if not _VALID_ORDER.fullmatch("".join(role[0] for role in roles)):
        rule = "each answer must follow a user's message, and a system message must come first"
        raise RowError(f"its roles are out of order: {', '.join(roles)}; {rule}")
    for message in messages:
        if message.role != "system" and _is_empty(message):
            name = "an empty answer" if message.role == "assistant" else "an empty prompt"
            notes.add(Note("{} is trained as it is", name, "Remove such rows if their text was lost."))


def _tools(value: Any) -> tuple[str, ...]:
    """Returns each tool's description as JSON, in OpenAI's form."""
    tools = parse_json(with_plain_numbers(value or []), "the column tools") or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise RowError("the column tools is not a list of objects")
    wrapped = [tool if tool.get("type") == "function" else {"type": "function", "function": tool} for tool in tools]
    return tuple(json.dumps(tool, ensure_ascii=False, default=str) for tool in wrapped)


def _is_messages(value: Any) -> bool:
    """Tells a list of messages from a list of content parts."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and (first.get("type") is None or first.get("role") is not None)


def _text_or_messages(value: Any, tags: Tags) -> Any:
    """Takes a cell that spells a list or an object for text, unless it holds messages with the entry's tags."""
    first = value[0] if isinstance(value, list) and value else value
    has_tags = isinstance(first, dict) and tags.role_tag in first and tags.content_tag in first
    return value if has_tags else prefer_text(value)


def _prompt(row: Row) -> tuple[str | Inline, ...]:
    """Returns the columns prompt and query, with a newline between them if the row has both."""
    values = [row.get("prompt"), row.get("query")]
    contents = [read_content(value, row.notes) for value in values if value is not None]
    if len(contents) == 2:
        return (*contents[0], "\n", *contents[1])
    return contents[0] if contents else ()


def _document(row: Row, tags: Tags) -> RawTurn:
    """Returns the text to pre-train on. It gets the user's role, since placeholders count only outside answers."""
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
    """Returns the row's messages, or else its history and its prompt."""
    if not row.prefers_prompt():
        messages = row.get("messages")
        if messages is not None:
            return read_messages(messages, tags, "its messages column", row.notes)
    prompt = _text_or_messages(row.get("prompt"), tags)
    if _is_messages(prompt):
        return read_messages(prompt, tags, "its prompt", row.notes)
    parts = _prompt(row)
    if not parts and not row.is_blank("prompt"):
        return []
    return [*_history(row), RawTurn("user", parts)]


def _history(row: Row) -> list[RawTurn]:
    try:
        history = parse_json(row.get("history") or [], "its history")
    except RowError:
        if not row.names.described:
            raise
        row.notes.add(Note("{} is not read", "a history that is not JSON", "Write a list of [prompt, answer] pairs."))
        return []  # LLaMA-Factory trains the row without it.
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise RowError("its history is not a list of [prompt, answer] pairs")
    turns = []
    for prompt, answer in history:
        turns.append(RawTurn("user", read_content(prompt, row.notes)))
        turns.append(RawTurn("assistant", read_content(answer, row.notes)))
    return turns


def _answered(context: list[RawTurn], answer: Any, row: Row, tags: Tags) -> list[RawTurn]:
    """Adds an answer, which is a text or messages, to the context. An answer that is a whole dialogue replaces it."""
    answer = _text_or_messages(answer, tags)
    if isinstance(answer, dict):
        answer = [answer]
    elif not _is_messages(answer):
        return [*context, RawTurn("assistant", read_content(answer, row.notes))]
    messages = read_messages(answer, tags, "an answer", row.notes)
    if messages[0].role == "assistant":
        return context + messages
    if any(message not in messages for message in context if message.role != "assistant"):
        advice = "The answer holds a whole dialogue of its own, with another prompt."
        row.notes.add(Note("{} is not read", "the prompt", advice))
    return messages


def _dialogue(row: Row, tags: Tags) -> list[RawTurn]:
    context = _context(row, tags)
    if not context:
        raise row.lacks("prompt or messages", "messages", "prompt")
    if context[-1].role == "assistant":
        return context
    answer = row.get("response")
    if answer is not None:
        return _answered(context, answer, row, tags)
    if row.has("chosen"):
        raise RowError("it is a preference pair, which needs stage dpo or rm")
    if row.is_blank("response") and (row.has("prompt") or not row.has("messages")):
        return _answered(context, "", row, tags)
    if row.has("messages"):
        raise RowError("it does not end with an answer")
    raise row.lacks("answer", "response")


def _question(row: Row, tags: Tags) -> list[RawTurn]:
    """Returns a dialogue that ends in the row's answer, or a pair's chosen one. An empty answer counts as none."""
    messages = _context(row, tags)
    answer = row.get("chosen") if row.has("chosen") else None
    if answer is None and messages and messages[-1].role != "assistant":
        answer = row.get("response")
    if answer is not None:
        messages = _answered(messages, answer, row, tags)
    if not messages:
        raise row.lacks("prompt or messages", "messages", "prompt")
    if messages[-1].role == "assistant":
        if not _is_empty(messages[-1]):
            return messages
        messages = messages[:-1]
    return [*messages, RawTurn("assistant", tuple(NO_ANSWER.texts), trained=False)]


def _pair(row: Row, tags: Tags) -> tuple[list[RawTurn], list[RawTurn]]:
    """Returns the dialogue with the chosen answer, and that with the rejected one."""
    context = _context(row, tags)
    answer = row.get("chosen")
    awaits_answer = context and context[-1].role == "user" and not row.has("response")
    if answer is None and row.is_blank("chosen") and awaits_answer:
        answer = ""
    if answer is not None:
        chosen = _answered(context, answer, row, tags)
    else:
        chosen = _dialogue(row, tags)
        context = _through_last_question(chosen)
    return chosen, _rejected(context, chosen, row, tags)


def _through_last_question(messages: list[RawTurn]) -> list[RawTurn]:
    """Drops all that follows the user's last message. As in ms-swift, a rejected answer replaces tool calls too."""
    questions = [index for index, message in enumerate(messages) if message.role == "user" and not message.is_result]
    return messages[: questions[-1] + 1] if questions else messages[:-1]


def _rejected(context: list[RawTurn], chosen: list[RawTurn], row: Row, tags: Tags) -> list[RawTurn]:
    answer = row.get("rejected")
    if answer is not None:
        return _answered(context, answer, row, tags)
    if messages := row.get("rejected_messages"):
        return read_messages(messages, tags, "rejected_messages", row.notes)
    if any(map(row.has, ("rejected_images", "rejected_videos", "rejected_objects"))):
        return chosen  # Only the media or the boxes differ.
    if row.is_blank("rejected"):
        return _answered(context, "", row, tags)
    raise row.lacks("rejected answer", "rejected")
