"""Text files as people save them."""

import json
from pathlib import Path
from typing import TextIO


def open_text(path: Path) -> TextIO:
    """UTF-8, -16 or -32, with or without a byte-order mark, and any line ends.

    Bytes that are not UTF-8 become lone surrogates, so that the row which holds them can be named.
    """
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return path.open(encoding=encoding, errors="surrogateescape" if encoding.startswith("utf-8") else "strict")
