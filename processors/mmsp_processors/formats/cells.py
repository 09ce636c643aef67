"""Gives a template a row's values in one form, whichever file format they came from."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jinja2 import StrictUndefined

from mmsp_processors.errors import RowError
from mmsp_processors.formats.values import prefer_text, try_json, try_python, with_plain_numbers
from mmsp_processors.notes import is_filled

_WHOLE_ROW = "row"  # This name reaches the columns whose own names Jinja cannot spell.
_STRING = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_NUMBER = r"-?\d+\.?\d*"
_ITEM = re.compile(f"{_STRING}|{_NUMBER}")
# NumPy prints an array without commas, and Python would read its neighbouring strings as one.
_PRINTED_ARRAY = re.compile(rf"\[\s*(?:{_ITEM.pattern})(?:\s+(?:{_ITEM.pattern}))+\s*\]")


class Empty(StrictUndefined):
    """A null or an empty cell. A template may test it or give it as its result, but not write it into a text."""

    __slots__ = ()

    def __bool__(self) -> bool:  # type: ignore[override]
        return False

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        return other is None

    def __ne__(self, other: object) -> bool:  # type: ignore[override]
        return other is not None


class _Text(str):
    """A text that refuses to be taken for a list of its characters."""

    column: str

    def __iter__(self) -> Iterator[str]:
        problem = f"its column {self.column} is text, and a template takes it for a list"
        raise RowError(f'{problem}; write the cell as ["first", "second"], or call split in the template')


class ListCell(list[Any]):
    """A text that spells a list, as in a CSV file. It is that text where a template writes or compares it."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return other == self.text if isinstance(other, str) else super().__eq__(other)


def check_arithmetic(*operands: Any) -> None:
    """Refuses to compute with a number that is text, as in a CSV file, since 10 + 5 would give 105."""
    texts = [operand for operand in operands if isinstance(operand, _Text)]
    if texts and all(re.fullmatch(_NUMBER, str(operand)) for operand in operands):
        column = texts[0].column
        raise RowError(f"its column {column} is text, and a template computes with it; write ({column} | float)")


def column_of(name: str, row: Mapping[str, Any]) -> str:
    """Returns the column that a template's name stands for. A CSV file has each of its columns in lower case too."""
    return name if name in row else name.lower()


def cells_for(names: Iterable[str], row: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a value for each of the names that the row has."""
    cells = {}
    for name in names:
        column = column_of(name, row)
        if column in row:
            cells[name] = _cell(name, row[column])
        elif name == _WHOLE_ROW:
            cells[name] = {key: _cell(key, value) for key, value in row.items()}
    return cells


def _cell(column: str, value: Any) -> Any:
    if not is_filled(value) and not isinstance(value, str | list | dict):
        return Empty(hint=f"the column {column} is empty")
    text = value if isinstance(value, dict) else prefer_text(value)
    if not isinstance(text, str):
        return with_plain_numbers(value)
    items = _spelt_list(text)
    if items is not None:
        listed = ListCell(with_plain_numbers(items))
        listed.text = text
        return listed
    plain = _Text(text)
    plain.column = column
    return plain


def _spelt_list(text: str) -> list[Any] | None:
    """Reads a list that is written as JSON, or as Python or NumPy prints it."""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    if _PRINTED_ARRAY.fullmatch(text):
        text = f"[{', '.join(_ITEM.findall(text))}]"
    items = try_json(text)
    if not isinstance(items, list):
        items = try_python(text)
    return items if isinstance(items, list) else None
