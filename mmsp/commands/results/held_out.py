"""Knows which datasets a model was trained on, and which of their rows it has never seen.

A dataset is known by its name, its first rows, its held-out rows or its preprocessed samples, so it may be renamed,
extended or edited. A digest always covers several rows together, so that it gives away nothing about a single one.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mmsp.checkpoints.format import MANIFEST
from mmsp.checkpoints.migrations import has_model_record, listed_held_out
from mmsp.checkpoints.model_record import HeldOut, ModelRecord
from mmsp.checkpoints.output_dir import HELD_OUT_FILE, read_run
from mmsp.commands.results.finding import Found
from mmsp.config.keys import ModelKeys
from mmsp.data.datasets import RowNumbers, Rows
from mmsp.data.stores import Preprocessor
from mmsp.errors import UserError
from mmsp_models.weights.digests import remembered
from mmsp_processors.errors import DataError, RowError
from mmsp_processors.formats.catalogue import Dataset, find_dataset, read_entries
from mmsp_processors.formats.readers import realise
from mmsp_processors.store.reading import read_manifest
from mmsp_processors.store.recipe import digest

_OPENING_ROWS = range(8)


def _digest_name(name: str) -> str:
    return digest(os.path.normpath(name))


def _digest_rows(dataset: Dataset, numbers: Sequence[int]) -> str:
    """Returns one digest of these rows. A dataset is read for that once, and not again at each restart."""

    def read() -> str:
        digests = []
        for _, row in dataset.rows_at(numbers):
            with suppress(RowError):  # Preprocessing reports a bad row.
                digests.append(digest(realise(row)))
        return digest(digests)

    return remembered("rows", digest([dataset.stamp(), list(numbers)]), read)


@dataclass(frozen=True)
class _Candidate:
    """One of a config's datasets, as far as it is at hand: as files, as a store's samples, or both."""

    name: str
    preprocessor: Preprocessor | None  # None where a store stands for the dataset's files.
    samples: str | None = None  # The store's digest of the dataset.

    def digest_rows(self, numbers: Sequence[int]) -> str | None:
        preprocessor = self.preprocessor
        if not (preprocessor and numbers):
            return None
        if preprocessor.streamed_rows:  # These keys may ask for fewer rows than the earlier run read.
            preprocessor = replace(preprocessor, streamed_rows=max(numbers) + 1)
        return _digest_rows(preprocessor.dataset(self.name), numbers)

    def has_held_out_rows_of(self, entry: HeldOut) -> bool:
        """Returns whether the rows that the entry holds out are shown to be still in their places."""
        if self.samples and self.samples == entry.samples:
            return True
        return bool(entry.digest) and entry.digest == self.digest_rows(entry.rows)

    def unseen_rows(self, entry: HeldOut) -> set[int] | None:
        """Returns the rows that the entry's run did not train on, or None if that run had another dataset."""
        if self.has_held_out_rows_of(entry):
            return set(entry.rows)
        if entry.name == _digest_name(self.name):
            can_be_checked = entry.digest or entry.samples
            return set() if can_be_checked else set(entry.rows)
        if entry.opening and entry.opening == self.digest_rows(_OPENING_ROWS):
            return set()
        return None


def _candidates(preprocessor: Preprocessor, names: Iterable[str]) -> list[_Candidate]:
    keys = preprocessor.keys
    stored = {} if keys.dataset else _stored_digests(preprocessor)
    has_files = {*keys.dataset, *keys.eval_dataset}
    return [_Candidate(name, preprocessor if name in has_files else None, stored.get(name)) for name in names]


def _stored_digests(preprocessor: Preprocessor) -> dict[str, str | None]:
    """Returns the digest of each training dataset in `tokenized_path`. A store of format version 1 has none."""
    if not preprocessor.keys.tokenized_path:
        return {}
    with suppress(OSError, ValueError, KeyError):  # Opening the store says what is wrong with it.
        manifest = read_manifest(Path(preprocessor.keys.tokenized_path))
        names = [name for name in manifest["datasets"] if name not in manifest["evaluation"]]
        return {name: (manifest.get("identities") or {}).get(name) for name in names}
    return {}


def _unseen(entries: Sequence[HeldOut], candidates: Iterable[_Candidate]) -> RowNumbers:
    """Returns, for each candidate that was trained on, the rows that every such run held out. There may be none."""
    unseen = {}
    for candidate in candidates:
        by_entry = [candidate.unseen_rows(entry) for entry in entries]
        by_run = [rows for rows in by_entry if rows is not None]
        if by_run:
            unseen[candidate.name] = sorted(set.intersection(*by_run))
    return unseen


def describe_held_out(start: Found, preprocessor: Preprocessor, training: Rows, held_out: RowNumbers) -> list[HeldOut]:
    """Returns the entries of a model that starts from `start` and trains on these rows."""
    entries = list(recorded_held_out(start))
    identities = training.store.manifest.get("identities") or {}
    for candidate in _candidates(preprocessor, training.datasets):
        rows = held_out.get(candidate.name, [])
        entry = HeldOut(
            name=_digest_name(candidate.name),
            rows=rows,
            digest=candidate.digest_rows(rows),
            opening=candidate.digest_rows(_OPENING_ROWS),
            samples=identities.get(candidate.name),
        )
        if entry not in entries:
            entries.append(entry)
    return entries


def recorded_held_out(found: Found) -> list[HeldOut]:
    """Returns an entry for each dataset that the model, or one that it started from, was trained on."""
    if found.record and found.record.held_out:
        return found.record.held_out
    return _of_earlier_release(found.folder, visited=())


def _of_earlier_release(folder: Path, visited: tuple[Path, ...]) -> list[HeldOut]:
    """Makes the entries from what a run of release 0.1, and those that it started from, have left."""
    run = read_run(folder)
    if not run or not run["config"]["do_train"] or folder.resolve() in visited:
        return []
    if has_model_record(run):
        return ModelRecord.model_validate(run["model"]).held_out
    config = run["config"]
    start = ModelKeys.model_construct(**config)
    started_from = Path([start.model_name_or_path, *start.adapters][-1])
    entries = _of_earlier_release(started_from, (*visited, folder.resolve()))
    run_folder = folder.parent if (folder / MANIFEST).exists() else folder
    for name, rows in listed_held_out(run, run_folder / HELD_OUT_FILE).items():
        entries.append(_from_files(name, Path(config["dataset_dir"]), rows))
    return entries


def _from_files(name: str, dataset_dir: Path, rows: list[int]) -> HeldOut:
    """Release 0.1 recorded no content, so that is read now if the dataset is a local one and still in its place."""
    entry = HeldOut(name=_digest_name(name), rows=rows)
    with suppress(DataError):
        stated = read_entries(dataset_dir).get(name, {})
        if dataset_dir != Path("ONLINE") and not {"hf_hub_url", "ms_hub_url"} & set(stated):
            dataset = find_dataset(name, dataset_dir)
            entry.opening = _digest_rows(dataset, _OPENING_ROWS)
            entry.digest = _digest_rows(dataset, rows) if rows else None
    return entry


def _known_entries(found: Found) -> list[HeldOut]:
    if found.record or not found.config.output_dir:
        return recorded_held_out(found)
    # An export of release 0.1 says nothing itself, so the run in `output_dir` speaks for it.
    of_run = _of_earlier_release(Path(found.config.output_dir), visited=())
    return of_run if any(entry.rows for entry in of_run) else []


def training_datasets(preprocessor: Preprocessor) -> list[str]:
    """Returns the names of the datasets that `val_size` divides, which may be those of a store."""
    return list(dict.fromkeys(preprocessor.keys.dataset or _stored_digests(preprocessor)))


def unseen_rows(found: Found, preprocessor: Preprocessor) -> RowNumbers:
    """Returns the held-out rows of each of the config's datasets that the model was trained on, which may be none.

    It refuses a config in which `val_size` could only take rows that were trained on.
    """
    names = training_datasets(preprocessor)
    unseen = _unseen(_known_entries(found), _candidates(preprocessor, names))
    all_were_trained_on = bool(names) and len(unseen) == len(names)
    if all_were_trained_on and not any(unseen.values()):
        raise UserError(
            f"{found.folder} was trained on {', '.join(unseen)}, and either held no rows out, or those rows have "
            "changed since. So val_size would score rows that it was trained on. Remove val_size, and name the rows "
            "to score as eval_dataset. If this is new data under an old name, give it another name."
        )
    return unseen


def about_seen_rows(found: Found, preprocessor: Preprocessor, scored: RowNumbers) -> Iterator[str]:
    """Warns of scored rows that the model was trained on, which the user has named."""
    with suppress(DataError):  # The files of `eval_dataset` may be gone, if a store holds their rows.
        for name, unseen in _unseen(recorded_held_out(found), _candidates(preprocessor, scored)).items():
            if set(scored[name]) - set(unseen):
                yield f"Warning: the model was trained on {name}, so its scores there may be too good."
