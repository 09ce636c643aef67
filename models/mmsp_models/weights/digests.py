"""Computes digests of whole weight files. Each file is read for that only once, and again when it has changed."""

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
    cache_file = cache_home() / kind / hashlib.sha256(key.encode()).hexdigest()
    with suppress(OSError):  # The cache is only a shortcut.
        cache_file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{cache_file}.lock"):
            if not cache_file.exists() or not cache_file.stat().st_size:
                cache_file.write_text(compute())
            return cache_file.read_text()
    return compute()


def _digest_file(path: Path) -> str:
    status = path.stat()
    # No copy and no `touch` can set the time of the last change.
    key = ascii([str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    return remembered("digests", key, partial(_hash, path))


def digest_files(paths: Iterable[Path]) -> str:
    """Returns one digest of the files' contents, whatever their names and their order."""
    with ThreadPoolExecutor(max_workers=8) as pool:
        digests = sorted(pool.map(_digest_file, paths))
    return hashlib.sha256("".join(digests).encode()).hexdigest()
