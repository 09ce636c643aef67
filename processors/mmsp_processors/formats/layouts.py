"""Unfolds the published files that do not hold one object for each question."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import Any, Literal

from mmsp_processors.errors import RowError
from mmsp_processors.formats.readers import realise

Layout = Literal["charades_sta", "activitynet_captions", "lvbench"]
_SECONDS = r"-?\d+(?:\.\d*)?"
_CHARADES_LINE = re.compile(rf"\s*(\S+)\s+({_SECONDS})\s+({_SECONDS})\s*##(.*)")
_Row = dict[str, Any]


def unfolded(rows: Iterable[Any], layout: Layout) -> Iterator[Any]:
    """Yields the rows that a reader's rows hold. A row of another shape, such as one that is already flat, stays."""
    for row in rows:
        try:
            values = realise(row)
        except RowError as error:
            yield error
            continue
        yield from _UNFOLD[layout](values) if isinstance(values, dict) else [values]


def _charades_sta(row: _Row) -> Iterator[_Row | RowError]:
    """Reads a line of Charades-STA's text files, or a row of lmms-eval's copy."""
    if row.keys() == {"text"}:
        match = _CHARADES_LINE.fullmatch(str(row["text"]))
        if match:
            yield _moment(match[1], [float(match[2]), float(match[3])], match[4].strip())
        else:
            yield RowError(f"it is {str(row['text'])[:60]!r}, and a line of Charades-STA is VIDEO START END##SENTENCE")
    elif row.keys() >= {"video", "caption", "timestamp"}:
        moment = _moment(PurePath(str(row["video"])).stem, row["timestamp"], row["caption"])
        yield moment if isinstance(moment, RowError) else row | moment
    else:
        yield row


def _activitynet_captions(row: _Row) -> Iterator[_Row | RowError]:
    """Reads a map from each video's id to its duration, timestamps and sentences."""
    if not any(isinstance(video, dict) and "sentences" in video for video in row.values()):
        yield row
        return
    for video_id, video in row.items():
        fields = dict(video) if isinstance(video, dict) else {}
        ranges = fields.pop("timestamps", None)
        sentences = fields.pop("sentences", None)
        if not (isinstance(ranges, list) and isinstance(sentences, list) and len(ranges) == len(sentences)):
            yield RowError(f"the video {video_id} does not have one of its timestamps for each of its sentences")
            continue
        for seconds, sentence in zip(ranges, sentences, strict=True):
            moment = _moment(video_id, seconds, sentence)
            yield moment if isinstance(moment, RowError) else moment | fields


def _moment(video_id: str, seconds: Any, sentence: Any) -> _Row | RowError:
    if not isinstance(seconds, list) or len(seconds) != 2:
        return RowError(f"its timestamp in the video {video_id} is {str(seconds)[:60]}, and must be [start, end]")
    return {"video_id": video_id, "start": seconds[0], "end": seconds[1], "sentence": sentence}


def _lvbench(row: _Row) -> Iterator[_Row]:
    """Reads a video that lists its questions under `qa`. Each question gets the video's other columns."""
    video = dict(row)
    questions = video.pop("qa", None)
    if isinstance(questions, list) and all(isinstance(question, dict) for question in questions):
        yield from (video | question for question in questions)
    else:
        yield row


_UNFOLD: dict[Layout, Callable[[_Row], Iterator[Any]]] = {
    "charades_sta": _charades_sta,
    "activitynet_captions": _activitynet_captions,
    "lvbench": _lvbench,
}
