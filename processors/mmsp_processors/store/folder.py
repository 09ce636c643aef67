"""Manages the builds in a `tokenized_path`: when to preprocess again, and which earlier builds to keep.

A build is the result of preprocessing once. A run pins the build that it uses with a file in `runs/`. A new build moves
the old one to `earlier/`, where it stays while it is pinned, or for good if its dataset files were gone by then. All
builds share `media/`, whose files are named by their content or their URL.
"""

import os
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from mmsp_processors.errors import DataError
from mmsp_processors.store.media_files import stamp
from mmsp_processors.store.reading import BUILD_FILES, EARLIER, MANIFEST, MEDIA, REVISION, Store, home_of, read_manifest
from mmsp_processors.store.recipe import Chunk, Recipe, digest
from mmsp_processors.store.tables import read_table, sources_by_record
from mmsp_processors.store.workers import build_chunks
from mmsp_processors.store.writing import write_build, write_mended

_LOCK, _BUILDING, _PINS, _KEEP = "store.lock", "building.tmp", "runs", "keep"
_DAMAGE = (OSError, ValueError, KeyError, TypeError)
_PIN_SECONDS = 7 * 24 * 3600  # A pin outlives its run's folder by this long, since the folder may only have moved.
_UNCORRECTED = (
    "The data in {} is used as it is, although mmsp has since corrected how it reads some rows. "
    "To preprocess it again, set dataset, and a tokenized_path that is not read-only."
)
_UNEQUAL = "rows that share a video or an image must be shrunk alike"
Watch = Callable[[Iterable[Chunk], str], Iterable[Chunk]]


class StoreFolder:
    """`run` is the `output_dir` of the run that opens builds, if any. `say` prints a message for the user."""

    def __init__(self, folder: Path, run: Path | None, say: Callable[[str], None]) -> None:
        self._folder, self._run, self._say = folder, run, say

    @property
    def _is_writable(self) -> bool:
        return os.access(self._folder, os.W_OK) and home_of(self._folder) == self._folder

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if (names := os.listdir(self._folder)) and not {_LOCK, MANIFEST} & set(names):
                problem = f"tokenized_path {self._folder} holds files that mmsp did not write"
                raise DataError(f"{problem}. Choose an empty folder.")
            with FileLock(self._folder / _LOCK) if self._is_writable else nullcontext():
                yield
        except OSError as error:
            reason = error.strerror or error
            raise DataError(f"Cannot write the preprocessed data to {self._folder}: {reason}.") from None

    def current(self, recipe: Recipe, evaluation: Sequence[str], workers: int, rebuild: bool, watch: Watch) -> Store:
        """Opens the current build, and first makes it if it is missing or outdated. Other processes wait meanwhile.

        `watch` gets the chunks of a new build and the reason for it, to show the progress.
        """
        before = stamp(str(self._folder / MANIFEST))
        with self._locked():
            can_build = bool(recipe.datasets) and self._is_writable
            store, reason = self._open_current(recipe, can_build)
            if store is not None and can_build:
                if store.manifest.get("revision", 0) < REVISION:
                    reason = "an earlier version of mmsp built it"
                elif store.manifest["evaluation"] != list(evaluation):
                    reason = reason or "eval_dataset changed"
                elif store.report["shortened"] and store.manifest.get("group_by_media", False) != recipe.group_by_media:
                    reason = reason or "group_by_media changed"
                elif rebuild and stamp(str(self._folder / MANIFEST)) == before:  # Otherwise another rank just did it.
                    reason = reason or "overwrite_cache is set"
            if store is not None and not reason:
                if store.manifest.get("revision", 0) < REVISION:
                    self._say(_UNCORRECTED.format(self._folder))
                return self._pinned(store)
            if not can_build:
                way = "Choose a folder that is not read-only" if recipe.datasets else "Set the key dataset"
                raise DataError(f"tokenized_path {self._folder} must be built, since {reason}. {way}.")
            with self._scratch() as scratch:
                chunks = watch(build_chunks(recipe, self._folder / MEDIA, workers), reason or "")
                if ceilings := write_build(scratch, self._folder / MEDIA, recipe, evaluation, chunks):
                    recipe = replace(recipe, ceilings=ceilings)
                    chunks = watch(build_chunks(recipe, self._folder / MEDIA, workers), _UNEQUAL)
                    write_build(scratch, self._folder / MEDIA, recipe, evaluation, chunks)
                self._replace_current(scratch, store)
            self._collect()
            return self._pinned(Store(self._folder))

    def resumed(self, recipe: Recipe, needed: Sequence[str], build: str | None) -> Store | None:
        """Opens the `build` that a run began with (None for format version 1), if it holds the `needed` datasets.

        Files that are missing do not matter until a step needs them. Rows whose files were replaced are read again.
        """
        if not (self._folder / _LOCK).exists() and not (self._folder / MANIFEST).exists():
            return None
        with self._locked():
            for folder, manifest in self._builds():
                if manifest["build"] == build or (build is None and manifest["version"] == 1):
                    with suppress(*_DAMAGE):
                        held = (store := Store(folder)).held(recipe)
                        if held is not None and set(needed) <= set(held):
                            break
            else:
                return None
            known = store.files.described
            if not (touched := [path for path in store.files.touched(recipe.unwatched) if known[path] and stamp(path)]):
                return self._pinned(store)
            if store.manifest["version"] == 1 or not self._is_writable:
                return None if any(map(store.files.has_changed, touched)) else self._pinned(store)
            recipe = replace(recipe, datasets=tuple(dataset for dataset in recipe.datasets if dataset.name in held))
            with self._scratch() as scratch:
                write_mended(scratch, store, recipe, touched)
                if not (folder := self._folder / EARLIER / read_manifest(scratch)["build"]).exists():
                    folder.parent.mkdir(exist_ok=True)
                    scratch.rename(folder)
            return self._pinned(Store(folder))

    def copy_out(self, build: str, target: Path) -> None:
        """Copies a build's files, without any media, into the new folder `target`."""
        with self._locked():
            folder = next(folder for folder, manifest in self._builds() if manifest["build"] == build)
            _copy_build(folder, target)

    def copy_in(self, copy: Path) -> None:
        """Takes back what `copy_out` wrote, as an earlier build."""
        with self._locked():
            (self._folder / MEDIA).mkdir(exist_ok=True)
            _copy_build(copy, self._folder / EARLIER / read_manifest(copy)["build"])

    def release(self, kept: Collection[str]) -> None:
        """Removes the run's pins from all builds except those in `kept`."""
        for pin in (self._folder / _PINS).glob(f"*.{digest(self._run)}"):
            if pin.stem not in kept:
                with suppress(OSError):
                    pin.unlink()

    def _open_current(self, recipe: Recipe, can_build: bool) -> tuple[Store | None, str | None]:
        if not (self._folder / MANIFEST).exists():
            return None, "there is no preprocessed data yet"
        try:
            store = Store(self._folder)
            return store, store.outdated(recipe, can_build)
        except _DAMAGE:
            return None, "the preprocessed data is damaged"

    def _builds(self) -> Iterator[tuple[Path, dict[str, Any]]]:
        for folder in (self._folder, *sorted((self._folder / EARLIER).glob("*"))):
            with suppress(*_DAMAGE):
                yield folder, read_manifest(folder)

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        scratch = self._folder / _BUILDING
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        (self._folder / MEDIA).mkdir(exist_ok=True)
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            if not any(self._builds()):
                shutil.rmtree(self._folder / MEDIA)

    def _pinned(self, store: Store) -> Store:
        if self._run and os.access(store.home, os.W_OK):
            (pins := store.home / _PINS).mkdir(exist_ok=True)
            (pins / f"{store.manifest['build']}.{digest(self._run)}").write_bytes(os.fsencode(self._run))
        return store

    def _is_pinned(self, build: str) -> bool:
        for pin in list((self._folder / _PINS).glob(f"{build}.*")):
            if (run := pin.read_bytes()) and not os.path.exists(run):
                pin.write_bytes(b"")
            elif not run and time.time() - pin.stat().st_mtime > _PIN_SECONDS:
                pin.unlink()
        return any((self._folder / _PINS).glob(f"{build}.*"))

    def _replace_current(self, scratch: Path, old: Store | None) -> None:
        new = read_manifest(scratch)
        if old is not None and old.manifest["build"] == new["build"] and self._is_pinned(new["build"]):
            (scratch / MANIFEST).replace(self._folder / MANIFEST)  # The rest is the same, and a run has it open.
            return
        if old is not None and old.manifest["build"] != new["build"]:
            (aside := self._folder / EARLIER / old.manifest["build"]).mkdir(parents=True, exist_ok=True)
            # The manifest is copied first and removed last, so a kill leaves them damaged at worst, never wrong.
            shutil.copyfile(self._folder / MANIFEST, aside / MANIFEST)
            for name in BUILD_FILES[:-1]:
                (self._folder / name).replace(aside / name)
            if _is_irreplaceable(old.manifest, new):
                (aside / _KEEP).touch()
                self._say(f"The old preprocessed data is kept in {aside}, since its datasets may be gone.")
        (self._folder / MANIFEST).unlink(missing_ok=True)
        for name in BUILD_FILES:
            (scratch / name).replace(self._folder / name)

    def _collect(self) -> None:
        """Removes the earlier builds, and then the media, that nothing needs."""
        for folder, manifest in list(self._builds())[1:]:
            if not (self._is_pinned(manifest["build"]) or (folder / _KEEP).exists()):
                shutil.rmtree(folder)
        if unused := set(os.listdir(self._folder / MEDIA)):
            with suppress(*_DAMAGE):  # A damaged build may need any of the files, so all stay.
                for folder, _ in list(self._builds()):
                    unused.difference_update(*sources_by_record(read_table(folder)))
                for name in unused:
                    (self._folder / MEDIA / name).unlink()


def _copy_build(folder: Path, target: Path) -> None:
    """The manifest comes last, so a copy that has one is complete."""
    if (target / MANIFEST).exists():
        return
    target.mkdir(parents=True, exist_ok=True)
    for name in BUILD_FILES:
        shutil.copyfile(folder / name, target / f"{name}.partial")
        (target / f"{name}.partial").replace(target / name)


def _is_irreplaceable(manifest: dict[str, Any], current: dict[str, Any]) -> bool:
    """Whether an old build could not be made again. Format 1 records neither its datasets' files nor its runs."""
    if manifest["version"] == 1:
        return True
    is_contained = set(manifest["identities"].values()) <= set(current["identities"].values())
    return not is_contained and not all(map(os.path.exists, manifest["sources"]))
