"""The rows that a trained model has never seen, so that no later command takes others for them."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from mmsp.checkpoints.format import MANIFEST
from mmsp.checkpoints.model_record import HeldOut, ModelRecord
from mmsp.checkpoints.output_dir import HELD_OUT_FILE, read_run
from mmsp.commands.results.finding import Found
from mmsp.config.keys import ModelKeys
from mmsp.data.datasets import RowNumbers, Rows
from mmsp.data.stores import Preprocessor
from mmsp.errors import UserError
from mmsp_processors.errors import RowError
from mmsp_processors.formats.catalogue import Dataset
from mmsp_processors.formats.readers import realise
from mmsp_processors.store.recipe import digest


def _digest_rows(dataset: Dataset, numbers: Sequence[int]) -> str | None:
    try:
        return digest([digest(realise(row)) for _, row in dataset.rows_at(numbers)])
    except RowError:  # A bad row is never held out, so these are other rows.
        return None


def describe_held_out(
    preprocessor: Preprocessor, trained_on: Sequence[str], held_out: RowNumbers
) -> dict[str, HeldOut]:
    """Returns the record's entry for each training dataset."""
    entries = {}
    for name in trained_on:
        rows = held_out.get(name, [])
        is_at_hand = rows and name in preprocessor.keys.dataset
        content = _digest_rows(preprocessor.dataset(name), rows) if is_at_hand else None
        entries[digest(name)] = HeldOut(rows=rows, digest=content)
    return entries


def recorded_held_out(found: Found) -> dict[str, HeldOut]:
    """Returns an entry for each dataset that the model, or one that it started from, was trained on."""
    if found.record and found.record.held_out:
        return found.record.held_out
    return _of_earlier_release(found.folder, visited=())


def _of_earlier_release(folder: Path, visited: tuple[Path, ...]) -> dict[str, HeldOut]:
    """Reads the entries from what a run of release 0.1 wrote: its config, and its list of held-out rows."""
    run = read_run(folder)
    if not run or not run["config"]["do_train"] or folder.resolve() in visited:
        return {}
    if "model" in run:
        return ModelRecord.model_validate(run["model"]).held_out
    config = run["config"]
    rows: RowNumbers = {name: [] for name in config["dataset"]}
    listed = (folder.parent if (folder / MANIFEST).exists() else folder) / HELD_OUT_FILE
    if config["val_size"] and listed.is_file():
        for entry in map(json.loads, listed.read_text().splitlines()):
            rows.setdefault(entry["dataset"], []).append(entry["row"])
    start = ModelKeys.model_construct(**config)
    started_from = Path([start.model_name_or_path, *start.adapters][-1])
    before = _of_earlier_release(started_from, (*visited, folder.resolve()))
    return before | {digest(name): HeldOut(rows=numbers) for name, numbers in rows.items()}


def unseen_rows(found: Found, preprocessor: Preprocessor) -> RowNumbers:
    """Returns the held-out rows of each of the config's datasets that the model was trained on, which may be none.

    A dataset is known by its name, or after a move by the content of those rows.
    """
    entries = recorded_held_out(found)
    if not found.record and found.config.output_dir:  # It may be an export of release 0.1, which says nothing itself.
        of_run = _of_earlier_release(Path(found.config.output_dir), visited=())
        entries = of_run if any(entry.rows for entry in of_run.values()) else {}
    unseen: RowNumbers = {}
    if not entries:
        return unseen
    for name in preprocessor.keys.dataset:
        dataset = preprocessor.dataset(name)
        named = entries.get(digest(name))
        candidates = [named] if named else entries.values()
        for entry in candidates:
            if entry.digest and entry.digest == _digest_rows(dataset, entry.rows):
                unseen[name] = entry.rows
        if named and name not in unseen:
            unseen[name] = [] if named.digest else named.rows
    return unseen


def rows_to_score(found: Found, preprocessor: Preprocessor) -> RowNumbers | None:
    """Returns what `val_size` stands for when a model is scored, or None if it was trained on none of the datasets."""
    unseen = unseen_rows(found, preprocessor)
    if not unseen:
        return None
    advice = "Remove val_size, and name the rows to score as eval_dataset."
    if others := [name for name in preprocessor.keys.dataset if name not in unseen]:
        raise UserError(f"{found.folder} was trained on {next(iter(unseen))} and not on {others[0]}. {advice}")
    if not any(unseen.values()):
        raise UserError(
            f"{found.folder} was trained on {', '.join(unseen)}, and either held no rows out, or those rows have "
            f"changed since. So val_size would score rows that it was trained on. {advice}"
        )
    return {name: rows for name, rows in unseen.items() if rows}


def about_seen_rows(found: Found, rows: Rows) -> Iterator[str]:
    """Warns of scored rows that the model was trained on, which the user has named or a new run has to take."""
    entries = recorded_held_out(found)
    for name, numbers in rows.by_dataset().items():
        if (entry := entries.get(digest(name))) and set(numbers) - set(entry.rows):
            yield f"Warning: the model was trained on {name}, so its scores there may be too good."
