"""Dataset files as rows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmsp_processors.errors import DataError


def read_rows(path: Path) -> Iterator[Any]:
    """A JSON list, or one JSON value a line."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if text.lstrip().startswith("["):
            yield from json.loads(text)
        else:
            yield from (json.loads(line) for line in text.split("\n") if line.strip())
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot read {path} as JSON: {error}") from None
