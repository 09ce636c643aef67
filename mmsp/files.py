"""Writes a run's file whole or not at all, and names it if the disk is full."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmsp.errors import writing
from mmsp_processors.atomic import written_atomically


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to. That file takes the place of `path` when the body has ended without an error."""
    with writing(path), written_atomically(path) as partial:
        yield partial


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=1))
