"""The config's datasets, through the store, as rows to train and to evaluate on."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from mmsp.command import say
from mmsp.config import Config
from mmsp.data.skipping import Skips, named_files
from mmsp.distributed.cores import usable_cores
from mmsp.errors import UserError, require_extra
from mmsp.objectives.stages import choose_objective
from mmsp_models.weights.digests import cache_home
from mmsp_models.weights.source import Source
from mmsp_processors.errors import DataError
from mmsp_processors.formats.catalogue import find_dataset
from mmsp_processors.media.description import MediaLimits
from mmsp_processors.media.pixels import Decoding
from mmsp_processors.media.rules import read_vision_rules
from mmsp_processors.samples.stream import Record
from mmsp_processors.store.folder import StoreFolder
from mmsp_processors.store.reading import MANIFEST, REPORT, Store, read_manifest, stated_sizes
from mmsp_processors.store.recipe import Chunk, Recipe, digest
from mmsp_processors.text.encoder import EncodingSettings


@dataclass(frozen=True, eq=False)
class Rows:
    """A selection of a store's records."""

    store: Store
    numbers: np.ndarray
    datasets: Sequence[str]  # Those that they come from.

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, row: int) -> Record:
        return self.store[int(self.numbers[row])]

    @property
    def lengths(self) -> np.ndarray:
        """The tokens of each row's streams together, before any are shared."""
        return self.store.lengths[self.numbers]

    @property
    def prefix_keys(self) -> list[str]:
        return self.store.prefix_keys[self.numbers].tolist()


def decoding(config: Config) -> Decoding:
    if config.video_backend == "decord":
        require_extra("decord", "decord", "video_backend decord")
    return Decoding(config.video_backend, config.decode_timeout)


def make_recipe(config: Config, source: Source) -> Recipe:
    limits = MediaLimits(**config.model_dump(include=set(MediaLimits.__annotations__)))
    keys = config.model_dump(include=set(EncodingSettings.__annotations__))
    kind = choose_objective(config).kind
    settings = EncodingSettings(kind, limits=limits, split_documents=kind == "text" and config.packs, **keys)
    names = dict.fromkeys(config.dataset + config.eval_dataset)
    datasets = tuple(find_dataset(name, Path(config.dataset_dir)) for name in names)
    rules, how = read_vision_rules(source.folder, source.config), decoding(config)
    media_dir = Path(config.media_dir or config.dataset_dir).resolve()
    check = how if config.check_media else None
    recipe = Recipe(
        datasets, source.tokenizer, rules, settings, media_dir, config.max_samples, config.allow_urls, check
    )
    roots = [media_dir, *(root for dataset in datasets for root in recipe.parser(dataset, media_dir).locate.roots)]
    if config.tokenized_path and config.skip_media:
        with suppress(OSError, ValueError, KeyError):  # Opening the store says what is wrong with it.
            roots += map(Path, read_manifest(Path(config.tokenized_path))["media_roots"])
    return replace(recipe, unwatched=frozenset(path for name in config.skip_media for path in named_files(name, roots)))


def _store_path(config: Config, recipe: Recipe) -> Path:
    if config.tokenized_path:
        return Path(config.tokenized_path).resolve()
    places = [[dataset.name, dataset.file_name] for dataset in recipe.datasets]
    name = digest([places, recipe.max_samples, recipe.media_dir, asdict(recipe.settings), config.model_name_or_path])
    return (cache_home() / name).resolve()


def preprocess(config: Config, recipe: Recipe, run: Path | None = None, earlier: dict[str, Any] | None = None) -> Store:
    """`run` is the `output_dir` that will depend on the store, and `earlier` the record of the run that it resumes."""
    folder = _store_path(config, recipe)
    if earlier:
        recorded = earlier.get("store", {})
        for place in dict.fromkeys([folder, Path(recorded.get("folder", folder))]):
            if (
                store := StoreFolder(place, run, say).resumed(recipe, config.dataset, recorded.get("build"))
            ) is not None:
                return store
    evaluation = [name for name in config.eval_dataset if name not in config.dataset]
    workers = config.preprocessing_num_workers or min(32, usable_cores())
    return StoreFolder(folder, run, say).current(recipe, evaluation, workers, config.overwrite_cache, _with_progress)


def _with_progress(chunks: Iterable[Chunk], reason: str) -> Iterator[Chunk]:
    console = Console(stderr=True)
    columns = (
        TextColumn(f"Preprocessing, since {reason}"),
        BarColumn(),
        TextColumn("{task.completed:,} rows"),
        TimeElapsedColumn(),
    )
    if not console.is_terminal:
        yield from chunks
        return
    # No thread of its own refreshes it, since the workers are forked.
    with Progress(*columns, console=console, auto_refresh=False) as bar:
        task = bar.add_task("", total=None)
        for chunk in chunks:
            bar.update(task, advance=chunk.report.counts["kept"] + len(chunk.report.skipped), refresh=True)
            yield chunk


def describe_row(entry: dict[str, object]) -> str:
    return f"{entry['dataset']} row {entry['row']}: {entry['reason']}"


def check_skipped(config: Config, store: Store) -> None:
    skips, kept = Skips(config, [store]), store.report["kept"]
    skipped = [entry for entry in store.report["skipped"] if not (kept and skips.covers(entry))]
    if not kept or len(skipped) > config.max_skipped_ratio * (kept + len(skipped)):
        if not skipped:
            raise UserError(f"The dataset {', '.join(store.manifest['datasets'])} has no rows.")
        raise UserError(
            f"{'; '.join(map(describe_row, skipped[:3]))}. {len(skipped)} of {kept + len(skipped)} rows are bad, and "
            f"max_skipped_ratio is {config.max_skipped_ratio}. {store.folder / REPORT} lists them all."
        )


def _open_stores(
    config: Config, source: Source, run: Path | None, earlier: dict[str, Any] | None
) -> tuple[Store, Store, dict[str, int]]:
    """The store to train on, the one to evaluate on, and each dataset's `num_samples`."""

    def opened(config: Config, earlier: dict[str, Any] | None) -> tuple[Store, Recipe]:
        recipe = make_recipe(config, source)
        check_skipped(config, store := preprocess(config, recipe, run, earlier))
        return store, recipe

    is_stored = config.tokenized_path and (config.do_train or (Path(config.tokenized_path) / MANIFEST).exists())
    # Such a store stands for the datasets to train on, which are not at hand to build it again with others added.
    is_alone = is_stored and not config.dataset
    store, recipe = opened(config.model_copy(update={"eval_dataset": ()}) if is_alone else config, earlier)
    sizes = store.manifest["num_samples"] if is_alone else stated_sizes(recipe)
    if (
        not config.eval_dataset
        or not (is_alone or earlier)
        or set(config.eval_dataset) <= set(store.held(recipe) or ())
    ):
        return store, store, sizes
    apart = config.model_copy(update={"dataset": (), "tokenized_path": None})
    try:
        make_recipe(apart, source)
    except DataError:  # The evaluation data's files are gone too, and the store may hold it.
        if not set(config.eval_dataset) <= set(store.manifest["datasets"]):
            raise
        return store, store, sizes
    eval_store, recipe = opened(apart, None)
    return store, eval_store, sizes | stated_sizes(recipe)


def load_rows(
    config: Config, source: Source, run: Path | None = None, earlier: dict[str, Any] | None = None
) -> tuple[Rows, Rows]:
    """Those to train on, and those to evaluate on. See `preprocess` for `run` and `earlier`."""
    store, eval_store, sizes = _open_stores(config, source, run, earlier)
    random = np.random.RandomState(config.seed)

    def numbers(store: Store, name: str) -> np.ndarray:
        if not len(found := store.numbers(name)):
            raise UserError(f"The dataset {name} has no usable rows.")
        if not (size := sizes.get(name)):
            return found
        return np.resize(random.permutation(found), size)[: store.manifest["max_samples"]]

    eval_names = config.eval_dataset or (() if config.dataset or config.val_size else store.manifest["evaluation"])
    held_out = {*eval_names, *store.manifest["evaluation"]}
    names = config.dataset or [name for name in store.manifest["datasets"] if name not in held_out]
    parts = [numbers(store, name) for name in names]
    evaluation = np.concatenate([np.empty(0, np.int64), *(numbers(eval_store, name) for name in eval_names)])
    training = np.concatenate([np.empty(0, np.int64), *parts])
    if config.mix_strategy != "concat" and parts:
        training = _interleave(parts, config.interleave_probs, config.mix_strategy == "interleave_over", random)
    if config.val_size:
        # By record, so that one which is listed several times is on one side only.
        distinct, size = np.unique(training), config.val_size
        evaluation = np.sort(
            random.permutation(distinct)[: int(size) if size >= 1 else math.ceil(size * len(distinct))]
        )
        training = training[~np.isin(training, evaluation)]
    if config.do_train and not len(training):
        cause = f"val_size {config.val_size} leaves" if parts else f"{store.home} holds, beside evaluation data,"
        raise UserError(f"{cause} no rows to train on.")
    return Rows(store, training, names), Rows(eval_store, evaluation, eval_names)


def _interleave(
    parts: Sequence[np.ndarray], chances: Sequence[float], over: bool, random: np.random.RandomState
) -> np.ndarray:
    """Draws until the first dataset is used up, or with `over` until the last is. With no chances they take turns."""
    lengths = [len(part) for part in parts]
    if not chances:
        return np.stack([np.resize(part, max(lengths) if over else min(lengths)) for part in parts], axis=1).ravel()
    draws = np.empty(0, np.int64)
    while not (all if over else any)(np.bincount(draws, minlength=len(parts)) >= lengths):
        draws = np.append(draws, random.choice(len(parts), sum(lengths), p=np.array(chances) / sum(chances)))
    places = [np.flatnonzero(draws == number) for number in range(len(parts))]
    end = 1 + (max if over else min)(
        at[length - 1] for at, length in zip(places, lengths, strict=True) if len(at) >= length
    )
    for at, part in zip(places, parts, strict=True):
        draws[at] = np.resize(part, len(at))
    return draws[:end]
