"""Writes a file so that it appears whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def written_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, which takes the place of `path` if the block succeeds."""
    # The name is random, since several processes may write the same file at once.
    temporary = path.with_name(f"{path.name}.{os.urandom(8).hex()}.partial")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
