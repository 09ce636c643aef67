"""Notices that a media file has changed, and not that it was moved or copied, at the cost of a `stat` as a rule."""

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
    """Of all bytes up to 1 MiB. Of a larger file, its size and that much spread over it: compressed media that differ
    anywhere do not agree in those.
    """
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
    """Each one's size, time and content id, or None where there is no such file."""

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
        """Those that have another size or time, or have come or gone."""
        return [
            path
            for path, known in self.described.items()
            if path not in unwatched and stamp(path) != (known and known[:2])
        ]

    def has_changed(self, path: str) -> bool:
        """Whether it holds something else, or has come or gone. A file that only got another time is read once."""
        known, found = self.described.get(path), stamp(path)
        if known and found and found != known[:2] and known[2:] == [content_id(path)]:
            known[:2] = found
        return path in self.described and found != (known and known[:2])

    def require_unchanged(self, path: str) -> None:
        """A missing file is left to whatever reads it."""
        if self.has_changed(path) and os.path.exists(path):
            raise RowError(f"the file {path} has changed since it was preprocessed")
