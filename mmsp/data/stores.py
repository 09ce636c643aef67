"""Finds the store of preprocessed rows that a config's datasets call for, and builds it if need be."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmsp.config.keys import DataKeys, MediaKeys
from mmsp.console import say
from mmsp.data.datasets import RowNumbers
from mmsp.data.encoding import encoding_settings
from mmsp.data.skipping import Skips, downloads_folder, named_files
from mmsp.distributed.cores import usable_cores
from mmsp.errors import UserError, require_extra
from mmsp.progress import working
from mmsp_models.weights.digests import cache_home
from mmsp_models.weights.source import Source
from mmsp_processors.conversation import RowKind
from mmsp_processors.errors import DataError
from mmsp_processors.formats.catalogue import Dataset, find_dataset
from mmsp_processors.media.pixels import Decoding
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.store.folder import StoreFolder
from mmsp_processors.store.migrations import has_checked_choices
from mmsp_processors.store.reading import MANIFEST, REPORT, Store, read_manifest, stated_sizes
from mmsp_processors.store.recipe import Chunk, Recipe, digest
from mmsp_processors.store.survey import Surveys
from mmsp_processors.store.tables import read_table, sources_by_record
from mmsp_processors.text.encoder import EncodingSettings

GENERATION_COLUMN = "generation_keys"  # It holds the keys of generation that a question states for itself.
_MOST_WORKERS = 32


def decoding(keys: MediaKeys) -> Decoding:
    if keys.video_backend == "decord":
        require_extra("decord", "decord", "video_backend decord")
    return Decoding(keys.video_backend, keys.decode_timeout)


def describe_row(entry: dict[str, object]) -> str:
    return f"{entry['dataset']} row {entry['row']}: {entry['reason']}"


class RunStores(NamedTuple):
    training: Store
    evaluation: Store  # Usually the same store.
    num_samples: dict[str, int]  # The datasets whose entry states that option.


@dataclass(frozen=True)
class Preprocessor:
    """Holds all that decides how a config's datasets become samples."""

    keys: DataKeys
    media: MediaKeys
    source: Source
    rules: VisionRules | None
    kind: RowKind
    packs: bool
    read_elsewhere: Sequence[str] = ()  # These columns need no notice that they are not read.
    only_rows: RowNumbers | None = None
    is_held_out: bool = False  # Whether `only_rows` were held out of the data to train on.
    streamed_rows: int | None = None  # If set, a hub's dataset for training is streamed, up to this many rows.
    group_by_media: bool = False
    # The model before mmsp wrote an earlier run's settings into its chat template. A store may have been made for that.
    unedited: Source | None = None
    for_teacher: bool = False  # Whether the rows are read as a teacher sees them.
    home: Path | None = None  # If set, a store that the cache does not have yet is built here.

    def settings(self) -> EncodingSettings:
        return encoding_settings(self.keys, self.media, self.kind, self.packs)

    def dataset(self, name: str) -> Dataset:
        keys = self.keys
        return find_dataset(
            name,
            Path(keys.dataset_dir),
            cache_dir=self.source.cache_dir,
            streamed_rows=None if name in keys.eval_dataset else self.streamed_rows,
            subtitles=keys.subtitles,
            recognises=keys.recognize_datasets,
        )

    def with_keys(self, **values: Any) -> "Preprocessor":
        return replace(self, keys=self.keys.with_values(values))

    def recipe(self) -> Recipe:
        keys = self.keys
        names = dict.fromkeys(keys.dataset + keys.eval_dataset)
        how_to_decode = decoding(self.media)
        read_elsewhere = {name.lower() for name in self.read_elsewhere}
        if self.kind == "question":
            read_elsewhere |= {"id", GENERATION_COLUMN}
        recipe = Recipe(
            datasets=tuple(self.dataset(name) for name in names),
            tokenizer=self.source.tokenizer,
            rules=self.rules,
            settings=self.settings(),
            media_dir=Path(keys.media_dir or keys.dataset_dir).resolve(),
            max_samples=keys.max_samples,
            allow_urls=self.media.allow_urls,
            check=how_to_decode if self.media.check_media else None,
            only_rows=self.only_rows,
            read_elsewhere=frozenset(read_elsewhere),
            # Without a tokenized_path, each change of a key starts a new store, which must not download again.
            downloads=None if keys.tokenized_path else downloads_folder(),
            group_by_media=self.group_by_media,
            checks_choices=keys.recognize_datasets,
            for_teacher=self.for_teacher,
            surveys=Surveys(is_training_data=self.is_held_out or bool(keys.val_size)),
        )
        return replace(recipe, unwatched=self._skipped_files(recipe))

    def _skipped_files(self, recipe: Recipe) -> frozenset[str]:
        """Returns every path that an entry of `skip_media` may stand for."""
        keys = self.keys
        roots = [recipe.media_dir]
        for dataset in recipe.datasets:
            roots += recipe.parser(dataset, recipe.media_dir).locate.roots
        if keys.tokenized_path and keys.skip_media:
            with suppress(OSError, ValueError, KeyError):  # Opening the store says what is wrong with it.
                roots += [Path(root) for root in read_manifest(Path(keys.tokenized_path))["media_roots"]]
        return frozenset(path for name in keys.skip_media for path in named_files(name, roots))

    def _folder(self, recipe: Recipe) -> Path:
        if self.keys.tokenized_path:
            return Path(self.keys.tokenized_path).resolve()
        places = [[dataset.name, dataset.file_name] for dataset in recipe.datasets]
        parts: list[Any] = [places, recipe.max_samples, recipe.media_dir, asdict(recipe.settings), self.source.name]
        if self.keys.subtitles:
            parts.append(self.keys.subtitles)
        if self.kind == "question":
            parts += [self.only_rows, list(self.read_elsewhere), self.is_held_out]
        if self.for_teacher:
            parts.append("for the teacher")
        cached = (cache_home() / digest(parts)).resolve()
        if self.home is None or cached.exists():
            return cached
        return self.home.resolve() / cached.name

    def store(self, recipe: Recipe, run: Path | None = None, earlier: dict[str, Any] | None = None) -> Store:
        """Opens the recipe's store, and builds it if need be.

        `run` is the `output_dir` that will depend on it, and `earlier` is the record of the run that is resumed.
        """
        store = self._resumed(recipe, run, earlier.get("store", {})) if earlier else None
        if store is None:
            store = self._current(StoreFolder(self._folder(recipe), run, say), recipe)
        return store

    def _resumed(self, recipe: Recipe, run: Path | None, recorded: dict[str, Any]) -> Store | None:
        """Opens the build that a run began with: where the keys put it, where it was, or from the run's own copy."""
        folder = self._folder(recipe)
        build = recorded.get("build")
        for place in dict.fromkeys([folder, Path(recorded.get("folder", folder))]):
            store = StoreFolder(place, run, say).resumed(recipe, self.keys.dataset, build)
            if store is not None:
                return store
        copy = _find_copy(recorded, run)
        if not copy:
            return None
        home = StoreFolder(folder, run, say)
        if _needs_cached_media(copy):
            self._current(home, recipe)  # It extracts or downloads them again.
        home.copy_in(copy)
        return home.resumed(recipe, self.keys.dataset, build)

    def _current(self, home: StoreFolder, recipe: Recipe) -> Store:
        keys = self.keys
        evaluation = [name for name in keys.eval_dataset if name not in keys.dataset]
        workers = keys.preprocessing_num_workers or min(_MOST_WORKERS, usable_cores())
        with working("Preparing the data"):
            return home.current(recipe, evaluation, workers, keys.overwrite_cache, _with_progress)

    def is_stored_unrecognised(self) -> bool:
        """Whether `tokenized_path` holds all these datasets, and was built without `recognize_datasets`."""
        if not self.keys.tokenized_path:
            return False
        folder = Path(self.keys.tokenized_path)
        with suppress(OSError, ValueError, KeyError, DataError):  # Opening the store says what is wrong with it.
            if has_checked_choices(read_manifest(folder)):
                return False
            recipe = self.with_keys(recognize_datasets=False).recipe()
            names = [dataset.name for dataset in recipe.datasets]
            return bool(names) and Store(folder).held(recipe) == names
        return False

    def _as_the_store_was_built(self) -> "Preprocessor":
        """Returns this preprocessor with the unedited tokenizer, if the store in `tokenized_path` was made so."""
        if not self.unedited:
            return self
        other = replace(self, source=self.unedited)
        with suppress(OSError, ValueError, KeyError):  # Opening the store says what is wrong with it.
            stored = read_manifest(Path(self.keys.tokenized_path or ""))["fingerprints"]
            if stored["tokenizer"] == other.recipe().fingerprints()["tokenizer"]:
                return other
        return self

    def standing_store(self) -> Store:
        """Opens the store in `tokenized_path` that stands for the datasets to train on. It is never built again."""
        alone = self.with_keys(eval_dataset=())._as_the_store_was_built()
        return alone.store(alone.recipe())

    def stores(self, trains: bool, run: Path | None, earlier: dict[str, Any] | None) -> RunStores:
        """Opens all that a run needs. The evaluation data gets a store of its own if the first one cannot take it."""
        keys = self.keys
        is_stored = keys.tokenized_path and (trains or (Path(keys.tokenized_path) / MANIFEST).exists())
        # Such a store stands for the datasets to train on, which are not at hand to build it again with others added.
        stands_alone = is_stored and not keys.dataset
        first = self.with_keys(eval_dataset=())._as_the_store_was_built() if stands_alone else self
        recipe = first.recipe()
        store = first.store(recipe, run, earlier)
        resumed_build = earlier.get("store", {}).get("build") if earlier else None
        if store.manifest["build"] != resumed_build:  # A run checks its build once, under the rule of that time.
            check_skipped(keys, store)
        sizes = store.manifest["num_samples"] if stands_alone else stated_sizes(recipe)

        wanted = set(keys.eval_dataset)
        may_lack_them = wanted and (stands_alone or earlier)
        if not may_lack_them or wanted <= set(store.held(recipe) or ()):
            return RunStores(store, store, sizes)
        second = self.with_keys(dataset=(), tokenized_path=None)
        try:
            eval_recipe = second.recipe()
        except DataError:  # The evaluation data's files are gone too, and the store may hold it.
            if not wanted <= set(store.manifest["datasets"]):
                raise
            return RunStores(store, store, sizes)
        eval_store = second.store(eval_recipe, run)
        check_skipped(keys, eval_store)
        return RunStores(store, eval_store, sizes | stated_sizes(eval_recipe))


def _find_copy(recorded: dict[str, Any], run: Path | None) -> Path | None:
    """Finds the copy of its build that a run keeps, in case the cache is lost. The run's folder may have moved."""
    if not (run and recorded.get("copy")):
        return None
    original = Path(recorded["copy"])
    moved = run / original.parent.name / original.name
    return next((copy for copy in (moved, original) if (copy / MANIFEST).exists()), None)


def _needs_cached_media(copy: Path) -> bool:
    """Whether a build's rows held media as bytes or as URLs, whose files are in the cache and not in its copy."""
    sources = set().union(*sources_by_record(read_table(copy)))
    downloads = downloads_folder()
    return any(not Path(source).is_absolute() or Path(source).parent == downloads for source in sources)


def _with_progress(chunks: Iterable[Chunk], reason: str) -> Iterator[Chunk]:
    with working(f"Preprocessing, since {reason}", unit="rows") as task:
        for chunk in chunks:
            task.advance(chunk.report.counts["kept"] + len(chunk.report.skipped))
            yield chunk


def check_skipped(keys: DataKeys, store: Store) -> None:
    """Holds each dataset to `max_skipped_ratio` by itself, so that a large one cannot hide a broken small one."""
    names = store.manifest["datasets"]
    if not (store.report["kept"] or store.report["skipped"]):
        raise UserError(f"The dataset {', '.join(names)} has no rows.")
    skips = Skips(keys, [store])
    for name in dict.fromkeys(entry["dataset"] for entry in store.report["skipped"]):
        kept = len(np.unique(store.rows[store.numbers(name)]))
        bad = [entry for entry in store.report["skipped"] if entry["dataset"] == name]
        if kept:
            bad = [entry for entry in bad if not skips.covers(entry)]
        total = kept + len(bad)
        if not kept or len(bad) > keys.max_skipped_ratio * total:
            first_by_reason: dict[str, dict[str, object]] = {}
            for entry in bad[:3]:
                first_by_reason.setdefault(entry["reason"], entry)
            examples = "; ".join(map(describe_row, first_by_reason.values()))
            among = f" of {name}" if len(names) > 1 else ""
            raise UserError(
                f"{examples}. {len(bad)} of {total} rows{among} are bad, and max_skipped_ratio is "
                f"{keys.max_skipped_ratio}. {store.folder / REPORT} lists them all."
            )
