"""Records which runs use which builds of a store, so that no build is removed while a run may resume from it."""

import os
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from mmsp_processors.store.recipe import digest

_FOLDER = "runs"
_GRACE_SECONDS = 7 * 24 * 3600  # A pin outlives its run's folder by this long, since the folder may only have moved.


class Pins:
    """A pin is a file in the store's `runs/`, named for a build and a run. It holds the run's `output_dir`."""

    def __init__(self, home: Path) -> None:
        self._folder = home / _FOLDER

    def add(self, build: str, run: Path) -> None:
        self._folder.mkdir(exist_ok=True)
        (self._folder / f"{build}.{digest(run)}").write_bytes(os.fsencode(run))

    def release(self, run: Path | None, except_builds: Collection[str]) -> None:
        for pin in self._folder.glob(f"*.{digest(run)}"):
            if pin.stem not in except_builds:
                with suppress(OSError):
                    pin.unlink()

    def is_pinned(self, build: str) -> bool:
        """Whether any run still pins the build, after its pins have been checked against the runs' folders."""
        for pin in list(self._folder.glob(f"{build}.*")):
            _expire(pin)
        return any(self._folder.glob(f"{build}.*"))


def _expire(pin: Path) -> None:
    """Empties a pin whose run's folder has gone, and removes one that has been empty for long enough."""
    run = pin.read_bytes()
    if run and not os.path.exists(run):
        pin.write_bytes(b"")
    elif not run and time.time() - pin.stat().st_mtime > _GRACE_SECONDS:
        pin.unlink()
