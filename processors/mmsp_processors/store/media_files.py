"""Detects that a media file's content has changed since preprocessing. This usually costs only a `stat`."""

import hashlib
import os
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mmsp_processors.errors import RowError

_SAMPLES, _SAMPLE_BYTES = 64, 2**14


def stamp(path: str) -> list[Any] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns]


def content_id(path: str) -> str | None:
    """A digest of the file's size and about 1 MiB spread evenly over it, which tells compressed media apart."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            digest, stride = hashlib.sha256(str(size).encode()), max(_SAMPLE_BYTES, size // _SAMPLES)
            for place in (*range(0, size, stride), max(0, size - _SAMPLE_BYTES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, place))
    except OSError:
        return None
    return digest.hexdigest()[:32]


def describe_files(paths: Iterable[str]) -> dict[str, list[Any] | None]:
    """Each file's size, time and content id, or None where there is no such file."""

    def describe(path: str) -> tuple[str, list[Any] | None]:
        found = stamp(path)
        return path, found and [*found, content_id(path) if os.path.isfile(path) else None]

    with ThreadPoolExecutor() as pool:
        return dict(pool.map(describe, sorted(paths)))


class WatchedFiles:
    """The files that a store was built from. Those of format version 1 have no content id."""

    def __init__(self, described: dict[str, list[Any] | None]) -> None:
        self.described = described

    def touched(self, unwatched: Collection[str] = ()) -> list[str]:
        """The files whose size or time has changed, or that have appeared or disappeared."""
        watched = ((path, known) for path, known in self.described.items() if path not in unwatched)
        return [path for path, known in watched if stamp(path) != (known and known[:2])]

    def has_changed(self, path: str) -> bool:
        """Whether the file has new content, or has appeared or disappeared. A new time alone costs one read."""
        known, found = self.described.get(path), stamp(path)
        if known and found and found != known[:2] and known[2:] == [content_id(path)]:
            known[:2] = found
        return path in self.described and found != (known and known[:2])

    def require_unchanged(self, path: str) -> None:
        """Raises if the content has changed. A missing file passes, since the decoder reports that."""
        if self.has_changed(path) and os.path.exists(path):
            raise RowError(f"the file {path} has changed since it was preprocessed")
