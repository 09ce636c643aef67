"""Fills `export_dir` so that it holds either a whole export, or nothing that could pass for one.

The files are written to a hidden folder inside it and then moved up, since a mount point or a link cannot be replaced.
"""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mmsp.errors import UserError, writing

_SCRATCH = ".mmsp-export"
_LOCK = "lock"
_FILES = "files"
_MOVING = "moving.json"  # It lists the files while they are moved up, so that those can be taken back.
_NOT_CONTENT = {_SCRATCH, "lost+found"}  # A new file system has the second.
_CONFIGS = ("config.json", "adapter_config.json")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def filling_export_dir(stated: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files move into `stated` when the body ends. If it fails, nothing stays."""
    target = Path(os.path.realpath(stated))
    scratch = target / _SCRATCH
    with ExitStack() as stack:
        try:
            if not scratch.exists():
                _require_empty(target, stated)
            stack.enter_context(_new_folders(scratch))
            lock = FileLock(scratch / _LOCK, blocking=False).acquire()
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)  # NFS keeps a file until it is closed.
            stack.enter_context(lock)
            _take_back(target)  # A killed export may have left files.
            _require_empty(target, stated)
            (scratch / _FILES).mkdir()
        except Timeout:
            raise UserError(f"Another export is writing to export_dir {stated}.") from None
        except OSError as error:
            raise UserError(f"Cannot write to export_dir {stated}: {error.strerror}. Choose another.") from None
        stack.callback(_take_back, target)
        try:
            yield scratch / _FILES
            _move_up(target)
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            with writing(f"export_dir {stated}"):
                raise


def require_room(folder: Path, least_bytes: int) -> None:
    space = shutil.disk_usage(folder)
    if space.total and space.free < least_bytes:  # A mounted bucket may have no size.
        raise UserError(
            f"The model needs at least {least_bytes / 2**20:,.1f} MiB, and the disk of export_dir has "
            f"{space.free / 2**20:,.1f} MiB free. Make room, or choose another export_dir."
        )


def _require_empty(target: Path, stated: Path) -> None:
    if target.exists() and (not target.is_dir() or set(os.listdir(target)) - _NOT_CONTENT):
        raise UserError(f"export_dir {stated} is not empty. Choose another.")


@contextmanager
def _new_folders(innermost: Path) -> Iterator[None]:
    """Makes the folder and its parents, and afterwards removes those of them that are new and still empty."""
    new = [folder for folder in (innermost, *innermost.parents) if not folder.exists()]
    try:
        innermost.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for folder in new:
            with suppress(OSError):
                folder.rmdir()


def _move_up(target: Path) -> None:
    """The config goes last, since no program loads a folder without it."""
    scratch = target / _SCRATCH
    names = sorted(os.listdir(scratch / _FILES), key=lambda name: name in _CONFIGS)
    (scratch / _MOVING).write_text(json.dumps(names))
    for name in names:
        (scratch / _FILES / name).replace(target / name)
    (scratch / _MOVING).unlink()


def _take_back(target: Path) -> None:
    """Removes the files of an export that has not finished."""
    scratch = target / _SCRATCH
    with suppress(FileNotFoundError, ValueError):  # Nothing has moved unless the list is whole.
        for name in reversed(json.loads((scratch / _MOVING).read_bytes())):
            (target / Path(name).name).unlink(missing_ok=True)
    (scratch / _MOVING).unlink(missing_ok=True)
    shutil.rmtree(scratch / _FILES, ignore_errors=True)
