"""Preprocessed records on disk: a memory-mapped Arrow file with no decoded pixels, and what it was made from."""

import hashlib
import json
import os
import shutil
from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from filelock import FileLock

from mmsp_processors.building import build_chunks
from mmsp_processors.errors import DataError
from mmsp_processors.recipe import Chunk, Recipe
from mmsp_processors.report import Report
from mmsp_processors.stream import Record
from mmsp_processors.tables import SCHEMA, from_batch

FORMAT_VERSION = 1
MANIFEST, RECORDS, REPORT, LOCK = "store.json", "records.arrow", "report.json", "store.lock"
_BUILDING, _MEDIA, _CONSULTED = "building.tmp", "media", "media_files.json"


class Store:
    """A finished store. Its manifest is written last, so a folder without one holds none."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = json.loads((folder / MANIFEST).read_bytes())
        if (version := self.manifest["version"]) > FORMAT_VERSION:
            raise DataError(
                f"{folder} has format version {version}, and this mmsp reads up to {FORMAT_VERSION}. Upgrade it."
            )
        self.report: dict[str, Any] = json.loads((folder / REPORT).read_bytes())
        self._table = pa.ipc.open_file(pa.memory_map(str(folder / RECORDS))).read_all()
        self._batches = self._table.to_batches()
        self._starts = list(accumulate((batch.num_rows for batch in self._batches), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, number: int) -> Record:
        place = bisect_right(self._starts, number) - 1
        return from_batch(self._batches[place], number - self._starts[place], self.folder / _MEDIA)

    @cached_property
    def lengths(self) -> np.ndarray:
        return self._table["length"].to_numpy()

    @cached_property
    def openings(self) -> np.ndarray:
        return self._table["opening"].to_numpy()

    @cached_property
    def rows(self) -> np.ndarray:
        return self._table["row"].to_numpy()

    def numbers(self, dataset: str) -> np.ndarray:
        return np.flatnonzero(pc.equal(self._table["dataset"], dataset).to_numpy())

    def change(self, recipe: Recipe) -> str | None:
        """What is no longer as it was when the store was built. A recipe with no datasets takes the stored ones."""
        for name, fingerprint in recipe.fingerprints().items():
            if fingerprint != self.manifest["fingerprints"][name] and (recipe.datasets or name != "data"):
                return f"the {name}"
        watched = json.loads((self.folder / _CONSULTED).read_bytes())
        if any(_stamp(path) != stamp for path, stamp in watched.items() if path not in recipe.unwatched):
            return "the media"
        return "check_media" if recipe.check and not self.manifest["checked"] else None


def _stamp(path: str) -> list[int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns]


def open_store(
    folder: Path, recipe: Recipe, workers: int, rebuild: bool, watch: Callable[[Iterable[Chunk], str], Iterable[Chunk]]
) -> Store:
    """Builds the store unless it is there and current. Of several processes one builds, and the others wait for it.

    `watch` wraps the chunks of a build, and is told why there is one.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if (names := os.listdir(folder)) and not {LOCK, MANIFEST} & set(names):
            raise DataError(f"tokenized_path {folder} holds files that mmsp did not write. Choose an empty folder.")
        if not os.access(folder, os.W_OK):
            store, reason = _current(folder, recipe, rebuild=False)
            if store is None:
                raise DataError(f"tokenized_path {folder} is read-only and must be built, since {reason}.")
            return store
        before = _stamp(str(folder / MANIFEST))
        with FileLock(folder / LOCK):
            rebuild &= _stamp(str(folder / MANIFEST)) == before  # Otherwise another rank just did it.
            store, reason = _current(folder, recipe, rebuild and bool(recipe.datasets))
            if store is not None:
                return store
            if not recipe.datasets:
                raise DataError(f"tokenized_path {folder} must be built, since {reason}. Set dataset.")
            _build(folder, recipe, watch(build_chunks(recipe, folder / _BUILDING / _MEDIA, workers), reason))
            return Store(folder)
    except OSError as error:
        raise DataError(f"Cannot write the preprocessed data to {folder}: {error.strerror or error}.") from None


def _current(folder: Path, recipe: Recipe, rebuild: bool) -> tuple[Store | None, str]:
    if not (folder / MANIFEST).exists():
        return None, "there is no store yet"
    try:
        store = Store(folder)
        change = store.change(recipe)
    except (OSError, ValueError, KeyError):
        return None, "the store is damaged"
    return (None, f"{change} changed") if change else (None, "overwrite_cache is set") if rebuild else (store, "")


def _build(folder: Path, recipe: Recipe, chunks: Iterable[Chunk]) -> None:
    """The earlier store stays whole until the new one is."""
    scratch = folder / _BUILDING
    shutil.rmtree(scratch, ignore_errors=True)
    (scratch / _MEDIA).mkdir(parents=True)
    try:
        fingerprints, report, consulted, content = recipe.fingerprints(), Report(), set(), hashlib.sha256()
        with pa.ipc.new_file(str(scratch / RECORDS), SCHEMA) as writer:
            for chunk in chunks:
                if chunk.batch.num_rows:
                    writer.write_batch(chunk.batch)
                report.add(chunk.report)
                consulted |= chunk.consulted
                content.update(chunk.content)
        (scratch / REPORT).write_text(json.dumps(report.as_json(), indent=1))
        (scratch / _CONSULTED).write_text(json.dumps({path: _stamp(path) for path in sorted(consulted)}))
        manifest = {"version": FORMAT_VERSION, "fingerprints": fingerprints}
        manifest |= {"checked": recipe.check is not None, "content": content.hexdigest()}
        (scratch / MANIFEST).write_text(
            json.dumps(manifest | {"datasets": [d.name for d in recipe.datasets]}, indent=1)
        )
        (folder / MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(folder / _MEDIA, ignore_errors=True)
        for name in (_MEDIA, RECORDS, REPORT, _CONSULTED, MANIFEST):
            (scratch / name).replace(folder / name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
