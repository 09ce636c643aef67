"""`skip_rows` and `skip_media`. A skipped row leaves its batch and moves no other, so a run can resume with more."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmsp.config.keys import DataKeys
from mmsp_models.weights.digests import cache_home
from mmsp_processors.formats.locating import places_of, url_file_name
from mmsp_processors.samples.stream import Record
from mmsp_processors.store.reading import MEDIA, Store


def downloads_folder() -> Path:
    """Where the stores in the cache keep their files from URLs."""
    return (cache_home() / "downloads").resolve()


def named_files(name: str, roots: Sequence[Path]) -> list[str]:
    """What an entry of `skip_media` may stand for: as a row would spell it, or from the current folder."""
    return places_of(name, [*roots, Path.cwd()])


class Skips:
    def __init__(self, keys: DataKeys, stores: Sequence[Store]) -> None:
        roots = [Path(keys.media_dir or keys.dataset_dir).resolve()]
        roots += [Path(root) for store in stores for root in store.manifest["media_roots"]]
        self._stores, self._rows = stores, dict.fromkeys(keys.skip_rows)
        kept = [downloads_folder(), *(store.home / MEDIA for store in stores)]
        self._entries = {
            name: {*named_files(name, roots), *(str(folder / url_file_name(name)) for folder in kept)}
            for name in keys.skip_media
        }
        self._files: set[str] = set().union(*self._entries.values())

    def __contains__(self, record: Record) -> bool:
        uses_file = any(self._files.intersection(media.sources) for media in record.media)
        folders = (os.path.dirname(item.sources[0]) for item in record.media if len(item.sources) > 1)
        return uses_file or not self._files.isdisjoint(folders) or f"{record.dataset}:{record.row}" in self._rows

    def covers(self, bad_row: dict[str, Any]) -> bool:
        """Whether a row that preprocessing could not read is one that the user has asked to skip."""
        named = f"{bad_row['dataset']}:{bad_row['row']}" in self._rows
        return named or any(f" {path} " in f"{bad_row['reason']} " for path in self._files)

    def warnings(self) -> list[str]:
        """About entries that match nothing."""
        lines = [
            f"Warning: skip_media lists {name}, which no row uses. Spell it as its row does, or give its full path."
            for name, paths in self._entries.items()
            if not any(self._is_used(path, store) for path in paths for store in self._stores)
        ]
        datasets = ", ".join(name for store in self._stores for name in store.manifest["datasets"])
        return lines + [
            f"Warning: skip_rows lists {name}, which is no row of {datasets}. Write DATASET:ROW; rows count from 0."
            for name in self._rows
            if not any(self._is_row(name, store) for store in self._stores)
        ]

    @staticmethod
    def _is_used(path: str, store: Store) -> bool:
        if Path(path).parent in (store.home / MEDIA, downloads_folder()):
            return Path(path).exists()
        return path in store.files.described

    @staticmethod
    def _is_row(name: str, store: Store) -> bool:
        dataset, _, row = name.rpartition(":")
        is_bad = any(name == f"{entry['dataset']}:{entry['row']}" for entry in store.report["skipped"])
        return is_bad or bool(np.any(store.rows[store.numbers(dataset)].astype(str) == row))
