"""Reads tool calls in the forms that datasets give them, and writes each as JSON with a name and arguments."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mmsp_processors.errors import RowError
from mmsp_processors.formats.values import parse_json, with_plain_numbers
from mmsp_processors.notes import Note, is_filled, note_unread

LEADING_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_THOUGHT = re.compile(r"<think>.*?</think>\s*", re.DOTALL)
_MARKED_CALLS = re.compile(r"<tool_call>(.*?)</tool_call>(?:\s*(?=<tool_call>))?", re.DOTALL)
_OTHER_ARGUMENTS = ("parameters", "args", "input")  # Other formats keep a call's arguments under these names.


def read_calls(value: Any, notes: set[Note]) -> tuple[str, ...]:
    """Returns the JSON of each call in `value`, which is one call or a list, and may be JSON itself."""
    calls = parse_json(value, "a function call")
    if not isinstance(calls, list):
        calls = [calls]
    return tuple(_read_call(call, notes) for call in calls)


def _read_call(value: Any, notes: set[Note]) -> str:
    outer = parse_json(value, "a function call")
    # OpenAI's format wraps a call in an object with the field `function`.
    call = (outer.get("function") or outer) if isinstance(outer, dict) else None
    if not isinstance(call, dict) or call.get("name") is None:
        raise RowError("a function call has no name")
    if not call.get("arguments"):
        for name in _OTHER_ARGUMENTS:
            if call.get(name):
                raise RowError(f"a function call has {name} in place of arguments; rename that field")
    note_unread(call, ("type", "name", "arguments"), "tool call field", notes)
    if call is not outer:
        note_unread(outer, ("type", "function"), "tool call field", notes)
    arguments = with_plain_numbers(call.get("arguments") or {})
    try:
        arguments = parse_json(arguments, "its arguments")
    except RowError:
        notes.add(Note("{} is written as one string", "a call's arguments field that is not JSON"))
    return json.dumps({"name": call["name"], "arguments": arguments}, ensure_ascii=False, default=str)


def in_markup(calls: Sequence[str]) -> str:
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


def pop_call_fields(unread: dict[str, Any], content: Any) -> Any:
    """Removes and returns the calls that a call's message has in fields of its own, and not as its content."""
    for name in ("tool_calls", "function_call", "function"):
        if calls := unread.pop(name, None):
            return calls
    fields = [name for name in ("name", "arguments", *_OTHER_ARGUMENTS) if unread.get(name) is not None]
    if "name" in fields and (len(fields) > 1 or not is_filled(content)):
        return {name: unread.pop(name) for name in fields}
    return None


def are_same_calls(first: Any, second: Any) -> bool:
    try:
        return read_calls(first, notes=set()) == read_calls(second, notes=set())
    except RowError:
        return False


def split_text_and_calls(content: Any) -> tuple[str, list[Any]]:
    """Takes a function call's message apart. As in LLaMA-Factory, whatever is said or thought goes before the calls."""
    if not isinstance(content, str):
        return "", [content]
    thought = LEADING_THOUGHT.match(content)
    text = thought[0] if thought else ""
    rest = content.removeprefix(text)
    with suppress(RowError):  # Plain JSON comes first, since its strings may hold any tag.
        return text, [parse_json(rest, "a function call")]
    pieces = _MARKED_CALLS.split(rest)
    if len(pieces) > 1:
        return text + "".join(pieces[::2]), pieces[1::2]
    return text + "".join(_THOUGHT.findall(rest)), [_THOUGHT.sub("", rest)]
