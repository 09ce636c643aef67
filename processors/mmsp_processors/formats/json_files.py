"""Reads the rows of a JSON or JSONL file, in memory that does not grow with the file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from mmsp_processors.errors import RowError
from mmsp_processors.formats.text_files import MAX_ROW_CHARACTERS, TOO_LARGE, open_text, read_lines
from mmsp_processors.formats.values import try_json
from mmsp_processors.nesting import TOO_DEEP, is_too_deep, may_be_too_deep

_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_BY_COLUMN = re.compile(r'\{\s*"[^"]+"\s*:\s*\{\s*"\d+"\s*:')
_BLOCK_CHARACTERS = 2**20
_LONGEST_LITERAL = 16  # An error this near the end of what has been read may only be a literal that is cut off.


class JsonLine(NamedTuple):
    """A line of a JSONL file. It is left unparsed, so that the workers parse in parallel."""

    text: str


def read_json(path: Path) -> Iterator[Any]:
    """Reads JSON lines, a JSON list, or indented objects in a row. The content decides which, not the suffix."""
    with open_text(path) as file:
        start = file.read(2**16).lstrip()
        file.seek(0)
        if _BY_COLUMN.match(start):
            rows = _rows_of_columns(try_json(file.read(MAX_ROW_CHARACTERS)))
            if rows:
                yield from rows
                return
            file.seek(0)
        is_list = start.startswith("[")
        if is_list or _opens_indented_object(start):
            yield from _read_values(file, in_list=is_list)
        else:
            for line in read_lines(file):
                yield JsonLine(line) if isinstance(line, str) else line


def _opens_indented_object(text: str) -> bool:
    first_line, _, rest = text.partition("\n")
    return text.startswith("{") and rest.startswith((" ", "\t", '"')) and not first_line.rstrip().endswith("}")


def _rows_of_columns(columns: Any) -> list[dict[str, Any]]:
    """Reads what pandas writes by default: one object, in which each column maps the rows' numbers to its values."""
    if not isinstance(columns, dict) or not all(isinstance(column, dict) for column in columns.values()):
        return []
    numbers = next(iter(columns.values()))
    return [{name: column.get(number) for name, column in columns.items()} for number in numbers]


def _read_values(file: TextIO, in_list: bool) -> Iterator[Any]:
    """Yields one JSON value after the other. A syntax error ends the file, since the next row cannot be found."""
    # ijson will not do. It refuses a whole file for one NaN, which `json.dump` writes for a table's empty cell, and it
    # silently turns half an emoji, "\ud83d", into "?".
    decoder = json.JSONDecoder()
    expected_brackets = ["[", "]"] if in_list else []
    buffer = ""
    position = 0
    dropped_lines = 0  # The lines of the file before the buffer.
    row = 0
    while True:
        position = _BETWEEN_VALUES.match(buffer, position).end()  # type: ignore[union-attr]
        if expected_brackets and buffer.startswith(expected_brackets[0], position):
            expected_brackets.pop(0)
            position += 1
            continue
        try:
            value, end = decoder.raw_decode(buffer, position)
        except RecursionError:
            raise ValueError(f"row {row}: it {TOO_DEEP}") from None
        except json.JSONDecodeError as error:
            unparsed = len(buffer) - position
            if unparsed > MAX_ROW_CHARACTERS:
                raise ValueError(f"row {row}: {TOO_LARGE}") from None
            may_be_cut_off = error.pos > len(buffer) - _LONGEST_LITERAL or error.msg.startswith("Unterminated string")
            more = file.read(max(_BLOCK_CHARACTERS, unparsed)) if may_be_cut_off else ""
            if more:
                dropped_lines += buffer.count("\n", 0, position)
                buffer = buffer[position:] + more
                position = 0
                continue
            if not unparsed and not expected_brackets:
                return
            problem = error.msg if unparsed else "the file ends too early"
            raise ValueError(f"row {row} is not valid JSON at line {dropped_lines + error.lineno}: {problem}") from None
        # Depth is checked here, since too deep a value could not be sent to a worker.
        if may_be_too_deep(buffer[position:end]) and is_too_deep(value):
            value = RowError(f"it {TOO_DEEP}, in {file.name}")
        yield value
        position = end
        row += 1
