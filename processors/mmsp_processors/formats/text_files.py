"""Opens text files of any usual encoding, and reads them line by line in bounded memory."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from mmsp_processors.errors import RowError

MAX_ROW_CHARACTERS = 2**26
TOO_LARGE = f"it is longer than {MAX_ROW_CHARACTERS:,} characters"
_BYTE_ORDER_MARK = "\ufeff"


def open_text(path: Path) -> TextIO:
    """Opens UTF-8, -16 or -32, with or without a byte-order mark, and with any line ends."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    # Bytes that are not UTF-8 become lone surrogates, so that the error can name the row that holds them.
    return path.open(encoding=encoding, errors="surrogateescape" if encoding.startswith("utf-8") else "strict")


def read_lines(file: TextIO) -> Iterator[str | RowError]:
    """Yields the lines that are not blank, with an error in place of one that is too long."""
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) > MAX_ROW_CHARACTERS:
            while line and not line.endswith("\n"):
                line = file.readline(2**20)
            yield RowError(TOO_LARGE)
            continue
        line = line.lstrip(_BYTE_ORDER_MARK)  # Joined files keep their byte-order marks.
        if line.strip():
            yield line.removesuffix("\n")


def read_text(path: Path) -> Iterator[Any]:
    """Yields each line as a row with the column `text`."""
    with open_text(path) as file:
        for line in read_lines(file):
            yield {"text": line} if isinstance(line, str) else line
