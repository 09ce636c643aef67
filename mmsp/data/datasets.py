"""Which of the stored rows a run trains on, and which it evaluates on: mixing, repeating and holding out."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mmsp.config.keys import DataKeys
from mmsp.data.splitting import choose_held_out
from mmsp.errors import UserError
from mmsp_processors.samples.stream import Record
from mmsp_processors.store.reading import Store
from mmsp_processors.store.tables import Medium, media_by_record

RowNumbers = dict[str, list[int]]  # Places in the files of each dataset, from 0.


@dataclass(frozen=True, eq=False)
class Rows:
    """A selection of a store's records."""

    store: Store
    numbers: np.ndarray
    datasets: Sequence[str]  # Those that they come from.

    @classmethod
    def whole(cls, store: Store) -> "Rows":
        return cls(store, np.arange(len(store)), store.manifest["datasets"])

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

    def by_dataset(self) -> RowNumbers:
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


def select_rows(
    keys: DataKeys,
    store: Store,
    eval_store: Store,
    sizes: dict[str, int],
    seed: int,
    held_out: RowNumbers | None = None,
    by_path: bool = False,
) -> tuple[Rows, Rows]:
    """Returns the rows to train on, and those to evaluate on. `sizes` holds each dataset's `num_samples`.

    `held_out` has an entry for each dataset that the model was trained on before. `val_size` takes just the listed
    rows of those datasets, and divides only the others. `choose_held_out` explains `by_path`.
    """
    random = np.random.RandomState(seed)

    def numbers(store: Store, name: str) -> np.ndarray:
        if not len(found := store.numbers(name)):
            raise UserError(f"The dataset {name} has no usable rows.")
        if not (size := sizes.get(name)):
            return found
        return np.resize(random.permutation(found), size)[: store.manifest["max_samples"]]

    eval_names = keys.eval_dataset or (() if keys.dataset or keys.val_size else store.manifest["evaluation"])
    only_evaluated = {*eval_names, *store.manifest["evaluation"]}
    names = keys.dataset or [name for name in store.manifest["datasets"] if name not in only_evaluated]
    parts = [numbers(store, name) for name in names]
    evaluation = np.concatenate([np.empty(0, np.int64), *(numbers(eval_store, name) for name in eval_names)])
    training = np.concatenate([np.empty(0, np.int64), *parts])
    if keys.mix_strategy != "concat" and parts:
        training = _interleave(parts, keys.interleave_probs, keys.mix_strategy == "interleave_over", random)
    if keys.val_size:
        evaluation = _hold_out(store, training, keys, held_out or {}, random, by_path)
        training = training[~np.isin(training, evaluation)]
    return Rows(store, training, names), Rows(eval_store, evaluation, eval_names)


def _hold_out(
    store: Store, training: np.ndarray, keys: DataKeys, unseen: RowNumbers, random: np.random.RandomState, by_path: bool
) -> np.ndarray:
    """Returns the records that `val_size` stands for, in their stored order."""
    records = np.unique(training)  # A record that is listed several times is on one side only.
    is_new = ~np.isin(store.table["dataset"].take(records).to_numpy(), list(unseen))
    shuffled = random.permutation(records[is_new])
    if keys.val_size >= 1:
        count = math.ceil(int(keys.val_size) * len(shuffled) / max(1, len(records)))
    else:
        count = math.ceil(keys.val_size * len(shuffled))
    chosen = choose_held_out(store, shuffled, count, by_path) if keys.val_by_media else shuffled[:count]
    evaluation = np.union1d(_records_of(store, unseen), chosen)
    if unseen and not len(evaluation):
        raise UserError(
            "max_samples leaves out all rows that the model's run held out, so val_size would score rows that it was "
            "trained on. Raise max_samples, or set eval_dataset instead of val_size."
        )
    return evaluation


def _records_of(store: Store, rows: RowNumbers) -> np.ndarray:
    found = [np.empty(0, np.int64)]
    for name, numbers in rows.items():
        records = store.numbers(name)
        found.append(records[np.isin(store.rows[records], numbers)])
    return np.sort(np.concatenate(found))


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
