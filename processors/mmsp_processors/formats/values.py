"""Gives a row's values one form, whichever file format and library they went through."""

import ast
import json
import re
import warnings
from typing import Any

from mmsp_processors.errors import RowError
from mmsp_processors.nesting import TOO_DEEP, is_too_deep, may_be_too_deep

_PART_TYPES = ("text", "image", "image_url", "video", "video_url", "audio", "input_audio")
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_PRINTED_DIALOGUE = re.compile(r"\[?\{'(role|from|content|value)': .*\barray\(|\[\{'(role|from|content|value)': ", re.S)
_CALL_FIELDS = ("tool_calls", "function_call", "arguments")
_LARGEST_EXACT_FLOAT = 2**53
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
NOT_JSON = object()


class _ListOrText(list[Any]):
    """A cell that spells a list. It is still `text` where a row needs text."""

    text: str


class _ObjectOrText(dict[str, Any]):
    """A cell that spells an object. It is still `text` where a row needs text."""

    text: str


def _or_text(value: list[Any] | dict[str, Any], text: str) -> Any:
    either = _ListOrText(value) if isinstance(value, list) else _ObjectOrText(value)
    either.text = text
    return either


def prefer_text(value: Any) -> Any:
    """Returns a cell's text if its file does not say whether it is text, and any other value as it is."""
    return value.text if isinstance(value, _ListOrText | _ObjectOrText) else value


def is_dialogue(value: Any) -> bool:
    """Whether the value is a message, or a list of messages or of content parts."""
    if isinstance(value, list):
        return any(_is_message(item) or _is_content_part(item) for item in value)
    return _is_message(value)


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    has_role = "role" in value or "from" in value
    return has_role and any(name in value for name in ("content", "value", *_CALL_FIELDS))


def _is_content_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if value.get("type") in _PART_TYPES:
        return len(value) == 1 or any(name in value for name in (value["type"], "path", "url"))
    return len(value) == 1 and ("image" in value or "video" in value)


def try_json(text: str) -> Any:
    """Returns the value that the text spells, or NOT_JSON."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return NOT_JSON
    return NOT_JSON if may_be_too_deep(text) and is_too_deep(value) else value


def parse_json(text: Any, what: str, **options: Any) -> Any:
    """Parses a string, and returns any other value as it is. `what` is the subject of the error message."""
    if not isinstance(text, str):
        return text
    try:
        value = json.loads(text, **options)
    except RecursionError:
        raise RowError(f"{what} {TOO_DEEP}") from None
    except ValueError as error:
        reason = str(error) if "\n" in text else str(error).replace("line 1 ", "")
        raise RowError(f"{what} is not valid JSON: {reason}") from None
    if may_be_too_deep(text) and is_too_deep(value):
        raise RowError(f"{what} {TOO_DEEP}")
    return value


def read_flag(value: Any) -> bool | None:
    """Returns the truth value that a cell spells, or None if it spells none."""
    return _FLAGS.get(str(value).lower())


def is_compact(text: str) -> bool:
    """Whether JSON is spelt as `datasets` and pandas write it: in ASCII, with no white space between values."""
    return text.isascii() and not re.search(r"\s", _JSON_STRING.sub("", text))


def read_json_cell(text: str) -> Any:
    """Reads a cell of Arrow's JSON type."""
    value = try_json(text)
    return text if value is NOT_JSON else value


def read_datasets_cell(text: str) -> Any:
    """Reads a JSON cell that `datasets` wrote. It leaves out the quotes of a text that is valid JSON, such as 1.50."""
    value = try_json(text)
    if value is None or isinstance(value, str) or is_dialogue(value):
        return value
    if isinstance(value, list | dict) and value and is_compact(text):
        return _or_text(value, text)
    return text


def read_csv_cell(text: str) -> Any:
    """Reads a cell of a CSV file. A list or an object may be JSON, or in Python's notation as pandas writes it."""
    if not text:
        return None  # A table cannot tell an empty text from a missing one.
    if text[0] + text[-1] not in ("[]", "{}"):
        return text
    value = try_json(text)
    if value is not NOT_JSON:
        return value if is_dialogue(value) else text
    value = try_python(text)
    if isinstance(value, list | dict):
        return value if is_dialogue(value) else _or_text(value, text)
    if _PRINTED_DIALOGUE.match(text):
        raise RowError("a cell holds messages as NumPy prints them, which cannot be read; save the dataset as JSONL")
    return text


def try_python(text: str) -> Any:
    """Returns the value that the text spells in Python's notation, or None."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of an unknown escape, as in LaTeX.
            value = ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None
    return None if is_too_deep(value) else value


def with_plain_numbers(value: Any) -> Any:
    """Writes 2.0 as 2. A table turns whole numbers into floats if their column holds a fraction or has a gap."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= _LARGEST_EXACT_FLOAT:
        return int(value)
    if isinstance(value, dict):
        return {key: with_plain_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_plain_numbers(item) for item in value]
    return value


def without_padding(row: dict[str, Any]) -> dict[str, Any]:
    """Removes the nulls from a row that a table once gave the fields of all other rows, such as their calls' arguments.

    Such a row is known by its first message, which is no answer and yet has a null in place of a call.
    """
    for value in row.values():
        first = value[0] if isinstance(value, list) and value else None
        if not isinstance(first, dict) or None not in first.values():
            continue
        is_answer = first.get("role") == "assistant"
        if not is_answer and any(name in first and first[name] is None for name in _CALL_FIELDS):
            return {name: _without_nulls(cell) for name, cell in row.items()}
    return row


def _without_nulls(value: Any) -> Any:
    if type(value) is dict:
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if type(value) is list:
        return [_without_nulls(item) for item in value]
    return value
