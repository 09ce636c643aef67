"""Finds the store of preprocessed rows that a config's datasets call for, and builds it if need be."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from mmsp.config.keys import DataKeys, MediaKeys
from mmsp.console import counted, say
from mmsp.data.datasets import RowNumbers, Rows, select_rows
from mmsp.data.skipping import Skips, downloads_folder, named_files
from mmsp.distributed.cores import usable_cores
from mmsp.errors import UserError, require_extra
from mmsp.progress import working
from mmsp_models.weights.digests import cache_home
from mmsp_models.weights.source import Source
from mmsp_processors.conversation import RowKind
from mmsp_processors.errors import DataError
from mmsp_processors.formats.catalogue import USUAL_COLUMNS, Dataset, find_dataset
from mmsp_processors.formats.readers import realise
from mmsp_processors.formats.rows import is_marked_undesirable
from mmsp_processors.media.description import MediaLimits
from mmsp_processors.media.pixels import Decoding
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.store.folder import StoreFolder
from mmsp_processors.store.reading import MANIFEST, REPORT, Store, read_manifest, stated_sizes
from mmsp_processors.store.recipe import Chunk, Recipe, digest
from mmsp_processors.store.survey import Surveys
from mmsp_processors.store.tables import read_table, sources_by_record
from mmsp_processors.text.encoder import EncodingSettings


def decoding(keys: MediaKeys) -> Decoding:
    if keys.video_backend == "decord":
        require_extra("decord", "decord", "video_backend decord")
    return Decoding(keys.video_backend, keys.decode_timeout)


def media_limits(keys: MediaKeys) -> MediaLimits:
    return MediaLimits(**keys.model_dump(include=set(MediaLimits.__annotations__)))


def describe_row(entry: dict[str, object]) -> str:
    return f"{entry['dataset']} row {entry['row']}: {entry['reason']}"


@dataclass(frozen=True)
class Preprocessor:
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
    home: Path | None = None  # For stores that the cache does not have yet, if they are not to stay there.

    def settings(self) -> EncodingSettings:
        stated = self.keys.model_dump(include=set(EncodingSettings.__annotations__))
        splits = self.kind == "text" and self.packs
        return EncodingSettings(self.kind, limits=media_limits(self.media), split_documents=splits, **stated)

    def dataset(self, name: str) -> Dataset:
        rows = None if name in self.keys.eval_dataset else self.streamed_rows
        return find_dataset(name, Path(self.keys.dataset_dir), self.source.cache_dir, rows)

    def recipe(self) -> Recipe:
        keys, media = self.keys, self.media
        names = dict.fromkeys(keys.dataset + keys.eval_dataset)
        datasets = tuple(map(self.dataset, names))
        how, media_dir = decoding(media), Path(keys.media_dir or keys.dataset_dir).resolve()
        reading = media_dir, keys.max_samples, media.allow_urls, how if media.check_media else None
        recipe = Recipe(
            datasets, self.source.tokenizer, self.rules, self.settings(), *reading, group_by_media=self.group_by_media
        )
        roots = [media_dir, *(root for dataset in datasets for root in recipe.parser(dataset, media_dir).locate.roots)]
        if keys.tokenized_path and keys.skip_media:
            with suppress(OSError, ValueError, KeyError):  # Opening the store says what is wrong with it.
                roots += map(Path, read_manifest(Path(keys.tokenized_path))["media_roots"])
        skipped = frozenset(path for name in keys.skip_media for path in named_files(name, roots))
        columns = frozenset(name.lower() for name in self.read_elsewhere)
        if self.kind == "question":
            columns |= {"id"}
        # Without a tokenized_path, each change of a key starts a new store, which must not download the files again.
        downloads = None if keys.tokenized_path else downloads_folder()
        recipe = replace(recipe, surveys=Surveys(is_training_data=self.is_held_out or bool(keys.val_size)))
        return replace(recipe, unwatched=skipped, only_rows=self.only_rows, read_elsewhere=columns, downloads=downloads)

    def _folder(self, recipe: Recipe) -> Path:
        if self.keys.tokenized_path:
            return Path(self.keys.tokenized_path).resolve()
        places = [[dataset.name, dataset.file_name] for dataset in recipe.datasets]
        parts: list[Any] = [places, recipe.max_samples, recipe.media_dir, asdict(recipe.settings), self.source.name]
        parts += [self.only_rows, list(self.read_elsewhere), self.is_held_out] if self.kind == "question" else []
        cached = (cache_home() / digest(parts)).resolve()
        return cached if self.home is None or cached.exists() else self.home.resolve() / cached.name

    def store(self, recipe: Recipe, run: Path | None = None, earlier: dict[str, Any] | None = None) -> Store:
        """`run` is the `output_dir` that will depend on it, and `earlier` the record of the run that is resumed."""
        keys, folder = self.keys, self._folder(recipe)
        recorded = earlier.get("store", {}) if earlier else {}
        for place in dict.fromkeys([folder, Path(recorded.get("folder", folder))]) if earlier else ():
            if (store := StoreFolder(place, run, say).resumed(recipe, keys.dataset, recorded.get("build"))) is not None:
                return store
        home = StoreFolder(folder, run, say)
        if copy := _find_copy(recorded, run):
            if _needs_cached_media(copy):
                self._current(home, recipe)  # It extracts or downloads them again.
            home.copy_in(copy)
            if (store := home.resumed(recipe, keys.dataset, recorded["build"])) is not None:
                return store
        return self._current(home, recipe)

    def _current(self, home: StoreFolder, recipe: Recipe) -> Store:
        keys = self.keys
        evaluation = [name for name in keys.eval_dataset if name not in keys.dataset]
        workers = keys.preprocessing_num_workers or min(32, usable_cores())
        with working("Preparing the data"):
            return home.current(recipe, evaluation, workers, keys.overwrite_cache, _with_progress)

    def stores(
        self, trains: bool, run: Path | None, earlier: dict[str, Any] | None
    ) -> tuple[Store, Store, dict[str, int]]:
        """The store to train on, the one to evaluate on, and each dataset's `num_samples`."""

        def opened(preprocessor: Preprocessor, earlier: dict[str, Any] | None) -> tuple[Store, Recipe]:
            recipe = preprocessor.recipe()
            store = preprocessor.store(recipe, run, earlier)
            if store.manifest["build"] != (earlier or {}).get("store", {}).get("build"):  # A run checks a build once.
                check_skipped(self.keys, store)
            return store, recipe

        keys, wanted = self.keys, set(self.keys.eval_dataset)
        is_stored = keys.tokenized_path and (trains or (Path(keys.tokenized_path) / MANIFEST).exists())
        # Such a store stands for the datasets to train on, which are not at hand to build it again with others added.
        is_alone = is_stored and not keys.dataset
        store, recipe = opened(self._with(eval_dataset=()) if is_alone else self, earlier)
        sizes = store.manifest["num_samples"] if is_alone else stated_sizes(recipe)
        if not wanted or not (is_alone or earlier) or wanted <= set(store.held(recipe) or ()):
            return store, store, sizes
        apart = self._with(dataset=(), tokenized_path=None)
        try:
            apart.recipe()
        except DataError:  # The evaluation data's files are gone too, and the store may hold it.
            if not wanted <= set(store.manifest["datasets"]):
                raise
            return store, store, sizes
        eval_store, recipe = opened(apart, None)
        return store, eval_store, sizes | stated_sizes(recipe)

    def for_questions(self, only: RowNumbers | None, limit: int | None) -> "Preprocessor":
        """Returns one that reads `only` these rows, or else those of `eval_dataset` or `dataset`, as questions.

        It takes at most `limit` rows of each dataset.
        """
        names = self.keys.eval_dataset or self.keys.dataset
        if only is not None:
            only = {name: rows[:limit] for name, rows in only.items()}
            names = tuple(only)
        reading = {"dataset": names, "eval_dataset": (), "tokenized_path": None, "max_samples": limit}
        own = self._with(**reading, val_size=0, mix_strategy="concat")
        streamed_rows = None if self.keys.eval_dataset else self.streamed_rows
        if streamed_rows and only:  # A resumed run may have read more than its keys now ask for.
            streamed_rows = 1 + max(map(max, only.values()))
        labels = USUAL_COLUMNS["kto_tag"] if self.kind == "verdict" else ()
        return replace(
            own,
            kind="question",
            only_rows=only,
            is_held_out=only is not None and not self.keys.eval_dataset,
            streamed_rows=streamed_rows,
            read_elsewhere=(*self.read_elsewhere, *labels),
        )

    def questions(self) -> Rows:
        """Returns the rows of a preprocessor that `for_questions` has made."""
        recipe = self.recipe()
        store = self.store(recipe)
        check_skipped(self.keys, store)
        drawn, _ = select_rows(self.keys, store, store, {} if self.only_rows else stated_sizes(recipe), 0)
        return replace(drawn, numbers=np.unique(drawn.numbers))

    def without_undesirable(self, questions: Rows) -> Rows:
        """Leaves out the questions whose answer KTO's label marks as bad, since that is nothing to score against."""
        if self.kind != "verdict":
            return questions
        is_kept = np.ones(len(questions), dtype=bool)
        store = questions.store
        for name, numbers in questions.by_dataset().items():
            dataset = self.dataset(name)
            bad = [number for number, row in dataset.rows_at(numbers) if is_marked_undesirable(dataset, realise(row))]
            records = store.numbers(name)
            is_kept &= ~np.isin(questions.numbers, records[np.isin(store.rows[records], bad)])
        if not is_kept.any():
            raise UserError("The KTO label of every row is false, so there is no answer to score against.")
        if not is_kept.all():
            say(f"Leaving out {counted(int((~is_kept).sum()), 'row')} whose KTO label is false.")
        return replace(questions, numbers=questions.numbers[is_kept])

    def count_beyond(self, names: Iterable[str], limit: int) -> int:
        """Returns how many rows of the named datasets come after the first `limit` of each."""
        return sum(1 for name in names for _ in islice(self.dataset(name).rows(), limit, None))

    def _with(self, **changes: Any) -> "Preprocessor":
        return replace(self, keys=self.keys.model_copy(update=changes))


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
    skips, names = Skips(keys, [store]), store.manifest["datasets"]
    if not (store.report["kept"] or store.report["skipped"]):
        raise UserError(f"The dataset {', '.join(names)} has no rows.")
    for name in dict.fromkeys(entry["dataset"] for entry in store.report["skipped"]):
        kept = len(np.unique(store.rows[store.numbers(name)]))
        bad = [entry for entry in store.report["skipped"] if entry["dataset"] == name]
        skipped = [entry for entry in bad if not (kept and skips.covers(entry))]
        if not kept or len(skipped) > keys.max_skipped_ratio * (kept + len(skipped)):
            among = f" of {name}" if len(names) > 1 else ""
            raise UserError(
                f"{'; '.join(map(describe_row, skipped[:3]))}. {len(skipped)} of {kept + len(skipped)} rows{among} are "
                f"bad, and max_skipped_ratio is {keys.max_skipped_ratio}. {store.folder / REPORT} lists them all."
            )
