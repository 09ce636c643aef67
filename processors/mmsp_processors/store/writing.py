"""Writes the files of one build into an empty folder: from a recipe's chunks, or from an earlier build."""

import hashlib
import json
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mmsp_processors.errors import DataError
from mmsp_processors.formats.readers import data_files
from mmsp_processors.store.media_files import content_id, describe_files
from mmsp_processors.store.reading import (
    FORMAT_VERSION,
    MANIFEST,
    MEDIA,
    REPORT,
    REVISION,
    WATCHED,
    Store,
    stated_sizes,
)
from mmsp_processors.store.recipe import Chunk, Recipe, digest
from mmsp_processors.store.report import Report
from mmsp_processors.store.sharing import Ceilings, RowFit, shared_ceilings
from mmsp_processors.store.tables import RECORDS, SCHEMA, read_table, sources_by_record


def _identities(table: pa.Table, watched: dict[str, Any], media: Path) -> dict[str, str]:
    """For each dataset, a digest of everything that the model sees of it. File paths do not count."""
    parts: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(hashlib.sha256))
    identify = cache(lambda path: watched[path][2] if watched.get(path) else content_id(str(media / path)))
    for batch in filter(len, table.to_batches()):  # A batch holds rows of only one dataset.
        hashes, streams = parts[batch["dataset"][0].as_py()], batch["text_ids"].flatten()
        arrays = streams.value_lengths(), streams.flatten(), batch["supervised"].flatten().flatten(), batch["desirable"]
        for number, array in enumerate(arrays):
            hashes[str(number)].update(np.ascontiguousarray(array.to_numpy(zero_copy_only=False)).data)
        for text in batch["media"].to_pylist():
            described = json.loads(text or '{"media": []}')
            for item in described["media"]:
                item["sources"] = list(map(identify, item["sources"]))
                if item.get("view") is None:  # An ordinary file keeps the identity that it had in release 0.1.
                    item.pop("view", None)
            hashes["media"].update(json.dumps(described).encode() if text else b"-")
    return {name: digest([part.hexdigest() for part in hashes.values()]) for name, hashes in parts.items()}


def _finish(folder: Path, media: Path, manifest: dict[str, Any], watched: dict[str, Any]) -> None:
    manifest = manifest | {"identities": _identities(read_table(folder), watched, media), "build": None}
    (folder / WATCHED).write_text(json.dumps(watched))
    (folder / MANIFEST).write_text(json.dumps(manifest | {"build": digest([manifest, watched])}, indent=1))


def write_build(
    folder: Path, media: Path, recipe: Recipe, evaluation: Sequence[str], chunks: Iterable[Chunk]
) -> Ceilings:
    """`evaluation` names the datasets that are only evaluated on.

    If rows that should share a video got different frames, it returns the limits with which to write them again.
    """
    fits: list[RowFit] = []
    fingerprints, report, consulted, content = recipe.fingerprints(), Report(), set(), hashlib.sha256()
    inputs = {dataset.name: recipe.digest_input(dataset) for dataset in recipe.datasets}
    with pa.ipc.new_file(str(folder / RECORDS), SCHEMA) as writer:
        for chunk in chunks:
            if chunk.batch.num_rows:
                writer.write_batch(chunk.batch)
            report.add(chunk.report)
            consulted |= chunk.consulted
            content.update(chunk.content)
            fits += chunk.fits
    if not recipe.ceilings and (ceilings := shared_ceilings(fits, evaluation)):
        return ceilings
    (folder / REPORT).write_text(json.dumps(report.as_json(), indent=1))
    local = [dataset for dataset in recipe.datasets if not dataset.hub]
    roots = (root for dataset in recipe.datasets for root in recipe.parser(dataset, media).locate.roots)
    manifest = {
        "version": FORMAT_VERSION,
        "revision": REVISION,
        "fingerprints": fingerprints,
        "checked": recipe.check is not None,
        "group_by_media": recipe.group_by_media,
        "content": content.hexdigest(),
        "datasets": [dataset.name for dataset in recipe.datasets],
        "evaluation": list(evaluation),
        "inputs": inputs,
        "num_samples": stated_sizes(recipe),
        "max_samples": recipe.max_samples,
        "sources": [str(file) for dataset in local for file in data_files(Path(dataset.file_name))],
        "media_roots": list(dict.fromkeys(map(str, roots))),
        "mended": [],
    }
    _finish(folder, media, manifest, describe_files(consulted))
    return {}


def write_mended(folder: Path, store: Store, recipe: Recipe, touched: Collection[str]) -> None:
    """Copies a build in the same order, and preprocesses again the rows whose media files have new content.

    Datasets that the recipe lacks are not read again, so the new manifest drops their digests.
    """
    fresh, known, media = describe_files(touched), store.files.described, store.home / MEDIA
    replaced = {path for path, found in fresh.items() if (found or [])[2:] != (known[path] or [])[2:]}
    records: dict[str, list[int]] = defaultdict(list)  # By file.
    for number, sources in enumerate(sources_by_record(store.table) if replaced else ()):
        for path in replaced.intersection(sources):
            records[path].append(number)
    if records and not recipe.datasets:
        problem = f"The file {min(records)} has changed since {store.home} was built"
        raise DataError(f"{problem}. Restore it, or set dataset.")
    numbers = sorted({number for listed in records.values() for number in listed})
    if store.manifest.get("group_by_media"):
        fits = [fit for _, chunk in _read_again(store, recipe, numbers) for fit in chunk.fits]
        recipe = replace(recipe, ceilings=shared_ceilings(fits, store.manifest["evaluation"]))
    with pa.ipc.new_file(str(folder / RECORDS), SCHEMA) as writer:
        done = 0
        for first, chunk in _read_again(store, recipe, numbers):
            writer.write_table(store.table.slice(done, first - done))
            writer.write_batch(chunk.batch)
            done = first + len(chunk.batch)
        writer.write_table(store.table.slice(done))
    shutil.copyfile(store.folder / REPORT, folder / REPORT)
    history = [{"identities": store.manifest["identities"], "records": records}] if records else []
    inputs = {dataset.name: store.manifest["inputs"][dataset.name] for dataset in recipe.datasets}
    manifest = store.manifest | {"mended": store.manifest["mended"] + history, "inputs": inputs}
    _finish(folder, media, manifest, known | fresh)


def _read_again(store: Store, recipe: Recipe, numbers: Sequence[int]) -> Iterator[tuple[int, Chunk]]:
    """Preprocesses the rows of these records again. Yields each row's first record number, and its new records."""
    for dataset in recipe.datasets:
        own = store.numbers(dataset.name)
        for row, value in dataset.rows_at(store.rows[np.intersect1d(own, numbers)].tolist()):
            chunk, before = recipe.process(dataset, row, [value], store.home / MEDIA), own[store.rows[own] == row]
            if len(chunk.batch) != len(before):
                reason = chunk.report.skipped[0]["reason"] if chunk.report.skipped else "it has another length"
                raise DataError(
                    f"A file of {dataset.name} row {row} has changed since the run began, and now {reason}. "
                    "Restore the file, or list it in skip_media."
                )
            yield int(before[0]), chunk
