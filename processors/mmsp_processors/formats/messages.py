"""Parses a list of messages in the ShareGPT, OpenAI or ms-swift format. Their media are not yet matched to files."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import zip_longest
from typing import Any

from mmsp_processors.conversation import RESULT_END, RESULT_START, Answer, MediaKind, Role
from mmsp_processors.errors import RowError
from mmsp_processors.formats.catalogue import Tags
from mmsp_processors.formats.readers import parse_json
from mmsp_processors.formats.values import is_dialogue, prefer_text, with_plain_numbers
from mmsp_processors.notes import Note, is_filled, note_unread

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
TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_LOSS_FIELDS = ("loss", "weight", "loss_scale")
_OTHER_ARGUMENTS = ("parameters", "args", "input")
_MEDIA_PARTS = ("image", "image_url", "video", "video_url")
_THOUGHT_FIRST = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_THOUGHT = re.compile(r"<think>.*?</think>\s*", re.DOTALL)
_MARKED_CALLS = re.compile(r"<tool_call>(.*?)</tool_call>(?:\s*(?=<tool_call>))?", re.DOTALL)


@dataclass(frozen=True)
class Inline:
    """An image or a video within a message. With no `value`, it is the next file of the row's media column."""

    kind: MediaKind
    value: Any = None
    fields: Mapping[str, Any] = field(default_factory=dict)  # What else its content part holds, such as `fps`.


@dataclass(frozen=True)
class RawTurn:
    """A `Turn` before its media are matched to files."""

    role: Role
    parts: tuple[str | Inline, ...]
    trained: bool = True
    answer: Answer | None = None
    is_result: bool = False


@cache
def _roles(tags: Tags) -> dict[str, str]:
    kinds = {"system_tag": "system", "user_tag": "user", "assistant_tag": "assistant"}
    kinds |= {"function_tag": "call", "observation_tag": "result"}
    stated = tags.model_dump(exclude_defaults=True, exclude_none=True)
    return _ROLES | {name: kinds[tag] for tag, name in stated.items() if tag in kinds}


def read_messages(listed: Any, tags: Tags, column: str, notes: set[Note]) -> list[RawTurn]:
    """Tool calls and results become text in Qwen's markup, with consecutive ones in one turn."""
    listed = _listed(listed, column)
    roles = _roles(tags)
    messages: list[RawTurn] = []
    previous = None
    for raw in listed:
        rest = dict(raw)
        name = _take(rest, tags.role_tag, "role", "from")
        if (role := roles.get(str(name)) or roles.get(str(name).strip().lower())) is None:
            if name is None:
                raise RowError(f"a message has no role (its fields are {', '.join(raw)}); name the field in role_tag")
            raise RowError(f"a message's role is {name}, which is none of {', '.join(roles)}")
        # As in ms-swift, the loss flag of the first of several calls applies to them all.
        trained = messages[-1].trained if previous == role == "call" else True
        message = _message(rest, role, _take(rest, tags.content_tag, "content", "value"), trained, notes)
        if rest:
            note_unread(rest, (), "message field", notes)
        if (previous, role) in (("call", "call"), ("assistant", "call"), ("result", "result")):
            earlier = messages.pop()
            if earlier.trained != message.trained and any(earlier.parts):
                raise RowError("a tool call and the message before it differ in loss; give both the same value")
            message = _joined(earlier, message)
        messages.append(message)
        previous = role
    return messages


def _listed(value: Any, column: str) -> list[dict[str, Any]]:
    listed = parse_json(value, column)
    if isinstance(listed, dict) and all(isinstance(values, list) for values in listed.values()):
        # A `Sequence` of `datasets` keeps one list for each field of the messages.
        listed = [dict(zip(listed, values, strict=True)) for values in zip_longest(*listed.values())]
    if isinstance(listed, list):
        listed = [parse_json(item, f"a message of {column}") if _spells_object(item) else item for item in listed]
    if not isinstance(listed, list) or not all(isinstance(message, dict) for message in listed):
        raise RowError(f"{column} is not a list of messages")
    return listed


def _spells_object(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("{")


def _joined(first: RawTurn, second: RawTurn) -> RawTurn:
    """`second` holds tool calls, or else both hold results."""
    if second.answer is None:
        return replace(second, parts=(*first.parts, "\n", *second.parts))
    before = first.answer or Answer(_text(first.parts))
    thought = "\n\n".join(filter(None, (before.thought, second.answer.thought)))
    parts = (*first.parts, *["\n"] * bool(before.text or before.calls), *second.parts)
    return replace(second, parts=parts, answer=Answer(before.text, thought, before.calls + second.answer.calls))


def _text(parts: Sequence[str | Inline]) -> str:
    """An answer's text. One with media is refused later."""
    return "".join(part for part in parts if isinstance(part, str))


def _take(rest: dict[str, Any], *keys: str | None) -> Any:
    """Removes and returns the first of `keys` that has a value. What stays in `rest` is later reported as unread."""
    for key in keys:
        if key and rest.get(key) is not None:
            return rest.pop(key)
    return None


def _is_trained(rest: dict[str, Any], default: bool) -> bool:
    flags = []
    for name in _LOSS_FIELDS if rest else ():
        if is_filled(value := rest.pop(name, None)):
            if (flag := TRUTH.get(str(value).lower())) is None:
                raise RowError(f"a message's {name} is {value}, and mmsp trains an answer fully (1) or not at all (0)")
            flags.append(flag)
    return all(flags) if flags else default


def _message(rest: dict[str, Any], role: str, content: Any, trained: bool, notes: set[Note]) -> RawTurn:
    if role == "call" and (own := _own_calls(rest, content)):
        rest["tool_calls"] = own
        role = "assistant"
        if _repeats(content, own):
            content = ""
    if role == "call":
        words, values = _words_and_calls(content)
        thought = _THOUGHT_FIRST.match(words)
        said, reasoning = (words[thought.end() :], thought[1].strip()) if thought else (words, "")
        answer = Answer(said, reasoning, tuple(call for value in values for call in _calls(value, notes)))
        return RawTurn("assistant", (words + _marked(answer.calls),), _is_trained(rest, trained), answer)
    if role == "result":
        if not isinstance(content, str) and not _is_content_list(content):
            content = json.dumps(with_plain_numbers(content), ensure_ascii=False, default=str)
        parts = (RESULT_START, *read_content(content, notes), RESULT_END)
        return RawTurn("user", parts, is_result=True)
    if role != "assistant":
        return RawTurn("system" if role == "system" else "user", read_content(content, notes))
    listed = rest.pop("tool_calls", None) or rest.pop("function_call", None)
    calls = _calls(listed, notes) if listed else ()
    reasoning = _reasoning(rest) if rest else ""
    parts = read_content(content or "" if calls else content, notes)
    if not (calls or reasoning):
        return RawTurn("assistant", parts, _is_trained(rest, trained))
    answer = Answer(_text(parts), reasoning, calls)
    if calls:
        parts = (*parts, *["\n"] * any(parts), _marked(answer.calls))
    if reasoning:
        parts = ("<think>\n" + reasoning.strip("\n") + "\n</think>\n\n", *parts)
    return RawTurn("assistant", parts, _is_trained(rest, trained), answer)


def _reasoning(rest: dict[str, Any]) -> str:
    """Removes and returns an answer's thinking. vLLM calls the field `reasoning`, and TRL's datasets `thinking`."""
    others = [name for name in ("reasoning", "thinking") if isinstance(rest.get(name), str)]
    return str(prefer_text(_take(rest, "reasoning_content", *others)) or "")


def _is_content_list(value: Any) -> bool:
    """Tells a list of texts and content parts from a list that a tool returned as data."""
    if not isinstance(value, list) or not value:
        return False
    is_texts = all(isinstance(item, str) or (isinstance(item, dict) and item.keys() == {"text"}) for item in value)
    return is_texts or is_dialogue(value)


def _own_calls(rest: dict[str, Any], content: Any) -> Any:
    """Removes and returns the calls that a call's message has in fields of its own, and not as its content."""
    if calls := rest.pop("tool_calls", None) or rest.pop("function_call", None) or rest.pop("function", None):
        return calls
    fields = [name for name in ("name", "arguments", *_OTHER_ARGUMENTS) if rest.get(name) is not None]
    if "name" in fields and (len(fields) > 1 or not is_filled(content)):
        return {name: rest.pop(name) for name in fields}
    return None


def _repeats(content: Any, calls: Any) -> bool:
    try:
        return _calls(content, set()) == _calls(calls, set())
    except RowError:
        return False


def _words_and_calls(content: Any) -> tuple[str, list[Any]]:
    """Takes a function call's message apart. As in LLaMA-Factory, whatever is said or thought goes before the calls."""
    if not isinstance(content, str):
        return "", [content]
    first = _THOUGHT_FIRST.match(content)
    words, rest = (first[0], content[first.end() :]) if first else ("", content)
    with suppress(RowError):  # Plain JSON comes first, since its strings may hold any tag.
        return words, [parse_json(rest, "")]
    if len(pieces := _MARKED_CALLS.split(rest)) > 1:
        return words + "".join(pieces[::2]), pieces[1::2]
    return words + "".join(_THOUGHT.findall(rest)), [_THOUGHT.sub("", rest)]


def _marked(calls: Sequence[str]) -> str:
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


def _calls(value: Any, notes: set[Note]) -> tuple[str, ...]:
    calls, texts = parse_json(value, "a function call"), []
    for outer in calls if isinstance(calls, list) else [calls]:
        outer = parse_json(outer, "a function call")
        call = (outer.get("function") or outer) if isinstance(outer, dict) else None
        if not isinstance(call, dict) or call.get("name") is None:
            raise RowError("a function call has no name")
        if not call.get("arguments") and (other := next(filter(call.get, _OTHER_ARGUMENTS), None)):
            raise RowError(f"a function call has {other} in place of arguments; rename that field")
        note_unread(call, ("type", "name", "arguments"), "tool call field", notes)
        if call is not outer:
            note_unread(outer, ("type", "function"), "tool call field", notes)
        arguments = with_plain_numbers(call.get("arguments") or {})
        try:
            arguments = parse_json(arguments, "")
        except RowError:
            notes.add(Note("{} is written as one string", "a call's arguments field that is not JSON"))
        texts.append(json.dumps({"name": call["name"], "arguments": arguments}, ensure_ascii=False, default=str))
    return tuple(texts)


def read_content(content: Any, notes: set[Note]) -> tuple[str | Inline, ...]:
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
    return tuple(_part(part, notes) for part in content)


def _part(part: Any, notes: set[Note]) -> str | Inline:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise RowError("a content list holds something that is neither text nor an object")
    rest = dict(part)
    kind = str(rest.pop("type", None) or next((key for key, value in rest.items() if value is not None), None))
    if kind == "text" and isinstance(part.get("text"), str):
        note_unread(rest, ("text",), "content field", notes)
        return part["text"]
    if kind not in _MEDIA_PARTS:
        raise RowError(f"a content list holds a part of type {kind}; mmsp reads text, image and video")
    value = _take(rest, kind, "path", "url")
    if value is None and rest.get("source"):
        raise RowError(f"a content part gives its {kind} as source, which mmsp does not read; put it under {kind}")
    return Inline("image" if kind.startswith("image") else "video", value, rest)
