"""Writes the files of one build into an empty folder: from a recipe's chunks, or from an earlier build."""

import hashlib
import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mmsp_processors.errors import DataError
from mmsp_processors.formats.readers import data_files
from mmsp_processors.store import migrations
from mmsp_processors.store.media_files import content_id, describe_files, described_content
from mmsp_processors.store.reading import FORMAT_VERSION, MANIFEST, MEDIA, REPORT, WATCHED, Store, stated_sizes
from mmsp_processors.store.recipe import Chunk, Recipe, digest
from mmsp_processors.store.report import Report
from mmsp_processors.store.sharing import Ceilings, RowFit, shared_ceilings
from mmsp_processors.store.tables import RECORDS, SCHEMA, read_table, sources_by_record


def write_build(
    folder: Path, media: Path, recipe: Recipe, evaluation: Sequence[str], chunks: Iterable[Chunk]
) -> Ceilings:
    """Writes the chunks as a build. `evaluation` names the datasets that are only evaluated on.

    If rows that should share a video got different frames, it leaves the build unfinished, and returns the limits with
    which to write them again.
    """
    # These come first, so that a file which changes while it is read outdates the build.
    fingerprints = recipe.fingerprints()
    inputs = {dataset.name: recipe.digest_input(dataset) for dataset in recipe.datasets}

    report = Report()
    consulted: set[str] = set()
    content = hashlib.sha256()
    fits: list[RowFit] = []
    with pa.ipc.new_file(str(folder / RECORDS), SCHEMA) as writer:
        for chunk in chunks:
            if chunk.batch.num_rows:
                writer.write_batch(chunk.batch)
            report.add(chunk.report)
            consulted |= chunk.consulted
            content.update(chunk.content)
            fits += chunk.fits
    if not recipe.ceilings:
        ceilings = shared_ceilings(fits, evaluation)
        if ceilings:
            return ceilings

    (folder / REPORT).write_text(json.dumps(report.as_json(), indent=1))
    local_datasets = [dataset for dataset in recipe.datasets if not dataset.hub]
    roots = [str(root) for dataset in recipe.datasets for root in recipe.parser(dataset, media).locate.roots]
    manifest = {
        "version": FORMAT_VERSION,
        "revision": migrations.REVISION,
        "fingerprints": fingerprints,
        "checked": recipe.check is not None,
        "group_by_media": recipe.group_by_media,
        "checks_choices": recipe.checks_choices,
        "content": content.hexdigest(),
        "datasets": [dataset.name for dataset in recipe.datasets],
        "evaluation": list(evaluation),
        "inputs": inputs,
        "num_samples": stated_sizes(recipe),
        "max_samples": recipe.max_samples,
        "sources": [str(file) for dataset in local_datasets for file in data_files(Path(dataset.file_name))],
        "media_roots": list(dict.fromkeys(roots)),
        "mended": [],
    }
    _finish(folder, media, manifest, describe_files(consulted))
    return {}


def write_mended(folder: Path, store: Store, recipe: Recipe, touched: Collection[str]) -> None:
    """Copies a build in the same order, and preprocesses again the rows whose media files have new content.

    Datasets that the recipe lacks are not read again, so the new manifest drops their digests.
    """
    before = store.files.described
    now = describe_files(touched)
    replaced = {path for path in now if described_content(now[path]) != described_content(before[path])}
    records_by_file = _records_by_file(store, replaced)
    if records_by_file and not recipe.datasets:
        problem = f"The file {min(records_by_file)} has changed since {store.home} was built"
        raise DataError(f"{problem}. Restore it, or set dataset.")
    numbers = sorted(set().union(*records_by_file.values()))
    if migrations.is_grouped_by_media(store.manifest):
        fits = [fit for _, chunk in _read_again(store, recipe, numbers) for fit in chunk.fits]
        recipe = replace(recipe, ceilings=shared_ceilings(fits, store.manifest["evaluation"]))

    with pa.ipc.new_file(str(folder / RECORDS), SCHEMA) as writer:
        written = 0
        for first, chunk in _read_again(store, recipe, numbers):
            writer.write_table(store.table.slice(written, first - written))
            writer.write_batch(chunk.batch)
            written = first + len(chunk.batch)
        writer.write_table(store.table.slice(written))
    shutil.copyfile(store.folder / REPORT, folder / REPORT)

    history = list(store.manifest["mended"])
    if records_by_file:
        history.append({"identities": store.manifest["identities"], "records": records_by_file})
    inputs = {dataset.name: store.manifest["inputs"][dataset.name] for dataset in recipe.datasets}
    manifest = store.manifest | {"mended": history, "inputs": inputs}
    _finish(folder, store.home / MEDIA, manifest, watched=before | now)


def _records_by_file(store: Store, files: set[str]) -> dict[str, list[int]]:
    """Returns the numbers of the records that use each of these files, if any do."""
    if not files:
        return {}
    by_file = defaultdict(list)
    for number, sources in enumerate(sources_by_record(store.table)):
        for path in files.intersection(sources):
            by_file[path].append(number)
    return by_file


def _read_again(store: Store, recipe: Recipe, numbers: Sequence[int]) -> Iterator[tuple[int, Chunk]]:
    """Preprocesses the rows of these records again. Yields each row's first record number, and its new records."""
    for dataset in recipe.datasets:
        in_dataset = store.numbers(dataset.name)
        row_numbers = store.rows[in_dataset[np.isin(in_dataset, numbers)]].tolist()
        for row_number, row in dataset.rows_at(row_numbers):
            old_records = in_dataset[store.rows[in_dataset] == row_number]
            chunk = recipe.process(dataset, row_number, [row], store.home / MEDIA)
            if len(chunk.batch) != len(old_records):
                reason = chunk.report.skipped[0]["reason"] if chunk.report.skipped else "it has another length"
                raise DataError(
                    f"A file of {dataset.name} row {row_number} has changed since the run began, and now {reason}. "
                    "Restore the file, or list it in skip_media."
                )
            yield int(old_records[0]), chunk


def _finish(folder: Path, media: Path, manifest: dict[str, Any], watched: dict[str, Any]) -> None:
    """Writes the watched files, and last the manifest. The build's id is a digest of both."""
    manifest = manifest | {"identities": _identities(read_table(folder), watched, media), "build": None}
    manifest["build"] = digest([manifest, watched])
    (folder / WATCHED).write_text(json.dumps(watched))
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))


def _identities(table: pa.Table, watched: dict[str, Any], media: Path) -> dict[str, str]:
    """Returns for each dataset a digest of everything that the model sees of it. File paths do not count."""

    @cache
    def identify_file(path: str) -> str | None:
        if watched.get(path):
            return described_content(watched[path])[0]
        return content_id(str(media / path))

    hashes_by_dataset: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(hashlib.sha256))
    for batch in table.to_batches():
        if not len(batch):
            continue
        hashes = hashes_by_dataset[batch["dataset"][0].as_py()]  # A batch holds rows of only one dataset.
        streams = batch["text_ids"].flatten()
        arrays = {
            "lengths": streams.value_lengths(),
            "ids": streams.flatten(),
            "supervised": batch["supervised"].flatten().flatten(),
            "desirable": batch["desirable"],
        }
        for name, array in arrays.items():
            hashes[name].update(np.ascontiguousarray(array.to_numpy(zero_copy_only=False)).data)
        for text in batch["media"].to_pylist():
            hashes["media"].update(_media_identity(text, identify_file))
    identities = {}
    for name, hashes in hashes_by_dataset.items():
        identities[name] = digest([part.hexdigest() for part in hashes.values()])
    return identities


def _media_identity(text: str, identify_file: Callable[[str], str | None]) -> bytes:
    """Returns a record's cell of the column `media`, with each file's content id in place of its path."""
    if not text:
        return b"-"
    cell = json.loads(text)
    cell["media"] = [migrations.without_empty_view(fields) for fields in cell["media"]]
    for fields in cell["media"]:
        fields["sources"] = [identify_file(path) for path in fields["sources"]]
    return json.dumps(cell).encode()
