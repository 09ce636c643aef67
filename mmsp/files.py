"""Writes a file whole or not at all."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmsp.errors import writing


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to. That file takes the place of `path` when the body has ended without an error."""
    partial = path.with_name(f"{path.name}.partial")
    with writing(path):
        yield partial
        partial.replace(path)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=1))
