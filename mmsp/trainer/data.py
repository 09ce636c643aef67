"""The config's datasets, through the store, as rows to train and to evaluate on."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from mmsp.config import Config
from mmsp.errors import UserError, require_extra
from mmsp.objectives.stages import choose_objective
from mmsp.trainer.cores import usable_cores
from mmsp_models.source import Source
from mmsp_processors.catalogue import find_dataset
from mmsp_processors.encoder import EncodingSettings
from mmsp_processors.media import MediaLimits
from mmsp_processors.pixels import Decoding
from mmsp_processors.recipe import Chunk, Recipe, digest
from mmsp_processors.store import REPORT, Store, open_store
from mmsp_processors.stream import Record
from mmsp_processors.vision import read_vision_rules


@dataclass(frozen=True, eq=False)
class Rows:
    """A selection of a store's records."""

    store: Store
    numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, row: int) -> Record:
        return self.store[int(self.numbers[row])]

    @property
    def lengths(self) -> np.ndarray:
        """The tokens of each row's streams together, before any are shared."""
        return self.store.lengths[self.numbers]

    @property
    def openings(self) -> list[str]:
        return self.store.openings[self.numbers].tolist()


def decoding(config: Config) -> Decoding:
    if config.video_backend == "decord":
        require_extra("decord", "decord", "video_backend decord")
    return Decoding(config.video_backend, config.decode_timeout)


def skipped_files(config: Config) -> frozenset[str]:
    roots = Path(config.media_dir or config.dataset_dir).resolve(), Path.cwd()
    return frozenset(os.path.abspath(root / name) for name in config.skip_media for root in roots)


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
    return Recipe(
        datasets,
        source.tokenizer,
        rules,
        settings,
        media_dir,
        config.max_samples,
        config.allow_urls,
        check,
        skipped_files(config),
    )


def preprocess(config: Config, recipe: Recipe) -> Store:
    if config.tokenized_path:
        folder = Path(config.tokenized_path)
    else:
        places = [[dataset.name, dataset.file_name] for dataset in recipe.datasets]
        name = digest(
            [places, recipe.max_samples, recipe.media_dir, asdict(recipe.settings), config.model_name_or_path]
        )
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mmsp" / name
    workers = config.preprocessing_num_workers or min(32, usable_cores())
    rebuild = config.overwrite_cache and not config.skip_media
    return open_store(folder.resolve(), recipe, workers, rebuild, _with_progress)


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
    skipped, kept = store.report["skipped"], store.report["kept"]
    if not kept or len(skipped) > config.max_skipped_ratio * (kept + len(skipped)):
        if not skipped:
            raise UserError(f"The dataset {', '.join(store.manifest['datasets'])} has no rows.")
        raise UserError(
            f"{'; '.join(map(describe_row, skipped[:3]))}. {len(skipped)} of {kept + len(skipped)} rows are bad, and "
            f"max_skipped_ratio is {config.max_skipped_ratio}. {store.folder / REPORT} lists them all."
        )


def load_rows(config: Config, source: Source) -> tuple[Rows, Rows]:
    """Those to train on, and those to evaluate on."""
    recipe = make_recipe(config, source)
    store = preprocess(config, recipe)
    check_skipped(config, store)
    random = np.random.RandomState(config.seed)
    sizes = {dataset.name: dataset.num_samples for dataset in recipe.datasets}

    def numbers(name: str) -> np.ndarray:
        if not len(found := store.numbers(name)):
            raise UserError(f"The dataset {name} has no usable rows.")
        return np.resize(random.permutation(found), size) if (size := sizes.get(name)) else found

    parts = [numbers(name) for name in config.dataset or ([] if recipe.datasets else store.manifest["datasets"])]
    evaluation = np.concatenate([np.empty(0, np.int64), *map(numbers, config.eval_dataset)])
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
        raise UserError(f"val_size {config.val_size} leaves no rows to train on.")
    return Rows(store, training), Rows(store, evaluation)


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
