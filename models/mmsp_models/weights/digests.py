"""Digests of whole weight files. Each file is read for that only once, and again when it has been written to."""

import hashlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from filelock import FileLock


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mmsp"


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remembered(kind: str, key: str, compute: Callable[[], str]) -> str:
    """Returns what `compute` gave for this key before, or else calls it. Other processes wait for that one call."""
    note = cache_home() / kind / hashlib.sha256(key.encode()).hexdigest()
    with suppress(OSError):  # The cache is only a shortcut.
        note.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{note}.lock"):
            if not note.exists() or not note.stat().st_size:
                note.write_text(compute())
            return note.read_text()
    return compute()


def _digest_file(path: Path) -> str:
    status = path.stat()
    # No copy and no `touch` can set the time of the last change.
    key = ascii([str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    return remembered("digests", key, partial(_hash, path))


def digest_files(paths: Iterable[Path]) -> str:
    """Of their contents, whatever their names and their order."""
    with ThreadPoolExecutor(8) as pool:
        return hashlib.sha256("".join(sorted(pool.map(_digest_file, paths))).encode()).hexdigest()
