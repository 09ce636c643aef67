"""Reads JSON, CSV, text, Parquet and Arrow files row by row, in memory that does not grow with the file."""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from mmsp_processors.errors import DataError, RowError
from mmsp_processors.formats.arrow import is_by_datasets, lost_json_fields, table_rows
from mmsp_processors.formats.values import read_csv_cell, try_json
from mmsp_processors.nesting import MAX_NESTING, TOO_DEEP, is_too_deep

MAX_ROW_CHARACTERS = 2**26
_TOO_LARGE = f"it is longer than {MAX_ROW_CHARACTERS:,} characters"
_TOO_DEEP = f"it {TOO_DEEP}"
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "README.md")
_TABLES, _MOST_TITLE_LINES = (".csv", ".tsv"), 20
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_BY_COLUMN = re.compile(r'\{\s*"[^"]+"\s*:\s*\{\s*"\d+"\s*:')


class JsonLine(NamedTuple):
    """A line of a JSONL file. It is left unparsed, so that the workers parse in parallel."""

    text: str


def open_text(path: Path) -> TextIO:
    """Opens UTF-8, -16 or -32, with or without a byte-order mark, and with any line ends."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    # Bytes that are not UTF-8 become lone surrogates, so that the error can name the row that holds them.
    return path.open(encoding=encoding, errors="surrogateescape" if encoding.startswith("utf-8") else "strict")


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
    if text.count("[") + text.count("{") > MAX_NESTING and is_too_deep(value):
        raise RowError(f"{what} {TOO_DEEP}")
    return value


def realise(row: Any) -> Any:
    """Returns the value of a row that a reader yielded, or raises the error of a row that could not be read."""
    if isinstance(row, RowError):
        raise row
    if isinstance(row, JsonLine):
        return parse_json(row.text, "it")
    if is_too_deep(row):
        raise RowError(_TOO_DEEP)
    return row


def _lines(file: TextIO) -> Iterator[str | RowError]:
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) > MAX_ROW_CHARACTERS:
            while line and not line.endswith("\n"):
                line = file.readline(2**20)
            yield RowError(_TOO_LARGE)
        elif line.lstrip("\ufeff").strip():  # Joined files keep their byte-order marks.
            yield line.lstrip("\ufeff").removesuffix("\n")


def _json(path: Path) -> Iterator[Any]:
    """Reads JSON lines, a JSON list, or indented objects in a row. The content decides which, not the suffix."""
    with open_text(path) as file:
        start = file.read(2**16).lstrip()
        first, _, rest = start.partition("\n")
        file.seek(0)
        if _BY_COLUMN.match(start):
            if rows := _rows_of_columns(try_json(file.read(MAX_ROW_CHARACTERS))):
                yield from rows
                return
            file.seek(0)
        is_indented = start.startswith("{") and rest[:1] in (" ", "\t", '"') and not first.rstrip().endswith("}")
        if start.startswith("[") or is_indented:
            yield from _json_values(file, in_list=start.startswith("["))
        else:
            yield from (JsonLine(line) if isinstance(line, str) else line for line in _lines(file))


def _rows_of_columns(columns: Any) -> list[dict[str, Any]]:
    """Reads what pandas writes by default: one object, in which each column maps the rows' numbers to its values."""
    if not isinstance(columns, dict) or not all(isinstance(column, dict) for column in columns.values()):
        return []
    numbers = next(iter(columns.values()))
    return [{name: column.get(number) for name, column in columns.items()} for number in numbers]


def _json_values(file: TextIO, in_list: bool) -> Iterator[Any]:
    """A syntax error ends the file, since the start of the next row cannot be found."""
    # Not ijson: it refuses a whole file for one NaN, which `json.dump` writes for a table's empty cell, and it silently
    # turns half an emoji, "\ud83d", into "?".
    decoder, text, place, lines, row = json.JSONDecoder(), "", 0, 1, 0
    closers = ["[", "]"] if in_list else []
    while True:
        place = _BETWEEN_VALUES.match(text, place).end()  # type: ignore[union-attr]
        if closers and text.startswith(closers[0], place):
            closers, place = closers[1:], place + 1
            continue
        start = place
        try:
            value, place = decoder.raw_decode(text, place)
        except RecursionError:
            raise ValueError(f"row {row}: {_TOO_DEEP}") from None
        except json.JSONDecodeError as error:
            unfinished = error.pos > len(text) - 16 or error.msg.startswith("Unterminated string")
            if len(text) - place > MAX_ROW_CHARACTERS:
                raise ValueError(f"row {row}: {_TOO_LARGE}") from None
            if unfinished and (more := file.read(max(2**20, len(text) - place))):
                lines, text, place = lines + text.count("\n", 0, place), text[place:] + more, 0
                continue
            if place == len(text) and not closers:
                return
            problem = "the file ends too early" if place == len(text) else error.msg
            raise ValueError(f"row {row} is not valid JSON at line {lines + error.lineno - 1}: {problem}") from None
        # Depth is checked here, since too deep a value could not be sent to a worker.
        may_be_deep = text.count("[", start, place) + text.count("{", start, place) > MAX_NESTING
        yield RowError(f"{_TOO_DEEP}, in {file.name}") if may_be_deep and is_too_deep(value) else value
        row += 1


def _separator(line: str) -> str:
    # Not csv.Sniffer: it takes the comma in "question;answer;source, page", and fails on a single column.
    return max(",;\t|", key=line.count)


def _csv_head(file: TextIO, columns: Collection[str]) -> tuple[list[str], str, str]:
    """Reads a file through its header. Returns the lines of text above the header, the header, and the separator.

    The header is the first line that names one of `columns`, or else the first line.
    """
    lines = (line for line in iter(file.readline, "") if line.strip(' \t\n,;|"'))
    first = next(lines, "")
    if stated := re.fullmatch(r'"?sep=(.)"?\s*', first):  # Excel's way to name the separator.
        first = next(lines, "")
    start, title = file.tell(), list[str]()
    for line in chain([first], islice(lines, _MOST_TITLE_LINES)):
        separator = stated[1] if stated else _separator(line)
        if any(cell.strip(' \t\n"').lower() in columns for cell in line.split(separator)):
            return title, line, separator
        title.append(line.strip(' \t\n,;|"'))
    file.seek(start)
    return [], first, stated[1] if stated else _separator(first)


def csv_title(path: Path, columns: Collection[str]) -> list[str]:
    """The lines that `read_file` passes over, if the file is a table with a title."""
    if path.suffix.lower() not in _TABLES:
        return []
    with _explained(path), open_text(path) as file:
        return _csv_head(file, columns)[0]


def _csv(path: Path, columns: Collection[str] = ()) -> Iterator[Any]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path) as file:
        title, header, separator = _csv_head(file, columns)
        is_spaced = f"{separator} " in header  # Otherwise a space at the start of a cell belongs to its text.
        reader = csv.reader(chain([header], file), delimiter=separator, skipinitialspace=is_spaced, strict=True)
        names = [name.strip() for name in next(reader, [])]
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise ValueError(f"its header names the column {repeated[0]} twice")
        try:
            for cells in reader:
                if not any(cell.strip() for cell in cells) or cells == names:
                    continue
                if len(cells) < len([name for name in names if name]) or any(cells[len(names) :]):
                    problem = f"it has {len(cells)} cells, and the header ({', '.join(names)}) has {len(names)}"
                    yield RowError(problem + "; if that line is a title, remove it" * (len(names) == 1))
                else:
                    yield _csv_row(names, cells)
        except csv.Error as error:
            raise ValueError(f"line {len(title) + reader.line_num} is not valid CSV: {error}") from None


def _csv_row(names: list[str], cells: list[str]) -> dict[str, Any] | RowError:
    try:
        values = list(map(read_csv_cell, cells))
    except RowError as error:
        return error
    return {key: value for name, value in zip(names, values, strict=False) for key in (name.lower(), name)}


def _text(path: Path) -> Iterator[Any]:
    with open_text(path) as file:
        yield from ({"text": line} if isinstance(line, str) else line for line in _lines(file))


def _parquet(path: Path) -> Iterator[Any]:
    with pq.ParquetFile(path) as file:
        by_datasets, json_fields = is_by_datasets(file.schema_arrow), lost_json_fields(file)
        for batch in file.iter_batches(batch_size=64):
            yield from table_rows(batch, by_datasets, json_fields)


def _arrow(path: Path) -> Iterator[Any]:
    with pa.memory_map(str(path)) as file:
        is_file = file.read(6) == b"ARROW1"
        file.seek(0)
        table = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(file).read_all()
        for batch in table.to_batches(64):
            yield from table_rows(batch, is_by_datasets(table.schema))


READERS: dict[str, Callable[[Path], Iterator[Any]]] = dict.fromkeys([".json", ".jsonl", ".ndjson"], _json)
READERS |= dict.fromkeys(_TABLES, _csv) | {".txt": _text, ".parquet": _parquet, ".arrow": _arrow}


def folder_entries(path: Path) -> list[Path]:
    """The file itself, or what a folder holds beside hidden files and descriptions, in the order of the names."""
    if path.is_file():
        return [path]
    return [file for file in sorted(path.iterdir()) if file.name[0] != "." and file.name not in _DESCRIPTIONS]


def data_files(path: Path) -> list[Path]:
    """The files among `folder_entries` that have a known dataset format."""
    found = folder_entries(path)
    if not (files := [file for file in found if file.suffix.lower() in READERS and file.is_file()]):
        if (path / "dataset_dict.json").exists() and found:
            raise DataError(f"{path} holds a folder for each split. Name one of them, such as {found[-1]}.")
        raise DataError(
            f"{path} is not a dataset file, or a folder with one. The known formats are {', '.join(READERS)}. "
            "A dataset is a file of questions and answers, whose rows name their images and videos."
        )
    return files


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, pa.ArrowException) as error:
        raise DataError(f"Cannot read {path}: {error}.") from None


def read_file(path: Path, columns: Collection[str] = ()) -> Iterator[Any]:
    """Yields the file's rows, each of which must still go through `realise`.

    `columns` are names in lower case, by which a table's header is told from a title above it.
    """
    with _explained(path):
        yield from _csv(path, columns) if path.suffix.lower() in _TABLES else READERS[path.suffix.lower()](path)
