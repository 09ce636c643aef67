"""Knows which datasets a model was trained on, and which of their rows it has never seen.

A dataset is known by its content, so it may be renamed, extended or shuffled. Its entry in the model's record has the
digests of a few trained rows, and any dataset that holds one of those counts as trained on.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from mmsp.checkpoints.format import MANIFEST
from mmsp.checkpoints.migrations import has_model_record, listed_held_out
from mmsp.checkpoints.model_record import HeldOut, ModelRecord
from mmsp.checkpoints.output_dir import HELD_OUT_FILE, read_run
from mmsp.commands.results.finding import Found
from mmsp.config.keys import ModelKeys
from mmsp.data.datasets import RowNumbers, Rows
from mmsp.data.stores import Preprocessor
from mmsp.errors import UserError
from mmsp.progress import working
from mmsp_models.weights.digests import remembered
from mmsp_processors.errors import DataError, RowError
from mmsp_processors.formats.catalogue import Dataset, find_dataset, read_entries
from mmsp_processors.formats.readers import realise
from mmsp_processors.store.recipe import digest

Entries = dict[str, HeldOut]  # The key is a digest of the dataset's name.
_SAMPLED_ROWS = 64


def _digest_each(rows: Iterable[Any]) -> Iterator[str]:
    for row in rows:
        with suppress(RowError):  # A bad row is neither trained on nor held out.
            yield digest(realise(row))


def _digest_rows(dataset: Dataset, numbers: Sequence[int]) -> list[str]:
    """Returns a digest of each of these rows. A dataset is read for that once, and not again at each restart."""

    def read() -> str:
        rows = (row for _, row in dataset.rows_at(numbers))
        return json.dumps(list(_digest_each(rows)))

    return json.loads(remembered("rows", digest([dataset.stamp(), list(numbers)]), read))


def _describe(dataset: Dataset, trained: Sequence[int], held_out: list[int]) -> HeldOut:
    places = np.linspace(0, len(trained) - 1, min(_SAMPLED_ROWS, len(trained)), dtype=int)
    sampled = [trained[place] for place in places]
    content = digest(_digest_rows(dataset, held_out)) if held_out else None
    return HeldOut(rows=held_out, digest=content, trained_digests=_digest_rows(dataset, sampled))


def _has_held_out_rows(dataset: Dataset, entry: HeldOut) -> bool:
    """Returns whether the rows that the entry holds out are still in their places in this dataset."""
    if not entry.trained_digests and not entry.digest:  # Only the dataset's name is known.
        return True
    return entry.digest == digest(_digest_rows(dataset, entry.rows))


def _has_trained_row(dataset: Dataset, entry: HeldOut, max_samples: int | None) -> bool:
    def search() -> str:
        with working(f"Looking for rows in {dataset.name} that the model was trained on"):
            digests = _digest_each(islice(dataset.rows(), max_samples))
            return "no" if set(entry.trained_digests).isdisjoint(digests) else "yes"

    key = digest([dataset.stamp(), max_samples, entry.trained_digests])
    return remembered("trained_rows", key, search) == "yes"


def _matching(entries: Entries, name: str, preprocessor: Preprocessor) -> Entries:
    """Returns the entries that are about the dataset of this name."""
    dataset = preprocessor.dataset(name)
    limit = None if dataset.num_samples else preprocessor.keys.max_samples
    matching = {}
    for key, entry in entries.items():
        if entry.trained_digests:
            is_same = _has_trained_row(dataset, entry, limit)
        else:
            is_same = key == digest(name)
        if is_same:
            matching[key] = entry
    return matching


def _unseen(entries: Entries, names: Iterable[str], preprocessor: Preprocessor) -> RowNumbers:
    """Returns the never trained rows of each named dataset that the entries know, which may be none."""
    unseen = {}
    for name in names:
        dataset = preprocessor.dataset(name)
        held_out = [
            set(entry.rows) if _has_held_out_rows(dataset, entry) else set()
            for entry in _matching(entries, name, preprocessor).values()
        ]
        if held_out:
            unseen[name] = sorted(set.intersection(*held_out))
    return unseen


def describe_held_out(start: Found, preprocessor: Preprocessor, training: Rows, held_out: RowNumbers) -> Entries:
    """Returns the entries of a model that starts from `start`. A row is held out only if every stage held it out."""
    entries = dict(recorded_held_out(start))
    at_hand = preprocessor.keys.dataset  # A run on `tokenized_path` alone has no dataset's files.
    unseen = _unseen(entries, at_hand, preprocessor)
    for name, trained in training.by_dataset().items():
        rows = held_out.get(name, [])
        if name in unseen:
            rows = sorted(set(rows) & set(unseen[name]))
        key = digest(name)
        if key in entries:  # It may have been another dataset of the same name, which stays known by its content.
            entries[digest([key, entries[key].trained_digests])] = entries[key]
        entries[key] = _describe(preprocessor.dataset(name), trained, rows) if name in at_hand else HeldOut(rows=rows)
    return entries


def recorded_held_out(found: Found) -> Entries:
    """Returns an entry for each dataset that the model, or one that it started from, was trained on."""
    if found.record and found.record.held_out:
        return found.record.held_out
    return _of_earlier_release(found.folder, visited=())


def _of_earlier_release(folder: Path, visited: tuple[Path, ...]) -> Entries:
    """Reads the entries from what a run of release 0.1 wrote: its config, and its list of held-out rows."""
    run = read_run(folder)
    if not run or not run["config"]["do_train"] or folder.resolve() in visited:
        return {}
    if has_model_record(run):
        return ModelRecord.model_validate(run["model"]).held_out
    config = run["config"]
    run_folder = folder.parent if (folder / MANIFEST).exists() else folder
    held_out = listed_held_out(run, run_folder / HELD_OUT_FILE)
    start = ModelKeys.model_construct(**config)
    started_from = Path([start.model_name_or_path, *start.adapters][-1])
    before = _of_earlier_release(started_from, (*visited, folder.resolve()))
    dataset_dir = Path(config["dataset_dir"])
    return before | {digest(name): _from_files(name, dataset_dir, rows) for name, rows in held_out.items()}


def _from_files(name: str, dataset_dir: Path, held_out: list[int]) -> HeldOut:
    """Release 0.1 recorded no content, so that is read now if the dataset is a local one and still in its place."""
    with suppress(DataError):
        entry = read_entries(dataset_dir).get(name, {})
        if dataset_dir != Path("ONLINE") and not {"hf_hub_url", "ms_hub_url"} & set(entry):
            trained = sorted(set(range(_SAMPLED_ROWS)) - set(held_out))
            return _describe(find_dataset(name, dataset_dir), trained, held_out)
    return HeldOut(rows=held_out)


def _known_entries(found: Found) -> Entries:
    if found.record or not found.config.output_dir:
        return recorded_held_out(found)
    # An export of release 0.1 says nothing itself, so the run in `output_dir` speaks for it.
    of_run = _of_earlier_release(Path(found.config.output_dir), visited=())
    return of_run if any(entry.rows for entry in of_run.values()) else {}


def unseen_rows(found: Found, preprocessor: Preprocessor) -> RowNumbers:
    """Returns the held-out rows of each of the config's datasets that the model was trained on, which may be none.

    It refuses a config in which `val_size` could only take rows that were trained on.
    """
    names = preprocessor.keys.dataset
    unseen = _unseen(_known_entries(found), names, preprocessor)
    if unseen and len(unseen) == len(set(names)) and not any(unseen.values()):
        raise UserError(
            f"{found.folder} was trained on {', '.join(unseen)}, and either held no rows out, or those rows have "
            "changed since. So val_size would score rows that it was trained on. Remove val_size, and name the rows "
            "to score as eval_dataset."
        )
    return unseen


def about_seen_rows(found: Found, preprocessor: Preprocessor, scored: RowNumbers) -> Iterator[str]:
    """Warns of scored rows that the model was trained on, which the user has named."""
    at_hand = {*preprocessor.keys.dataset, *preprocessor.keys.eval_dataset}
    names = [name for name in scored if name in at_hand]
    with suppress(DataError):  # A resumed run needs the datasets' files no more.
        for name, unseen in _unseen(recorded_held_out(found), names, preprocessor).items():
            if set(scored[name]) - set(unseen):
                yield f"Warning: the model was trained on {name}, so its scores there may be too good."
