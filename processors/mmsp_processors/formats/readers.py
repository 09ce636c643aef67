"""Finds a dataset's files, and reads each row by row with the reader for its format."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmsp_processors.errors import DataError, RowError
from mmsp_processors.formats.csv_files import read_csv, read_head
from mmsp_processors.formats.json_files import JsonLine, read_json
from mmsp_processors.formats.text_files import open_text, read_text
from mmsp_processors.formats.values import parse_json
from mmsp_processors.nesting import TOO_DEEP, is_too_deep


def _read_columnar(path: Path) -> Iterator[Any]:
    """Imports pyarrow only now, since a server that reads single rows does without it."""
    import pyarrow as pa

    from mmsp_processors.formats.arrow import read_arrow, read_parquet

    try:
        yield from read_parquet(path) if path.suffix.lower() == ".parquet" else read_arrow(path)
    except pa.ArrowException as error:
        raise ValueError(error) from None


READERS: dict[str, Callable[[Path], Iterator[Any]]] = {
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".txt": read_text,
    ".parquet": _read_columnar,
    ".arrow": _read_columnar,
}
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "README.md")


def folder_entries(path: Path) -> list[Path]:
    """Returns the file itself, or what a folder holds beside hidden files and descriptions, sorted by name."""
    if path.is_file():
        return [path]
    return [file for file in sorted(path.iterdir()) if not file.name.startswith(".") and file.name not in _DESCRIPTIONS]


def data_files(path: Path) -> list[Path]:
    """Returns the files among `folder_entries` that have a known dataset format."""
    entries = folder_entries(path)
    files = [file for file in entries if file.suffix.lower() in READERS and file.is_file()]
    if files:
        return files
    if (path / "dataset_dict.json").exists() and entries:
        raise DataError(f"{path} holds a folder for each split. Name one of them, such as {entries[-1]}.")
    raise DataError(
        f"{path} is not a dataset file, or a folder with one. The known formats are {', '.join(READERS)}. "
        "A dataset is a file of questions and answers, whose rows name their images and videos."
    )


def read_file(path: Path, columns: Collection[str] = ()) -> Iterator[Any]:
    """Yields the file's rows, each of which must still go through `realise`.

    `columns` are names in lower case, by which a table's header is told from a title above it.
    """
    with _explained(path):
        if _is_csv(path):
            yield from read_csv(path, columns)
        else:
            yield from READERS[path.suffix.lower()](path)


def realise(row: Any) -> Any:
    """Returns the value of a row that a reader yielded, or raises the error of a row that could not be read."""
    if isinstance(row, RowError):
        raise row
    if isinstance(row, JsonLine):
        return parse_json(row.text, "it")
    if is_too_deep(row):
        raise RowError(f"it {TOO_DEEP}")
    return row


def csv_title(path: Path, columns: Collection[str]) -> list[str]:
    """Returns the lines that `read_file` passes over, if the file is a table with a title."""
    if not _is_csv(path):
        return []
    with _explained(path), open_text(path) as file:
        return read_head(file, columns).title


def _is_csv(path: Path) -> bool:
    return READERS.get(path.suffix.lower()) is read_csv


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot read {path}: {error}.") from None
