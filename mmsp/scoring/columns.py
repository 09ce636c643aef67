"""Reads the columns of the rows that are answered, for the metrics and the breakdowns that need them."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmsp.errors import UserError
from mmsp.scoring.metrics import listed
from mmsp_processors.formats.dataset import Dataset
from mmsp_processors.formats.readers import realise
from mmsp_processors.notes import is_filled

Breakdown = dict[str, str | list[str]]  # A row's value in each column, as a text or as several.
_MOST_VALUES = 100  # A column in `score_by` may have this many different values.


@dataclass(frozen=True)
class Columns:
    """The columns of some rows of one dataset."""

    rows: list[dict[str, Any]]
    digests: dict[str, str]  # There is one for each column, by which a later change is noticed.


def read_columns(dataset: Dataset, numbers: Sequence[int], only: Sequence[str] | None) -> Columns:
    """Reads the rows with these `numbers`, which are sorted. `only` names the columns to keep, in any letter case."""
    kept = None if only is None else {name.lower() for name in only}
    hashes: dict[str, Any] = defaultdict(hashlib.sha256)
    rows = []
    for number, row in dataset.rows_at(numbers):
        values = {str(name): value for name, value in realise(row).items()}
        for name, value in values.items():
            if is_filled(value):
                hashes[name].update(json.dumps([number, value], default=str).encode())
        rows.append({name: value for name, value in values.items() if kept is None or name.lower() in kept})
    return Columns(rows, {name: digest.hexdigest()[:16] for name, digest in hashes.items()})


def value_in(row: Mapping[str, Any], column: str) -> Any:
    """Returns the row's value in that column, whatever its letter case, or None."""
    values = (value for name, value in row.items() if name.lower() == column.lower())
    return next(filter(is_filled, values), None)


def breakdown(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> list[Breakdown]:
    """Returns each row's values in the columns of `score_by`."""
    by_row = [dict(_values_as_texts(row, columns)) for row in rows]
    for column in columns:
        count = len({value for values in by_row for value in listed(values.get(column, []))})
        if count > _MOST_VALUES:
            raise UserError(f"score_by names {column}, which has {count:,} values. The limit is {_MOST_VALUES}.")
    return by_row


def _values_as_texts(row: Mapping[str, Any], columns: Sequence[str]) -> Iterator[tuple[str, str | list[str]]]:
    for column in columns:
        value = value_in(row, column)
        if isinstance(value, list):
            yield column, list(dict.fromkeys(str(item).strip() for item in value))
        elif value is not None:
            yield column, str(value).strip()


def require_columns(by_row: Sequence[Breakdown], columns: Sequence[str], datasets: Sequence[str]) -> None:
    for column in columns:
        if not any(column in values for values in by_row):
            raise UserError(f"score_by names {column}, and no row of {', '.join(datasets)} has a value in that column.")
