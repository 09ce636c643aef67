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
from mmsp_processors.store import migrations
from mmsp_processors.store.media_files import WatchedFiles
from mmsp_processors.store.recipe import Recipe
from mmsp_processors.store.tables import RECORDS, from_batch, read_table

FORMAT_VERSION = 2
MANIFEST = "store.json"
REPORT = "report.json"
WATCHED = "media_files.json"
BUILD_FILES = (RECORDS, REPORT, WATCHED, MANIFEST)  # They are written in this order.
MEDIA = "media"
EARLIER = "earlier"


def home_of(folder: Path) -> Path:
    """Returns the `tokenized_path` that a build's folder is, or lies in."""
    is_earlier_build = folder.parent.name == EARLIER and (folder.parents[1] / MEDIA).is_dir()
    return folder.parents[1] if is_earlier_build else folder


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = json.loads((folder / MANIFEST).read_bytes())
    if manifest["version"] > FORMAT_VERSION:
        problem = f"{folder} has format version {manifest['version']}, and this mmsp reads up to {FORMAT_VERSION}"
        raise DataError(f"{problem}. Upgrade mmsp.")
    return migrations.upgraded(manifest)


def stated_sizes(recipe: Recipe) -> dict[str, int]:
    """Returns the `num_samples` of each dataset whose entry states it."""
    return {dataset.name: dataset.num_samples for dataset in recipe.datasets if dataset.num_samples}


class Store:
    """A finished build. Its manifest is written last, so a folder without one holds none.

    It opens all its files at once, so it stays whole when a newer build takes its place.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.home = home_of(folder)
        self.manifest = read_manifest(folder)
        self.report: dict[str, Any] = json.loads((folder / REPORT).read_bytes())
        self.files = WatchedFiles(json.loads((folder / WATCHED).read_bytes()))
        self.table = read_table(folder)
        self._batches = self.table.to_batches()
        self._starts = list(accumulate((batch.num_rows for batch in self._batches), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, number: int) -> Record:
        batch = bisect_right(self._starts, number) - 1
        return from_batch(self._batches[batch], number - self._starts[batch], self.home / MEDIA)

    @cached_property
    def lengths(self) -> np.ndarray:
        """The tokens of each record's streams together."""
        return self.table["length"].to_numpy()

    @cached_property
    def prefix_keys(self) -> np.ndarray:
        return self.table["opening"].to_numpy()

    @cached_property
    def rows(self) -> np.ndarray:
        """The number of each record's row in its dataset's files."""
        return self.table["row"].to_numpy()

    @cached_property
    def has_label(self) -> np.ndarray:
        """Whether each question ends in a label."""
        streams = pc.list_flatten(self.table["supervised"])
        last_tokens = np.cumsum(pc.list_value_length(streams).to_numpy(), dtype=np.int64) - 1
        return pc.list_flatten(streams).take(last_tokens).to_numpy()

    @cached_property
    def highest_token(self) -> int:
        return pc.max(pc.list_flatten(self.table["text_ids"], recursive=True)).as_py() or 0

    def numbers(self, dataset: str) -> np.ndarray:
        """Returns the numbers of a dataset's records in this store."""
        return np.flatnonzero(pc.equal(self.table["dataset"], dataset).to_numpy())

    def held(self, recipe: Recipe) -> list[str] | None:
        """Returns the recipe's datasets that are stored unchanged, apart from their media.

        It returns None if the tokenizer or a setting differs.
        """
        differing = self._differing_fingerprints(recipe)
        if set(differing) - {"data"}:
            return None
        if migrations.is_format_1(self.manifest):
            return migrations.datasets_in_format_1(recipe, has_same_data=not differing)
        digests = self.manifest["inputs"]
        stored = [dataset for dataset in recipe.datasets if dataset.name in digests]
        if not differing and stated_sizes(recipe) == self.manifest["num_samples"]:
            return [dataset.name for dataset in stored]  # Their files need not be read.
        return [dataset.name for dataset in stored if recipe.digest_input(dataset) == digests[dataset.name]]

    def outdated(self, recipe: Recipe, can_build: bool) -> str | None:
        """Says why a new run cannot use this build, or None. A recipe without datasets accepts the stored ones."""
        for name in self._differing_fingerprints(recipe):
            if recipe.datasets or name != "data":
                return f"the {name} changed"
        knows_sizes = not migrations.is_format_1(self.manifest)
        if recipe.datasets and knows_sizes and stated_sizes(recipe) != self.manifest["num_samples"]:
            return "num_samples changed"
        for path in self.files.touched(recipe.unwatched):
            if can_build or self.files.has_changed(path):  # After a rebuild, later starts need not read the file.
                return f"the media file {path} changed"
        if recipe.check and not self.manifest["checked"]:
            return "check_media is set"
        return None

    def _differing_fingerprints(self, recipe: Recipe) -> list[str]:
        return [name for name, value in recipe.fingerprints().items() if value != self.manifest["fingerprints"][name]]
