"""Applies `skip_rows` and `skip_media`. A skipped row moves no other from its step, so a run can resume with more."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmsp.config.keys import DataKeys
from mmsp.data.teacher_rows import TeacherRows
from mmsp_models.weights.digests import cache_home
from mmsp_processors.formats.locating import places_of, url_file_name
from mmsp_processors.samples.stream import Record
from mmsp_processors.store.reading import MEDIA, Store


def downloads_folder() -> Path:
    """Returns where the stores in the cache keep their files from URLs."""
    return (cache_home() / "downloads").resolve()


def named_files(name: str, roots: Sequence[Path]) -> list[str]:
    """Returns the paths that an entry of `skip_media` may stand for, read as a row's or from the current folder."""
    return places_of(name, [*roots, Path.cwd()])


class Skips:
    def __init__(self, keys: DataKeys, stores: Sequence[Store], teacher: TeacherRows | None = None) -> None:
        """A row is also skipped for a file that only its `teacher` sees."""
        self._teacher = teacher
        if teacher:
            stores = [*stores, teacher.store]
        roots = [Path(keys.media_dir or keys.dataset_dir).resolve()]
        roots += [Path(root) for store in stores for root in store.manifest["media_roots"]]
        download_folders = [downloads_folder(), *(store.home / MEDIA for store in stores)]
        self._stores = stores
        self._rows = dict.fromkeys(keys.skip_rows)
        self._paths_by_entry: dict[str, set[str]] = {}
        for name in keys.skip_media:
            downloads = [str(folder / url_file_name(name)) for folder in download_folders]
            self._paths_by_entry[name] = {*named_files(name, roots), *downloads}
        self._files: set[str] = set().union(*self._paths_by_entry.values())

    def __contains__(self, record: Record) -> bool:
        if f"{record.dataset}:{record.row}" in self._rows:
            return True
        of_teacher = self._teacher.question(record).media if self._teacher and self._files else []
        for media in (*record.media, *of_teacher):
            is_folder_of_frames = len(media.sources) > 1
            if is_folder_of_frames and os.path.dirname(media.sources[0]) in self._files:
                return True
            if not self._files.isdisjoint(media.sources):
                return True
        return False

    def covers(self, bad_row: dict[str, Any]) -> bool:
        """Whether a row that preprocessing could not read is one that the user has asked to skip."""
        is_named = f"{bad_row['dataset']}:{bad_row['row']}" in self._rows
        return is_named or not self._files.isdisjoint(bad_row.get("files", ()))

    def warnings(self) -> list[str]:
        """Returns a line for each entry that matches nothing."""
        lines = []
        for name, paths in self._paths_by_entry.items():
            if not any(self._is_used(path, store) for path in paths for store in self._stores):
                advice = "Spell it as its row does, or give its full path."
                lines.append(f"Warning: skip_media lists {name}, which no row uses. {advice}")
        datasets = ", ".join(dict.fromkeys(name for store in self._stores for name in store.manifest["datasets"]))
        for name in self._rows:
            if not any(self._is_row(name, store) for store in self._stores):
                advice = "Write DATASET:ROW; rows count from 0."
                lines.append(f"Warning: skip_rows lists {name}, which is no row of {datasets}. {advice}")
        return lines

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
