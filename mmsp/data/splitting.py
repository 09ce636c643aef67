"""Chooses the records that `val_size` holds out, so that nothing they are about is also trained on."""

import hashlib
import math
from collections.abc import Hashable, Iterable, Iterator

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mmsp_processors.store.reading import Store
from mmsp_processors.store.tables import media_by_record

_MOST_EXCESS = 2  # Whole groups may hold out up to this many times `val_size`.
Traits = Iterable[Iterable[Hashable]]  # It lists for each record what that may have in common with others.


def choose_held_out(store: Store, shuffled: np.ndarray, count: int, by_path: bool) -> np.ndarray:
    """Returns about `count` of the `shuffled` record numbers, in whole groups.

    With `by_path`, records are linked by their media's paths alone, and groups of any size are taken.
    """
    if count >= len(shuffled):
        return shuffled[:count]
    traits = _paths(store, shuffled) if by_path else _contents(store, shuffled)
    groups = _groups(traits, len(shuffled))
    firsts, sizes = np.unique(groups, return_counts=True)
    most = math.inf if by_path else min(_MOST_EXCESS * count, len(shuffled) - 1)
    chosen = []
    taken = 0
    for first, size in zip(firsts.tolist(), sizes.tolist(), strict=True):
        if taken >= count:
            break
        if taken + size <= most:
            chosen.append(first)
            taken += size
    if not chosen:
        chosen = [firsts[sizes.argmin()]]
    return shuffled[np.isin(groups, chosen)]


def content_groups(store: Store, numbers: np.ndarray) -> list[int]:
    """Returns a number for each record, which is the same for all that share a video, an image or their text."""
    firsts = _groups(_contents(store, numbers), len(numbers))
    return np.unique(firsts, return_inverse=True)[1].tolist()


def _paths(store: Store, numbers: np.ndarray) -> Iterator[list[str]]:
    for media in media_by_record(store.table.select(["media"]).take(numbers)):
        yield [medium.sources[0] for medium in media]


def _contents(store: Store, numbers: np.ndarray) -> Iterator[list[Hashable]]:
    """Yields each record's row, and the content of its media files, or else of its text."""
    table = store.table.select(["dataset", "row", "media"]).take(numbers)
    rows = zip(table["dataset"].to_pylist(), table["row"].to_pylist(), strict=True)
    for number, row, media in zip(numbers.tolist(), rows, media_by_record(table), strict=True):
        paths = [path for medium in media for path in medium.sources]
        if paths:
            yield [row, *(_file_content(store, path) for path in paths)]
        else:
            yield [row, _text_content(store, number)]


def _file_content(store: Store, path: str) -> str:
    """The store's own files are named by their content, and it has a digest of each of the others."""
    described = store.files.described.get(path) or []
    return described[2] if len(described) > 2 else path


def _text_content(store: Store, number: int) -> bytes:
    streams = store.table["text_ids"][number].values.flatten()
    return hashlib.blake2b(streams.to_numpy().tobytes(), digest_size=16).digest()


def _groups(traits: Traits, count: int) -> np.ndarray:
    """Returns for each record the first one that it shares a trait with, directly or through others."""
    first: dict[Hashable, int] = {}
    links = []
    for place, of_record in enumerate(traits):
        for trait in of_record:
            links.append((place, first.setdefault(trait, place)))
    ends = np.array(links, dtype=np.int64).reshape(-1, 2).T
    graph = coo_array((np.ones(len(links)), ends), (count, count))
    _, labels = connected_components(graph, directed=False)
    return np.unique(labels, return_index=True)[1][labels]
