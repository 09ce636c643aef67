"""Reads the subtitles in a file: SRT, VTT and the other formats of pysubs2, or LongVideoBench's JSON."""

import html
import math
import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import pysubs2

from mmsp_processors.conversation import Cue
from mmsp_processors.errors import RowError
from mmsp_processors.formats.text_files import open_text
from mmsp_processors.formats.values import parse_json

SUFFIXES = (".srt", ".vtt", ".json", ".ass", ".ssa", ".ttml")
_FORMATS = {".srt": "srt", ".vtt": "vtt"}  # pysubs2 tells any other by its content.
# The tags that style a subtitle or time its words. Any other, such as <video>, is a part of its text.
_STYLE = re.compile(r"</?(?:[ibusv]|c|font|lang|ruby|rt)(?:[ .][^<>]*)?>|<[\d:.]+>|\{\\[^{}]*\}", re.IGNORECASE)
_NOT_CUES = re.compile(r"^(?:NOTE|STYLE|REGION)\b.*(?:\n.+)*|^.+\n(?=.*-->)", re.MULTILINE)


def read_cues(path: str) -> tuple[Cue, ...]:
    """Returns the subtitles that have any text, in the order of their starts. Each is one line without styling."""
    try:
        status = os.stat(path)
        return _read_once(path, status.st_size, status.st_mtime_ns)
    except OSError as error:
        raise RowError(f"the subtitles {path} cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise RowError(f"the subtitles {path} are not valid Unicode; save the file as UTF-8") from None


@lru_cache(maxsize=16)  # Many questions on one video usually stand together.
def _read_once(path: str, *_stamp: int) -> tuple[Cue, ...]:
    with open_text(Path(path)) as file:
        text = file.read()
    text.encode()  # Bytes that were not UTF-8 raise here.
    if not text.strip():
        return ()
    is_json = path.lower().endswith(".json")
    cues = _from_json(text, path) if is_json else _from_pysubs2(text, path)
    in_one_line = [cue._replace(text=" ".join(cue.text.split())) for cue in cues]
    return tuple(sorted((cue for cue in in_one_line if cue.text), key=lambda cue: cue.start))


def _from_pysubs2(text: str, path: str) -> list[Cue]:
    file_format = _FORMATS.get(Path(path).suffix.lower())
    if file_format == "vtt":
        text = _NOT_CUES.sub("", text)  # pysubs2 would add comments and cues' names to the cue before them.
    try:
        events = pysubs2.SSAFile.from_string(text, format_=file_format, keep_html_tags=True)
    except (pysubs2.exceptions.Pysubs2Error, ValueError) as error:
        raise RowError(f"the subtitles {path} cannot be read as SRT or VTT: {error}") from None
    if not events and text.split(maxsplit=1)[0] != "WEBVTT":
        raise RowError(f"the subtitles {path} have no line of times, such as 00:00:01,000 --> 00:00:02,500")
    cues = []
    for event in events:
        plain = _STYLE.sub("", event.text.replace(r"\N", " "))
        if file_format == "vtt":
            plain = html.unescape(plain)
        if not event.is_comment:
            cues.append(Cue(event.start / 1000, event.end / 1000, plain))
    return cues


def _from_json(text: str, path: str) -> list[Cue]:
    items = parse_json(text, f"the file of subtitles {path}")
    forms = '{"start": "00:00:01.000", "end": "00:00:02.500", "line": TEXT} or {"timestamp": [1.0, 2.5], "text": TEXT}'
    if not isinstance(items, list):
        raise RowError(f"the subtitles {path} are not a list of {forms}")
    cues = []
    for number, item in enumerate(items):
        try:
            cues.append(_json_cue(item))
        except (KeyError, TypeError, ValueError):
            raise RowError(f"in the subtitles {path}, item {number} is not {forms}") from None
    return cues


def _json_cue(item: dict[str, Any]) -> Cue:
    start, end = item["timestamp"] if "timestamp" in item else (item["start"], item["end"])
    text = item["line"] if "line" in item else item["text"]
    # Whisper gives its last line no end.
    return Cue(_seconds(start), math.inf if end is None else _seconds(end), str(text or ""))


def _seconds(time: Any) -> float:
    """Reads a number of seconds, or a time such as 01:02:03.5."""
    seconds = 0.0
    for part in str(time).replace(",", ".").split(":"):
        seconds = 60 * seconds + float(part)
    return seconds
