"""Preprocesses the datasets in chunks of rows on several worker processes, in order and in bounded memory."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmsp_processors.errors import DataError
from mmsp_processors.formats.catalogue import Dataset
from mmsp_processors.store.recipe import Chunk, Recipe
from mmsp_processors.store.survey import Undecided
from mmsp_processors.text.grounding import BoxStyle

_ROWS_PER_CHUNK, _CHUNK_SIZE = 128, 2**27
_Task = tuple[int, int, list[Any]]  # The dataset's place in the recipe, the first row's number, and the rows.
_inherited: dict[str, Any] = {}  # Filled in each worker as it starts.


def _chosen_rows(recipe: Recipe, dataset: Dataset) -> Iterator[tuple[int, Any]]:
    """Yields (row number, row). As in LLaMA-Factory, `max_samples` cuts what `num_samples` drew from all rows."""
    if recipe.only_rows:
        return dataset.rows_at(recipe.only_rows[dataset.name])
    if not recipe.is_drawn(dataset):
        return islice(enumerate(dataset.rows()), recipe.max_samples)
    # With a seed of its own, so that the store does not depend on the run's.
    shuffled = np.random.RandomState(0).permutation(sum(1 for _ in dataset.rows()))
    return dataset.rows_at(shuffled[: recipe.max_samples].tolist())


def _size(value: Any) -> int:
    """A row's size in characters and bytes. Recursion is safe, since the readers refuse deeply nested rows."""
    if isinstance(value, dict | list | tuple):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 0


def _tasks(recipe: Recipe) -> Iterator[_Task]:
    for place, dataset in enumerate(recipe.datasets):
        first, size, rows = 0, 0, list[Any]()
        for number, row in _chosen_rows(recipe, dataset):
            if rows and (number != first + len(rows) or len(rows) == _ROWS_PER_CHUNK or size > _CHUNK_SIZE):
                yield place, first, rows
                size, rows = 0, []
            first, size = first if rows else number, size + _size(row)
            rows.append(row)
        if rows:
            yield place, first, rows


def _start_worker(recipe: Recipe, folder: Path) -> None:
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    recipe.surveys.may_read = False
    _inherited.update(recipe=recipe, folder=folder)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """Otherwise a killed build's workers would wait forever, holding the store's lock."""
    if parent := multiprocessing.parent_process():
        wait([parent.sentinel])
        os._exit(1)


def _work(place: int, first: int, rows: list[Any], styles: dict[str, BoxStyle]) -> Chunk:
    recipe = _inherited["recipe"]
    recipe.surveys.styles.update(styles)
    return recipe.process(recipe.datasets[place], first, rows, _inherited["folder"])


def build_chunks(recipe: Recipe, folder: Path, workers: int) -> Iterator[Chunk]:
    """`folder` takes the media that rows hold as bytes or URLs."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The workers already use all cores.
    _ = recipe.encoder  # A mistake in the template is raised once, here, and the workers inherit the rest.
    tasks = _tasks(recipe)
    ahead = list(islice(tasks, len(recipe.datasets) + 1))
    if workers == 1 or len(ahead) <= len(recipe.datasets):
        for place, first, rows in chain(ahead, tasks):
            yield recipe.process(recipe.datasets[place], first, rows, folder)
        return
    # Forked, since importing torch and transformers again would cost each worker seconds.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (recipe, folder))
    pending: deque[tuple[_Task, Future[Chunk]]] = deque()

    def submit(task: _Task) -> Future[Chunk]:
        return pool.submit(_work, *task, dict(recipe.surveys.styles))

    def finish_oldest() -> Chunk:
        (place, _, _), future = pending[0]
        if isinstance(future.exception(), Undecided):
            recipe.surveys.dataset_style(recipe.parser(recipe.datasets[place], folder))
            for number, (task, waiting) in enumerate(list(pending)):
                if isinstance(waiting.exception(), Undecided):
                    pending[number] = task, submit(task)
        return pending[0][1].result()

    try:
        for task in chain(ahead, tasks, [None]):
            if task:
                pending.append((task, submit(task)))
            while len(pending) > (3 * workers if task else 0):
                yield finish_oldest()
                pending.popleft()
    except BrokenProcessPool:
        place, first, _ = pending[0][0]
        where = f"{recipe.datasets[place].name} rows {first} to {first + len(pending) * _ROWS_PER_CHUNK}"
        advice = "It ran out of memory or met a damaged file. Lower preprocessing_num_workers, or check those rows."
        raise DataError(f"A worker died while preprocessing {where}. {advice}") from None
    finally:
        pool.shutdown(cancel_futures=True)
