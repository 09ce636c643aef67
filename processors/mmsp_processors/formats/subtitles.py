"""Gives each of a row's videos the subtitles that the row names for it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from mmsp_processors.conversation import Cue, MediaFile, Subtitles, Turn
from mmsp_processors.errors import RowError
from mmsp_processors.formats.columns import Row
from mmsp_processors.formats.dataset import Dataset
from mmsp_processors.formats.filters import to_float
from mmsp_processors.formats.locating import Locator
from mmsp_processors.formats.subtitle_files import read_cues
from mmsp_processors.formats.values import parse_json
from mmsp_processors.notes import Note, is_filled

_WITHOUT = "{} gets no subtitles"
_NO_COLUMN = Note(_WITHOUT, "a video whose row names no file for them", "Name the file in the column subtitles.")
_NO_FILE = Note(_WITHOUT, "a video whose file of subtitles is missing", "If all are missing, check media_dir.")


def with_subtitles(turns: Sequence[Turn], row: Row, dataset: Dataset, locate: Locator) -> tuple[Turn, ...]:
    """Returns the turns with the subtitles in their videos. The row names one file, or null, for each video."""
    video_count = sum(file.kind == "video" for turn in turns for file in turn.files)
    if not video_count:
        return tuple(turns)
    names = _file_names(row.get("subtitles")) or [None] * video_count
    if len(names) != video_count:
        problem = f"its subtitles list {len(names)} and its videos {video_count}"
        raise RowError(f"{problem}; give a file of subtitles, or null, for each video")
    offset = _offset(row.get("subtitle_offset"))
    remaining = iter([_subtitles(name, offset, dataset, locate, row.notes) for name in names])
    return tuple(replace(turn, parts=tuple(_attached(turn, remaining))) for turn in turns)


def _attached(turn: Turn, remaining: Iterator[Subtitles | None]) -> Iterator[str | MediaFile]:
    for part in turn.parts:
        if isinstance(part, MediaFile) and part.kind == "video":
            yield replace(part, subtitles=next(remaining))
        else:
            yield part


def _file_names(value: Any) -> list[Any]:
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        value = parse_json(value, "its list of subtitles")
    if isinstance(value, list):
        return value
    return [] if value is None else [value]


def _offset(value: Any) -> float:
    offset = 0.0 if value is None else to_float(value, default=math.nan)
    if math.isnan(offset):
        raise RowError(f"its subtitle_offset is {str(value)[:40]}, and must be a number of seconds")
    return offset


def _subtitles(name: Any, offset: float, dataset: Dataset, locate: Locator, notes: set[Note]) -> Subtitles | None:
    if not is_filled(name):
        notes.add(_NO_COLUMN)
        return None
    if not isinstance(name, str) or "\n" in name:
        raise RowError(f"its subtitles are {str(name)[:40]!r}, which is not the path of a file")
    if dataset.missing_subtitles is not None and not locate.existing(name):
        notes.add(_NO_FILE)
        return Subtitles(dataset.subtitles, stand_in=dataset.missing_subtitles) if dataset.missing_subtitles else None
    try:
        path = locate(name)
    except RowError as error:
        raise RowError(f"{error}, or set subtitles: none to do without them") from None
    cues = tuple(Cue(cue.start - offset, cue.end - offset, cue.text) for cue in read_cues(path))
    return Subtitles(dataset.subtitles, path, offset, cues)
