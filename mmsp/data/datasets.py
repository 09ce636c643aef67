"""Which of the stored rows a run trains on, and which it evaluates on: mixing, repeating and holding out."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mmsp.config.keys import DataKeys
from mmsp.errors import UserError
from mmsp_processors.samples.stream import Record
from mmsp_processors.store.reading import Store
from mmsp_processors.store.tables import Medium, media_by_record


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

    def by_dataset(self) -> dict[str, list[int]]:
        """Where the records stand in their datasets' files."""
        names, found = self.store.table["dataset"].take(self.numbers).to_numpy(), self.store.rows[self.numbers]
        return {name: np.unique(found[names == name]).tolist() for name in dict.fromkeys(names)}

    def media(self) -> Iterator[list[Medium]]:
        """Of each record."""
        return media_by_record(self.store.table.select(["media"]).take(self.numbers))

    def longest(self, share: bool) -> tuple[int, str]:
        """The tokens and the name of the longest row, with its prefix counted once if it is shared."""
        longest, lengths = (0, ""), self.lengths
        for row in np.argsort(-lengths, kind="stable").tolist():
            if lengths[row] <= longest[0]:
                break
            record = self[row]
            longest = max(longest, (record.shared_length if share else int(lengths[row]), record.name))
        return longest


def select_rows(keys: DataKeys, store: Store, eval_store: Store, sizes: dict[str, int], seed: int) -> tuple[Rows, Rows]:
    """Those to train on, and those to evaluate on. `sizes` holds each dataset's `num_samples`."""
    random = np.random.RandomState(seed)

    def numbers(store: Store, name: str) -> np.ndarray:
        if not len(found := store.numbers(name)):
            raise UserError(f"The dataset {name} has no usable rows.")
        if not (size := sizes.get(name)):
            return found
        return np.resize(random.permutation(found), size)[: store.manifest["max_samples"]]

    eval_names = keys.eval_dataset or (() if keys.dataset or keys.val_size else store.manifest["evaluation"])
    held_out = {*eval_names, *store.manifest["evaluation"]}
    names = keys.dataset or [name for name in store.manifest["datasets"] if name not in held_out]
    parts = [numbers(store, name) for name in names]
    evaluation = np.concatenate([np.empty(0, np.int64), *(numbers(eval_store, name) for name in eval_names)])
    training = np.concatenate([np.empty(0, np.int64), *parts])
    if keys.mix_strategy != "concat" and parts:
        training = _interleave(parts, keys.interleave_probs, keys.mix_strategy == "interleave_over", random)
    if keys.val_size:
        # By record, so that one which is listed several times is on one side only.
        distinct, size = np.unique(training), keys.val_size
        count = int(size) if size >= 1 else math.ceil(size * len(distinct))
        shuffled = random.permutation(distinct)
        if keys.val_by_media:
            # The records of a group move up to its first, and the last group that is begun is taken whole.
            groups = _media_groups(Rows(store, shuffled, names))
            shuffled, groups = shuffled[np.argsort(groups, kind="stable")], np.sort(groups)
            count = int(np.searchsorted(groups, groups[min(count, len(groups)) - 1], side="right"))
        evaluation = np.sort(shuffled[:count])
        training = training[~np.isin(training, evaluation)]
    return Rows(store, training, names), Rows(eval_store, evaluation, eval_names)


def _media_groups(rows: Rows) -> np.ndarray:
    """For each record, the first one that it is linked to by shared images or videos, directly or through others."""
    first: dict[str, int] = {}
    links = [(n, first.setdefault(medium.sources[0], n)) for n, media in enumerate(rows.media()) for medium in media]
    graph = coo_array((np.ones(len(links)), np.array(links, dtype=np.int64).reshape(-1, 2).T), (len(rows), len(rows)))
    _, labels = connected_components(graph, directed=False)
    return np.unique(labels, return_index=True)[1][labels]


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
    used_up = [at[length - 1] for at, length in zip(places, lengths, strict=True) if len(at) >= length]
    end = 1 + (max if over else min)(used_up)
    for at, part in zip(places, parts, strict=True):
        draws[at] = np.resize(part, len(at))
    return draws[:end]
