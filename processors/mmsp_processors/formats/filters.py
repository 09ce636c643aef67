"""Defines the filters and functions that a dataset's templates get beside Jinja's own, or in their place."""

import json
import math
import string
from typing import Any, NoReturn

from jinja2 import Undefined

from mmsp_processors.errors import RowError
from mmsp_processors.formats.cells import Empty


def to_float(value: Any, default: float | None = None) -> float:
    """Reads a number. Jinja's own filter would silently give 0 for anything else."""
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if math.isfinite(number):
        return number
    if default is None:
        raise ValueError(f"{str(value)[:40]!r} is not a number")
    return default


def to_int(value: Any, default: int | None = None) -> int:
    if isinstance(value, int) or (isinstance(value, str) and value.isdecimal()):
        return int(value)  # A float would lose the last digits of a long id.
    return int(to_float(value, default))


def to_letter(index: Any) -> str:
    """Returns A for 0, B for 1, and so on."""
    number = to_float(index)
    if not number.is_integer() or not 0 <= number < len(string.ascii_uppercase):
        raise ValueError(f"{index} is not the number of an option, counted from 0")
    return string.ascii_uppercase[int(number)]


def to_json(value: Any, indent: int | None = None) -> str:
    """Writes JSON as chat templates do. Jinja's own filter escapes it for HTML."""
    return json.dumps(value, ensure_ascii=False, indent=indent, default=_null_if_empty)


def _null_if_empty(value: Any) -> None:
    if not isinstance(value, Empty):
        raise TypeError(f"{value} cannot be written as JSON")  # An undefined name raises its own error here.


def is_none(value: Any) -> bool:
    return value is None or isinstance(value, Empty)


def raise_exception(reason: str | Undefined) -> NoReturn:
    """Makes the row a bad one. Chat templates have a function of the same name."""
    raise RowError(str(reason))
