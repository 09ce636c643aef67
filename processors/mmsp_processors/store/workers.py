"""Preprocesses the datasets in chunks of rows on several worker processes, in order and in bounded memory."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from mmsp_processors.errors import DataError
from mmsp_processors.formats.dataset import Dataset
from mmsp_processors.store.recipe import Chunk, Recipe
from mmsp_processors.store.survey import Undecided
from mmsp_processors.text.grounding import BoxStyle

_ROWS_PER_CHUNK = 128
_CHUNK_SIZE = 2**27  # A chunk ends once its rows have more characters and bytes than this.
_PENDING_PER_WORKER = 3
_inherited: dict[str, Any] = {}  # Each worker puts the recipe and the media folder here as it starts.


class _Task(NamedTuple):
    """Consecutive rows of one dataset."""

    dataset: int  # Its index in the recipe.
    first_row: int
    rows: list[Any]

    def run(self, recipe: Recipe, folder: Path) -> Chunk:
        return recipe.process(recipe.datasets[self.dataset], self.first_row, self.rows, folder)


def build_chunks(recipe: Recipe, folder: Path, workers: int) -> Iterator[Chunk]:
    """Yields the chunks of all datasets in order. `folder` takes the media that rows hold as bytes or URLs."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The workers already use all cores.
    _ = recipe.encoder  # A mistake in the template is raised once, here, and the workers inherit the rest.
    later_tasks = _tasks(recipe)
    first_tasks = list(islice(later_tasks, len(recipe.datasets) + 1))
    tasks = chain(first_tasks, later_tasks)
    is_small = len(first_tasks) <= len(recipe.datasets)
    if workers == 1 or is_small:
        for task in tasks:
            yield task.run(recipe, folder)
    else:
        yield from _Workers(recipe, folder, workers).run(tasks)


def _tasks(recipe: Recipe) -> Iterator[_Task]:
    for index, dataset in enumerate(recipe.datasets):
        task = None
        size = 0
        for number, row in _chosen_rows(recipe, dataset):
            if task:
                is_consecutive = number == task.first_row + len(task.rows)
                if not is_consecutive or len(task.rows) == _ROWS_PER_CHUNK or size > _CHUNK_SIZE:
                    yield task
                    task = None
            if not task:
                task = _Task(index, first_row=number, rows=[])
                size = 0
            task.rows.append(row)
            size += _size(row)
        if task:
            yield task


def _chosen_rows(recipe: Recipe, dataset: Dataset) -> Iterator[tuple[int, Any]]:
    """Yields (row number, row). As in LLaMA-Factory, `max_samples` cuts what `num_samples` drew from all rows."""
    if recipe.only_rows:
        return dataset.rows_at(recipe.only_rows[dataset.name])
    if not recipe.is_drawn(dataset):
        return islice(enumerate(dataset.rows()), recipe.max_samples)
    row_count = sum(1 for _ in dataset.rows())
    # The draw has a seed of its own, so that the store does not depend on the run's.
    shuffled = np.random.RandomState(0).permutation(row_count)
    return dataset.rows_at(shuffled[: recipe.max_samples].tolist())


def _size(value: Any) -> int:
    """Returns a row's size in characters and bytes. Recursion is safe, since the readers refuse deeply nested rows."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_size, value))
    return 0


class _Workers:
    """A pool of processes, with the tasks that it has been given and whose chunks are not yet taken."""

    def __init__(self, recipe: Recipe, folder: Path, count: int) -> None:
        self._recipe = recipe
        self._folder = folder
        self._most_pending = _PENDING_PER_WORKER * count
        self._pending: deque[tuple[_Task, Future[Chunk]]] = deque()
        # The workers are forked, since importing torch and transformers again would cost each of them seconds.
        context = multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(count, context, initializer=_start_worker, initargs=(recipe, folder))

    def run(self, tasks: Iterable[_Task]) -> Iterator[Chunk]:
        """Yields each task's chunk in order, and then ends the processes."""
        try:
            for task in tasks:
                self._pending.append((task, self._submit(task)))
                yield from self._finish_oldest(leave=self._most_pending)
            yield from self._finish_oldest(leave=0)
        except BrokenProcessPool:
            raise self._death_error() from None
        finally:
            self._pool.shutdown(cancel_futures=True)

    def _submit(self, task: _Task) -> Future[Chunk]:
        return self._pool.submit(_work, task, dict(self._recipe.surveys.styles))

    def _finish_oldest(self, leave: int) -> Iterator[Chunk]:
        """Yields the oldest chunks, until at most `leave` tasks are pending."""
        while len(self._pending) > leave:
            task, future = self._pending[0]
            if isinstance(future.exception(), Undecided):
                self._survey_and_resubmit(self._recipe.datasets[task.dataset])
                _, future = self._pending[0]
            yield future.result()
            self._pending.popleft()

    def _survey_and_resubmit(self, dataset: Dataset) -> None:
        """Surveys a dataset's boxes once for all workers, and repeats the tasks that had to give up without that."""
        self._recipe.surveys.dataset_style(self._recipe.parser(dataset, self._folder))
        for index, (task, future) in enumerate(list(self._pending)):
            if isinstance(future.exception(), Undecided):
                self._pending[index] = task, self._submit(task)

    def _death_error(self) -> DataError:
        oldest, _ = self._pending[0]
        last_row = oldest.first_row + len(self._pending) * _ROWS_PER_CHUNK
        rows = f"{self._recipe.datasets[oldest.dataset].name} rows {oldest.first_row} to {last_row}"
        advice = "It ran out of memory or met a damaged file. Lower preprocessing_num_workers, or check those rows."
        return DataError(f"A worker died while preprocessing {rows}. {advice}")


def _start_worker(recipe: Recipe, folder: Path) -> None:
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    recipe.surveys.may_read = False
    _inherited.update(recipe=recipe, folder=folder)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """Ends this worker when its parent dies. Otherwise it would wait forever, and hold the store's lock."""
    if parent := multiprocessing.parent_process():
        wait([parent.sentinel])
        os._exit(1)


def _work(task: _Task, styles: dict[str, BoxStyle]) -> Chunk:
    recipe = _inherited["recipe"]
    recipe.surveys.styles.update(styles)
    return task.run(recipe, _inherited["folder"])
