"""Manages the builds in a `tokenized_path`: when to preprocess again, and which earlier builds to keep.

A build is the result of preprocessing once. A run pins the build that it uses with a file in `runs/`. A new build moves
the old one to `earlier/`, where it stays while it is pinned, or for good if its dataset files were gone by then. All
builds share `media/`, whose files are named by their content or their URL.
"""

import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from mmsp_processors.atomic import written_atomically
from mmsp_processors.errors import DataError
from mmsp_processors.formats import subtitle_files
from mmsp_processors.store import migrations
from mmsp_processors.store.media_files import stamp
from mmsp_processors.store.pins import Pins
from mmsp_processors.store.reading import BUILD_FILES, EARLIER, MANIFEST, MEDIA, Store, home_of, read_manifest
from mmsp_processors.store.recipe import Chunk, Recipe
from mmsp_processors.store.tables import read_table, sources_by_record
from mmsp_processors.store.workers import build_chunks
from mmsp_processors.store.writing import write_build, write_mended

_LOCK = "store.lock"
_SCRATCH = "building.tmp"
_KEEP = "keep"  # An earlier build with a file of this name is never removed.
_DAMAGE = (OSError, ValueError, KeyError, TypeError)  # Opening a damaged build raises one of these.
Watch = Callable[[Iterable[Chunk], str], Iterable[Chunk]]


class StoreFolder:
    """A `tokenized_path`. `run` is the `output_dir` of any run that opens its builds, and `say` prints for the user."""

    def __init__(self, folder: Path, run: Path | None, say: Callable[[str], None]) -> None:
        self._folder = folder
        self._media = folder / MEDIA
        self._pins = Pins(folder)
        self._run = run
        self._say = say

    def current(self, recipe: Recipe, evaluation: Sequence[str], workers: int, rebuild: bool, watch: Watch) -> Store:
        """Opens the current build, and first makes it if it is missing or outdated. Other processes wait meanwhile.

        `watch` gets the chunks of a new build and the reason for it, to show the progress.
        """
        stamp_before_lock = stamp(str(self._folder / MANIFEST))
        with self._locked():
            can_build = bool(recipe.datasets) and self._is_writable
            store, reason = self._open_current(recipe, can_build)
            if store is not None and can_build:
                is_just_built = stamp(str(self._folder / MANIFEST)) != stamp_before_lock  # Another rank has done it.
                reason = _reason_to_rebuild(store, reason, recipe, evaluation, rebuild and not is_just_built)
            if store is not None and not reason:
                if migrations.has_earlier_revision(store.manifest):
                    self._say(migrations.UNCORRECTED_NOTICE.format(self._folder))
                return self._pinned(store)
            if not can_build:
                advice = "Choose a folder that is not read-only" if recipe.datasets else "Set the key dataset"
                raise DataError(f"tokenized_path {self._folder} must be built, since {reason}. {advice}.")

            with self._scratch() as scratch:
                chunks = watch(build_chunks(recipe, self._media, workers), reason or "")
                ceilings = write_build(scratch, self._media, recipe, evaluation, chunks)
                if ceilings:
                    recipe = replace(recipe, ceilings=ceilings)
                    reason = "rows that share a video or an image must be shrunk alike"
                    chunks = watch(build_chunks(recipe, self._media, workers), reason)
                    write_build(scratch, self._media, recipe, evaluation, chunks)
                self._replace_current(scratch, store)
            self._remove_unused_builds()
            self._remove_unused_media()
            return self._pinned(Store(self._folder))

    def resumed(self, recipe: Recipe, needed: Sequence[str], build: str | None) -> Store | None:
        """Opens the `build` that a run began with (None for format version 1), if it holds the `needed` datasets.

        Files that are missing do not matter until a step needs them. Rows whose files were replaced are read again.
        """
        if not (self._folder / _LOCK).exists() and not (self._folder / MANIFEST).exists():
            return None
        with self._locked():
            store, held = self._find_build(recipe, needed, build)
            if store is None:
                return None
            files = store.files
            # A file that has appeared or disappeared has not been replaced.
            touched = [path for path in files.touched(recipe.unwatched) if files.described[path] and stamp(path)]
            if not touched:
                return self._pinned(store)
            if migrations.is_format_1(store.manifest) or not self._is_writable:  # Such a build cannot be mended.
                return None if any(map(files.has_changed, touched)) else self._pinned(store)
            held_datasets = tuple(dataset for dataset in recipe.datasets if dataset.name in held)
            return self._pinned(self._mend(store, replace(recipe, datasets=held_datasets), touched))

    def copy_out(self, build: str, target: Path) -> None:
        """Copies a build's files, without any media, into the new folder `target`."""
        with self._locked():
            folder = next(folder for folder, manifest in self._builds() if manifest["build"] == build)
            _copy_build(folder, target)

    def copy_in(self, copy: Path) -> None:
        """Takes back what `copy_out` wrote, as an earlier build."""
        with self._locked():
            self._media.mkdir(exist_ok=True)
            _copy_build(copy, self._folder / EARLIER / read_manifest(copy)["build"])

    def release(self, except_builds: Collection[str]) -> None:
        """Removes the run's pins from all builds except the given ones."""
        self._pins.release(self._run, except_builds)

    @property
    def _is_writable(self) -> bool:
        """Whether a build may be written here. The folder of an earlier build counts as read-only."""
        return os.access(self._folder, os.W_OK) and home_of(self._folder) == self._folder

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            names = os.listdir(self._folder)
            if names and _LOCK not in names and MANIFEST not in names:
                problem = f"tokenized_path {self._folder} holds files that mmsp did not write"
                raise DataError(f"{problem}. Choose an empty folder.")
            with FileLock(self._folder / _LOCK) if self._is_writable else nullcontext():
                yield
        except OSError as error:
            reason = error.strerror or error
            raise DataError(f"Cannot write the preprocessed data to {self._folder}: {reason}.") from None

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        """Yields an empty folder to write a build into. If the store still has no build after that, no media stay."""
        scratch = self._folder / _SCRATCH
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        self._media.mkdir(exist_ok=True)
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            if not any(self._builds()):
                shutil.rmtree(self._media)

    def _builds(self) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Yields the folder and the manifest of the current build, and then of each earlier one."""
        earlier = sorted((self._folder / EARLIER).glob("*"))
        for folder in (self._folder, *earlier):
            with suppress(*_DAMAGE):
                yield folder, read_manifest(folder)

    def _open_current(self, recipe: Recipe, can_build: bool) -> tuple[Store | None, str | None]:
        """Returns the current build if it opens, and the reason why it cannot be used, if there is one."""
        if not (self._folder / MANIFEST).exists():
            return None, "there is no preprocessed data yet"
        try:
            store = Store(self._folder)
            return store, store.outdated(recipe, can_build)
        except _DAMAGE:
            return None, "the preprocessed data is damaged"

    def _find_build(self, recipe: Recipe, needed: Sequence[str], build: str | None) -> tuple[Store | None, list[str]]:
        """Returns the build if it opens and holds the `needed` datasets, and all the recipe's datasets in it."""
        for folder, manifest in self._builds():
            if not migrations.is_recorded_build(manifest, build):
                continue
            with suppress(*_DAMAGE):
                store = Store(folder)
                held = store.held(recipe)
                if held is not None and set(needed) <= set(held):
                    return store, held
        return None, []

    def _mend(self, store: Store, recipe: Recipe, touched: Collection[str]) -> Store:
        """Adds an earlier build in which the rows with replaced files are read again, and opens it."""
        subtitles = [path for path in touched if path.lower().endswith(subtitle_files.SUFFIXES)]
        if changed := next(filter(store.files.has_changed, subtitles), None):
            self._say(f"Warning: {changed} has changed. The resumed run keeps the subtitles that it began with.")
        with self._scratch() as scratch:
            write_mended(scratch, store, recipe, touched)
            folder = self._folder / EARLIER / read_manifest(scratch)["build"]
            if not folder.exists():
                folder.parent.mkdir(exist_ok=True)
                scratch.rename(folder)
        return Store(folder)

    def _pinned(self, store: Store) -> Store:
        if self._run and os.access(store.home, os.W_OK):
            Pins(store.home).add(store.manifest["build"], self._run)
        return store

    def _replace_current(self, scratch: Path, old: Store | None) -> None:
        manifest = read_manifest(scratch)
        if old is not None:
            if old.manifest["build"] != manifest["build"]:
                self._set_current_aside(old.manifest, manifest)
            elif self._pins.is_pinned(manifest["build"]):
                (scratch / MANIFEST).replace(self._folder / MANIFEST)  # The rest is the same, and a run has it open.
                return
        (self._folder / MANIFEST).unlink(missing_ok=True)
        for name in BUILD_FILES:
            (scratch / name).replace(self._folder / name)

    def _set_current_aside(self, manifest: dict[str, Any], new_manifest: dict[str, Any]) -> None:
        aside = self._folder / EARLIER / manifest["build"]
        aside.mkdir(parents=True, exist_ok=True)
        # The manifest is copied first and removed last, so a kill leaves the two builds damaged at worst, never wrong.
        shutil.copyfile(self._folder / MANIFEST, aside / MANIFEST)
        for name in BUILD_FILES:
            if name != MANIFEST:
                (self._folder / name).replace(aside / name)
        if _is_irreplaceable(manifest, new_manifest):
            (aside / _KEEP).touch()
            self._say(f"The old preprocessed data is kept in {aside}, since its datasets may be gone.")

    def _remove_unused_builds(self) -> None:
        _, *earlier = self._builds()
        for folder, manifest in earlier:
            if not self._pins.is_pinned(manifest["build"]) and not (folder / _KEEP).exists():
                shutil.rmtree(folder)

    def _remove_unused_media(self) -> None:
        unused = set(os.listdir(self._media))
        if not unused:
            return
        with suppress(*_DAMAGE):  # A damaged build may need any of the files, so all stay.
            for folder, _ in list(self._builds()):
                for sources in sources_by_record(read_table(folder)):
                    unused.difference_update(sources)
            for name in unused:
                (self._media / name).unlink()


def _reason_to_rebuild(
    store: Store, outdated: str | None, recipe: Recipe, evaluation: Sequence[str], overwrites: bool
) -> str | None:
    """Says why a run that can build does so. Beside being `outdated`, a build may be usable and yet not the best."""
    if migrations.has_earlier_revision(store.manifest):
        return "an earlier version of mmsp built it"
    if outdated:
        return outdated
    if store.manifest["evaluation"] != list(evaluation):
        return "eval_dataset changed"
    if store.report["shortened"] and migrations.is_grouped_by_media(store.manifest) != recipe.group_by_media:
        return "group_by_media changed"
    if migrations.has_checked_choices(store.manifest) != recipe.checks_choices:
        return "recognize_datasets changed"
    return "overwrite_cache is set" if overwrites else None


def _copy_build(folder: Path, target: Path) -> None:
    """Copies a build unless it is there already. The manifest comes last, so a copy that has one is complete."""
    if (target / MANIFEST).exists():
        return
    target.mkdir(parents=True, exist_ok=True)
    for name in BUILD_FILES:
        with written_atomically(target / name) as temporary:
            shutil.copyfile(folder / name, temporary)


def _is_irreplaceable(manifest: dict[str, Any], new_manifest: dict[str, Any]) -> bool:
    """Whether an old build has data that the new one lacks, and that could not be preprocessed again."""
    if migrations.is_format_1(manifest):
        return True
    is_contained = set(manifest["identities"].values()) <= set(new_manifest["identities"].values())
    return not is_contained and not all(map(os.path.exists, manifest["sources"]))
