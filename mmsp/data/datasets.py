"""Chooses the stored rows that a run trains on and those that it evaluates on, by mixing, repeating and holding out."""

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

RowNumbers = dict[str, list[int]]  # Places in the files of each dataset, counted from 0.


@dataclass(frozen=True, eq=False)
class Rows:
    """A selection of a store's records."""

    store: Store
    numbers: np.ndarray
    datasets: Sequence[str]  # The records come from these datasets.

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
        """Returns where the records stand in their datasets' files."""
        names = self.store.table["dataset"].take(self.numbers).to_numpy()
        places = self.store.rows[self.numbers]
        return {name: np.unique(places[names == name]).tolist() for name in dict.fromkeys(names)}

    def without_shortened(self) -> "Rows":
        """Returns the records that fit `cutoff_len` as they are."""
        reasons = self.store.table["shortened"].take(self.numbers).to_pylist()
        is_whole = np.array([not reason for reason in reasons], dtype=bool)
        return Rows(self.store, self.numbers[is_whole], self.datasets)

    def media(self) -> Iterator[list[Medium]]:
        """Yields the media of each record."""
        return media_by_record(self.store.table.select(["media"]).take(self.numbers))

    def longest(self, share: bool) -> tuple[int, str]:
        """Returns the tokens and the name of the longest row. With `share`, its prefix counts once."""
        lengths = self.lengths
        longest = (0, "")
        for row in np.argsort(-lengths, kind="stable").tolist():
            if lengths[row] <= longest[0]:  # Sharing only ever shortens a row.
                break
            record = self[row]
            tokens = record.shared_length if share else int(lengths[row])
            longest = max(longest, (tokens, record.name))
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

    stored_for_evaluation = store.manifest["evaluation"]
    eval_names = keys.eval_dataset
    if not (keys.eval_dataset or keys.dataset or keys.val_size):  # The store stands for the config that built it.
        eval_names = stored_for_evaluation
    only_evaluated = {*eval_names, *stored_for_evaluation}
    names = keys.dataset or [name for name in store.manifest["datasets"] if name not in only_evaluated]

    parts = [_draw(store, name, sizes.get(name), random) for name in names]
    evaluation = _joined([_draw(eval_store, name, sizes.get(name), random) for name in eval_names])
    if keys.mix_strategy == "concat" or not parts:
        training = _joined(parts)
    else:
        training = _interleave(parts, keys.interleave_probs, keys.mix_strategy == "interleave_over", random)
    if keys.val_size:
        evaluation = _hold_out(store, training, keys, held_out or {}, random, by_path)
        training = training[~np.isin(training, evaluation)]
    return Rows(store, training, names), Rows(eval_store, evaluation, eval_names)


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *parts])


def _draw(store: Store, name: str, num_samples: int | None, random: np.random.RandomState) -> np.ndarray:
    """Returns a dataset's records, or as many as its `num_samples` asks for, in which they may repeat."""
    records = store.numbers(name)
    if not len(records):
        raise UserError(f"The dataset {name} has no usable rows.")
    if not num_samples:
        return records
    return np.resize(random.permutation(records), num_samples)[: store.manifest["max_samples"]]


def _hold_out(
    store: Store, training: np.ndarray, keys: DataKeys, unseen: RowNumbers, random: np.random.RandomState, by_path: bool
) -> np.ndarray:
    """Returns the records that `val_size` stands for, in their stored order."""
    records = np.unique(training)  # A record that is listed several times is on one side only.
    is_new = ~np.isin(store.table["dataset"].take(records).to_numpy(), list(unseen))
    shuffled = random.permutation(records[is_new])
    if keys.val_size >= 1:  # The new datasets get their share of that many records.
        count = math.ceil(int(keys.val_size) * len(shuffled) / max(1, len(records)))
    else:
        count = math.ceil(keys.val_size * len(shuffled))
    chosen = choose_held_out(store, shuffled, count, by_path) if keys.val_by_media else shuffled[:count]
    evaluation = np.union1d(records_of(store, unseen), chosen)
    if unseen and not len(evaluation):
        raise UserError(
            "max_samples leaves out all rows that the model's run held out, so val_size would score rows that it was "
            "trained on. Raise max_samples, or set eval_dataset instead of val_size."
        )
    return evaluation


def records_of(store: Store, rows: RowNumbers) -> np.ndarray:
    """Returns the numbers of the records that were made from these rows."""
    parts = []
    for name, places in rows.items():
        records = store.numbers(name)
        parts.append(records[np.isin(store.rows[records], places)])
    return np.sort(_joined(parts))


def _interleave(
    parts: Sequence[np.ndarray], chances: Sequence[float], over: bool, random: np.random.RandomState
) -> np.ndarray:
    """Draws until the first dataset is used up, or with `over` until the last is. With no chances they take turns."""
    lengths = np.array([len(part) for part in parts])
    if not chances:
        rounds = lengths.max() if over else lengths.min()
        return np.stack([np.resize(part, rounds) for part in parts], axis=1).ravel()

    probabilities = np.array(chances) / sum(chances)
    datasets = np.empty(0, np.int64)  # Which dataset each draw is from.
    is_used_up = np.zeros(len(parts), dtype=bool)
    while not (is_used_up.all() if over else is_used_up.any()):
        datasets = np.append(datasets, random.choice(len(parts), lengths.sum(), p=probabilities))
        is_used_up = np.bincount(datasets, minlength=len(parts)) >= lengths

    records = np.empty_like(datasets)
    ends = []
    for number, part in enumerate(parts):
        places = np.flatnonzero(datasets == number)
        records[places] = np.resize(part, len(places))
        if is_used_up[number]:
            ends.append(places[len(part) - 1] + 1)
    return records[: max(ends) if over else min(ends)]
