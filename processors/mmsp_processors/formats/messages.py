"""Parses a list of messages in the ShareGPT, OpenAI or ms-swift format. Their media are not yet matched to files."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import zip_longest
from typing import Any

from mmsp_processors.conversation import RESULT_END, RESULT_START, Answer, Role
from mmsp_processors.errors import RowError
from mmsp_processors.formats.content import Inline, pop_first, read_content
from mmsp_processors.formats.dataset import Tags
from mmsp_processors.formats.tool_calls import (
    LEADING_THOUGHT,
    are_same_calls,
    in_markup,
    pop_call_fields,
    read_calls,
    split_text_and_calls,
)
from mmsp_processors.formats.values import is_dialogue, parse_json, prefer_text, read_flag, with_plain_numbers
from mmsp_processors.notes import Note, is_filled, note_unread

# Beside the three roles of a `Turn`, a message may be a tool's call or its result.
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "function_call": "call",
    "tool_call": "call",
    "observation": "result",
    "tool": "result",
    "tool_response": "result",
    "function": "result",
}
_ROLES_OF_TAGS = {
    "system_tag": "system",
    "user_tag": "user",
    "assistant_tag": "assistant",
    "function_tag": "call",
    "observation_tag": "result",
}
_JOINED_ROLES = (("call", "call"), ("assistant", "call"), ("result", "result"))  # Such neighbours make one turn.
_LOSS_FIELDS = ("loss", "weight", "loss_scale")


@dataclass(frozen=True)
class RawTurn:
    """A `Turn` before its media are matched to files."""

    role: Role
    parts: tuple[str | Inline, ...]
    trained: bool = True
    answer: Answer | None = None
    is_result: bool = False


def read_messages(value: Any, tags: Tags, column: str, notes: set[Note]) -> list[RawTurn]:
    """Returns the turns of a list of messages. `column` names that list in an error.

    Tool calls and results become text in Qwen's markup, with consecutive ones in one turn.
    """
    roles = _roles(tags)
    turns: list[RawTurn] = []
    previous_role = None
    for message in _as_list(value, column):
        unread = dict(message)
        role = _pop_role(unread, tags.role_tag, roles)
        content = pop_first(unread, tags.content_tag, "content", "value")
        # As in ms-swift, the loss flag of the first of several calls applies to them all.
        trained_by_default = turns[-1].trained if previous_role == role == "call" else True
        turn = _read_message(unread, role, content, trained_by_default, notes)
        if unread:
            note_unread(unread, (), "message field", notes)
        if (previous_role, role) in _JOINED_ROLES:
            turn = _joined(turns.pop(), turn)
        turns.append(turn)
        previous_role = role
    return turns


def _as_list(value: Any, column: str) -> list[dict[str, Any]]:
    messages = parse_json(value, column)
    if isinstance(messages, dict) and all(isinstance(values, list) for values in messages.values()):
        # A `Sequence` of `datasets` keeps one list for each field of the messages.
        messages = [dict(zip(messages, values, strict=True)) for values in zip_longest(*messages.values())]
    if isinstance(messages, list):
        messages = [parse_json(item, f"a message of {column}") if _spells_object(item) else item for item in messages]
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise RowError(f"{column} is not a list of messages")
    return messages


def _spells_object(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("{")


@cache
def _roles(tags: Tags) -> dict[str, str]:
    """Returns the role for each name that a message may have: the usual names, and those of the dataset's entry."""
    stated = tags.model_dump(exclude_defaults=True, exclude_none=True)
    return _ROLES | {name: _ROLES_OF_TAGS[tag] for tag, name in stated.items() if tag in _ROLES_OF_TAGS}


def _pop_role(unread: dict[str, Any], role_tag: str | None, roles: dict[str, str]) -> str:
    name = pop_first(unread, role_tag, "role", "from")
    role = roles.get(str(name)) or roles.get(str(name).strip().lower())
    if role:
        return role
    if name is None:
        raise RowError(f"a message has no role (its fields are {', '.join(unread)}); name the field in role_tag")
    raise RowError(f"a message's role is {name}, which is none of {', '.join(roles)}")


def _read_message(
    unread: dict[str, Any], role: str, content: Any, trained_by_default: bool, notes: set[Note]
) -> RawTurn:
    """Removes the fields that it reads from `unread`."""
    if role == "assistant":
        return _read_answer(unread, content, trained_by_default, notes)
    if role == "result":
        return _read_result(content, notes)
    if role != "call":
        return RawTurn("system" if role == "system" else "user", read_content(content, notes))
    calls = pop_call_fields(unread, content)
    if not calls:
        return _read_calls_in_content(unread, content, trained_by_default, notes)
    unread["tool_calls"] = calls
    text = "" if are_same_calls(content, calls) else content
    return _read_answer(unread, text, trained_by_default, notes)


def _read_answer(unread: dict[str, Any], content: Any, trained_by_default: bool, notes: set[Note]) -> RawTurn:
    listed_calls = unread.pop("tool_calls", None) or unread.pop("function_call", None)
    calls = read_calls(listed_calls, notes) if listed_calls else ()
    reasoning = _pop_reasoning(unread)
    if calls and not content:
        content = ""
    parts = read_content(content, notes)
    trained = _pop_loss_flag(unread, trained_by_default)
    if not (calls or reasoning):
        return RawTurn("assistant", parts, trained)

    answer = Answer(_text(parts), reasoning, calls)
    if calls:
        if any(parts):
            parts += ("\n",)
        parts += (in_markup(calls),)
    if reasoning:
        parts = ("<think>\n" + reasoning.strip("\n") + "\n</think>\n\n", *parts)
    return RawTurn("assistant", parts, trained, answer)


def _read_calls_in_content(unread: dict[str, Any], content: Any, trained_by_default: bool, notes: set[Note]) -> RawTurn:
    text, values = split_text_and_calls(content)
    calls = tuple(call for value in values for call in read_calls(value, notes))
    if thought := LEADING_THOUGHT.match(text):
        answer = Answer(text[thought.end() :], thought[1].strip(), calls)
    else:
        answer = Answer(text, calls=calls)
    return RawTurn("assistant", (text + in_markup(calls),), _pop_loss_flag(unread, trained_by_default), answer)


def _read_result(content: Any, notes: set[Note]) -> RawTurn:
    if not isinstance(content, str) and not _is_content_list(content):
        content = json.dumps(with_plain_numbers(content), ensure_ascii=False, default=str)
    return RawTurn("user", (RESULT_START, *read_content(content, notes), RESULT_END), is_result=True)


def _is_content_list(value: Any) -> bool:
    """Tells a list of texts and content parts from a list that a tool returned as data."""
    if not isinstance(value, list) or not value:
        return False
    is_texts = all(isinstance(item, str) or (isinstance(item, dict) and item.keys() == {"text"}) for item in value)
    return is_texts or is_dialogue(value)


def _pop_reasoning(unread: dict[str, Any]) -> str:
    """Removes and returns an answer's thinking. vLLM calls the field `reasoning`, and TRL's datasets `thinking`."""
    if not unread:
        return ""
    other_names = [name for name in ("reasoning", "thinking") if isinstance(unread.get(name), str)]
    reasoning = pop_first(unread, "reasoning_content", *other_names)
    return str(prefer_text(reasoning) or "")


def _pop_loss_flag(unread: dict[str, Any], default: bool) -> bool:
    """Removes an answer's loss fields, and returns whether they all say that it is trained."""
    if not unread:
        return default
    flags = []
    for name in _LOSS_FIELDS:
        value = unread.pop(name, None)
        if not is_filled(value):
            continue
        flag = read_flag(value)
        if flag is None:
            raise RowError(f"a message's {name} is {value}, and mmsp trains an answer fully (1) or not at all (0)")
        flags.append(flag)
    return all(flags) if flags else default


def _joined(first: RawTurn, second: RawTurn) -> RawTurn:
    """Makes one turn of two. Either `second` holds tool calls, or both hold results."""
    if first.trained != second.trained and any(first.parts):
        raise RowError("a tool call and the message before it differ in loss; give both the same value")
    if second.answer is None:
        return replace(second, parts=(*first.parts, "\n", *second.parts))
    earlier = first.answer or Answer(_text(first.parts))
    thought = "\n\n".join(filter(None, (earlier.thought, second.answer.thought)))
    answer = Answer(earlier.text, thought, earlier.calls + second.answer.calls)
    separator = ("\n",) if earlier.text or earlier.calls else ()
    return replace(second, parts=first.parts + separator + second.parts, answer=answer)


def _text(parts: Sequence[str | Inline]) -> str:
    """Returns an answer's text. An answer with media is refused later."""
    return "".join(part for part in parts if isinstance(part, str))
