"""Detects that a media file's content has changed since preprocessing. This usually costs only a `stat`."""

import hashlib
import os
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mmsp_processors.errors import RowError

_SAMPLES = 64
_SAMPLE_BYTES = 2**14
Stamp = list[Any]  # A file's size and modification time.
Description = list[Any]  # A file's stamp, followed by its content id.


def stamp(path: str) -> Stamp | None:
    """Returns a file's size and modification time, or None if there is no such file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns]


def content_id(path: str) -> str | None:
    """Returns a digest of the file's size and of about 1 MiB spread over it, which tells compressed media apart."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            stride = max(_SAMPLE_BYTES, size // _SAMPLES)
            last_offset = max(0, size - _SAMPLE_BYTES)
            digest = hashlib.sha256(str(size).encode())
            for offset in (*range(0, size, stride), last_offset):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    except OSError:
        return None
    return digest.hexdigest()[:32]


def describe_files(paths: Iterable[str]) -> dict[str, Description | None]:
    """Returns each file's size, time and content id, or None where there is no such file."""
    paths = sorted(paths)
    with ThreadPoolExecutor() as pool:
        return dict(zip(paths, pool.map(_describe, paths), strict=True))


def _describe(path: str) -> Description | None:
    file_stamp = stamp(path)
    if file_stamp is None:
        return None
    return [*file_stamp, content_id(path) if os.path.isfile(path) else None]


def described_content(description: Description | None) -> list[str | None]:
    """Returns the content id in a list, which is empty for a missing file and in a store of format version 1."""
    return description[2:] if description else []


def _described_stamp(description: Description | None) -> Stamp | None:
    return description[:2] if description else None


class WatchedFiles:
    """The files that a store was built from, as they were then."""

    def __init__(self, described: dict[str, Description | None]) -> None:
        self.described = described

    def touched(self, unwatched: Collection[str] = ()) -> list[str]:
        """Returns the files whose size or time has changed, or that have appeared or disappeared."""
        watched = [path for path in self.described if path not in unwatched]
        return [path for path in watched if stamp(path) != _described_stamp(self.described[path])]

    def has_changed(self, path: str) -> bool:
        """Whether the file has new content, or has appeared or disappeared. A new time alone costs one read."""
        if path not in self.described:
            return False
        description = self.described[path]
        file_stamp = stamp(path)
        if file_stamp == _described_stamp(description):
            return False
        if description and file_stamp and described_content(description) == [content_id(path)]:
            description[:2] = file_stamp  # The next call need not read the file.
            return False
        return True

    def require_unchanged(self, path: str) -> None:
        """Raises if the content has changed. A missing file passes, since the decoder reports that."""
        if self.has_changed(path) and os.path.exists(path):
            raise RowError(f"the file {path} has changed since it was preprocessed")
