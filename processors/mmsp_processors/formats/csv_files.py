"""Reads the rows of a CSV or TSV file, with any usual separator and with any title above its header."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from mmsp_processors.errors import RowError
from mmsp_processors.formats.text_files import MAX_ROW_CHARACTERS, open_text
from mmsp_processors.formats.values import read_csv_cell

_MOST_TITLE_LINES = 20
_PADDING = ' \t\n,;|"'  # A spreadsheet fills a line up with these, even if it has no text.
_STATED_SEPARATOR = re.compile(r'"?sep=(.)"?\s*')  # Excel names the separator in such a first line.


class Head(NamedTuple):
    title: list[str]  # The lines of text above the header.
    header: str
    separator: str


def read_csv(path: Path, columns: Collection[str] = ()) -> Iterator[Any]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path) as file:
        title, header, separator = read_head(file, columns)
        is_spaced = f"{separator} " in header  # Otherwise a space at the start of a cell belongs to its text.
        reader = csv.reader(chain([header], file), delimiter=separator, skipinitialspace=is_spaced, strict=True)
        try:
            names = [name.strip() for name in next(reader, [])]
            for name in names:
                if name and names.count(name) > 1:
                    raise ValueError(f"its header names the column {name} twice")
            for cells in reader:
                is_blank = not any(cell.strip() for cell in cells)
                if not is_blank and cells != names:  # Joined files repeat their header.
                    yield _row(names, cells)
        except csv.Error as error:
            raise ValueError(f"line {len(title) + reader.line_num} is not valid CSV: {error}") from None


def read_head(file: TextIO, columns: Collection[str]) -> Head:
    """Reads a file through its header, which is the first line that names one of `columns`, or else the first line."""
    lines = (line for line in iter(file.readline, "") if line.strip(_PADDING))
    first_line = next(lines, "")
    stated_separator = ""
    if match := _STATED_SEPARATOR.fullmatch(first_line):
        stated_separator = match[1]
        first_line = next(lines, "")
    after_first_line = file.tell()
    title: list[str] = []
    for line in chain([first_line], islice(lines, _MOST_TITLE_LINES)):
        separator = stated_separator or _guess_separator(line)
        names = [cell.strip(' \t\n"').lower() for cell in line.split(separator)]
        if any(name in columns for name in names):
            return Head(title, line, separator)
        title.append(line.strip(_PADDING))
    file.seek(after_first_line)
    return Head([], first_line, stated_separator or _guess_separator(first_line))


def _guess_separator(line: str) -> str:
    # csv.Sniffer would take the comma in "question;answer;source, page", and fails on a single column.
    return max(",;\t|", key=line.count)


def _row(names: list[str], cells: list[str]) -> dict[str, Any] | RowError:
    """Returns each cell under its header as written, and also in lower case."""
    named_columns = len([name for name in names if name])
    if len(cells) < named_columns or any(cells[len(names) :]):
        problem = f"it has {len(cells)} cells, and the header ({', '.join(names)}) has {len(names)}"
        if len(names) == 1:
            problem += "; if that line is a title, remove it"
        return RowError(problem)
    try:
        values = [read_csv_cell(cell) for cell in cells]
    except RowError as error:
        return error
    row = {}
    for name, value in zip(names, values, strict=False):
        row[name.lower()] = value
        row[name] = value
    return row
