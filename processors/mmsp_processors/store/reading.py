"""Opens one build of the store, a memory-mapped Arrow file of records, and says whether it is outdated."""

import json
from bisect import bisect_right
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from mmsp_processors.errors import DataError
from mmsp_processors.samples.stream import Record
from mmsp_processors.store.media_files import WatchedFiles
from mmsp_processors.store.recipe import Recipe, digest
from mmsp_processors.store.tables import RECORDS, from_batch, read_table

FORMAT_VERSION = 2
# Counts corrections to what rows become. It is no part of the fingerprints, so that a resumed run keeps its build.
REVISION = 3
MANIFEST, REPORT, WATCHED = "store.json", "report.json", "media_files.json"
BUILD_FILES = (RECORDS, REPORT, WATCHED, MANIFEST)
MEDIA, EARLIER = "media", "earlier"


def home_of(folder: Path) -> Path:
    """The `tokenized_path` that a build's folder is, or lies in."""
    return folder.parents[1] if folder.parent.name == EARLIER and (folder.parents[1] / MEDIA).is_dir() else folder


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = json.loads((folder / MANIFEST).read_bytes())
    if (version := manifest["version"]) > FORMAT_VERSION:
        problem = f"{folder} has format version {version}, and this mmsp reads up to {FORMAT_VERSION}"
        raise DataError(f"{problem}. Upgrade mmsp.")
    if version == 1:
        later: dict[str, Any] = {"evaluation": [], "media_roots": [], "num_samples": {}, "max_samples": None}
        return later | {"build": f"format-1-{digest(manifest)}"} | manifest
    return manifest


def stated_sizes(recipe: Recipe) -> dict[str, int]:
    return {dataset.name: dataset.num_samples for dataset in recipe.datasets if dataset.num_samples}


class Store:
    """A finished build. Its manifest is written last, so a folder without one holds none.

    It opens all its files at once, so it stays whole when a newer build takes its place.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.home, self.manifest = folder, home_of(folder), read_manifest(folder)
        self.report: dict[str, Any] = json.loads((folder / REPORT).read_bytes())
        self.files = WatchedFiles(json.loads((folder / WATCHED).read_bytes()))
        self.table = read_table(folder)
        self._batches = self.table.to_batches()
        self._starts = list(accumulate((batch.num_rows for batch in self._batches), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, number: int) -> Record:
        place = bisect_right(self._starts, number) - 1
        return from_batch(self._batches[place], number - self._starts[place], self.home / MEDIA)

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.table["length"].to_numpy()

    @cached_property
    def prefix_keys(self) -> np.ndarray:
        return self.table["opening"].to_numpy()

    @cached_property
    def rows(self) -> np.ndarray:
        return self.table["row"].to_numpy()

    @cached_property
    def highest_token(self) -> int:
        return pc.max(pc.list_flatten(self.table["text_ids"], recursive=True)).as_py() or 0

    def numbers(self, dataset: str) -> np.ndarray:
        return np.flatnonzero(pc.equal(self.table["dataset"], dataset).to_numpy())

    def _differing(self, recipe: Recipe) -> list[str]:
        return [name for name, value in recipe.fingerprints().items() if value != self.manifest["fingerprints"][name]]

    def held(self, recipe: Recipe) -> list[str] | None:
        """The recipe's datasets that are stored unchanged, media aside. None if the tokenizer or a setting differs."""
        differing, inputs = self._differing(recipe), self.manifest.get("inputs")
        if set(differing) - {"data"}:
            return None
        if inputs is None:  # Format version 1 knows only all of its datasets together.
            return [] if differing else [dataset.name for dataset in recipe.datasets]
        is_same = not differing and stated_sizes(recipe) == self.manifest["num_samples"]
        listed = [dataset for dataset in recipe.datasets if dataset.name in inputs]
        return [dataset.name for dataset in listed if is_same or recipe.digest_input(dataset) == inputs[dataset.name]]

    def outdated(self, recipe: Recipe, can_build: bool) -> str | None:
        """Why a new run cannot use this build, or None. A recipe without datasets accepts the stored ones."""
        for name in self._differing(recipe):
            if recipe.datasets or name != "data":
                return f"the {name} changed"
        if recipe.datasets and self.manifest["version"] > 1 and stated_sizes(recipe) != self.manifest["num_samples"]:
            return "num_samples changed"
        for path in self.files.touched(recipe.unwatched):
            if can_build or self.files.has_changed(path):  # After a rebuild, later starts need not read the file.
                return f"the media file {path} changed"
        return "check_media is set" if recipe.check and not self.manifest["checked"] else None
