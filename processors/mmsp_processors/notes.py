"""Collects notes on the parts of a row that training does not use as written, and words one notice for each."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

_LISTED_NAMES = 12
_UNREAD_COLUMNS = re.compile(r"(, the columns? .* (?:is|are)) not read\.")
# Each key lists the names of unread columns or fields that get the same advice.
_ADVICE_BY_NAMES = {
    "start end start_time end_time start_frame end_frame": (
        "To train on a part of a video, give its seconds as video_start and video_end."
    ),
    "num_frames raw_fps": "To choose a video's frames, give fps or nframes.",
    "subtitles subtitle subtitle_path": "To use a file of subtitles, set subtitles to prompt or interleaved.",
    "detail": "To choose an image's size, give max_pixels.",
    "chat_template_kwargs": "The config's enable_thinking applies to every row. Give fps and the like as columns.",
    "images image videos video": (
        "A row has one column for each kind of media, which its entry in dataset_info.json may name. "
        "A model that reads only text uses none."
    ),
    "system system_prompt history tools": (
        "To use it, name it under columns in dataset_info.json. A row with messages ignores its history column, "
        "and a row with a system message ignores its system column."
    ),
    "chosen rejected rejected_response rejected_messages rejected_images rejected_videos": (
        "The stages dpo and rm read one chosen and one rejected answer from a row, and the others none."
    ),
    "kto_tag label": "Only stage kto reads this label. The other stages train on every answer, good or bad.",
    "margin": "mmsp does not support a separate margin for each pair.",
}
_ADVICE = {name: advice for names, advice in _ADVICE_BY_NAMES.items() for name in names.split()}


class Note(NamedTuple):
    """Notes that differ only in `name` are reported in one sentence, with their names at the {} in `finding`."""

    finding: str
    name: str
    advice: str = ""


def absent_column(name: str) -> Note:
    return Note("no row has the column {}, which dataset_info.json names", name, "Check its spelling there.")


def is_filled(value: Any) -> bool:
    """Whether a value is present. A table has every column in every row, and pandas writes an empty cell as NaN."""
    if isinstance(value, float):
        return not math.isnan(value)
    if isinstance(value, str | list | dict):
        return bool(value)
    return value is not None


def note_unread(values: Mapping[Any, Any], read: Collection[str], what: str, notes: set[Note]) -> None:
    """Adds a note for each filled key of `values` that is not in `read`. `what` names such a key, as in "column"."""
    for name, value in values.items():
        if name not in read and is_filled(value):
            shown_name = str(name)[:60] or '""'
            notes.add(Note(f"the {what} {{}} is not read", shown_name, _ADVICE.get(name, "")))


def is_unread_column(note: Note, names: Collection[str]) -> bool:
    return note.finding == "the column {} is not read" and note.name.lower() in names


def beside_metrics(notice: str) -> str:
    """Rewords a notice of unread columns for a user whose own metrics get all columns."""
    return _UNREAD_COLUMNS.sub(r"\1 not shown to the model.", notice, count=1)


def sentences(dataset: str, counts: Mapping[Note, int], rows: int) -> list[str]:
    """Returns the notices for the user. `counts` says how many kept rows, of `rows` in all, have each note."""
    names_by_finding: dict[tuple[str, str], list[str]] = {}
    for note, count in sorted(counts.items()):
        if note != absent_column(note.name):
            name = f"{note.name} ({count:,} {'row' if count == 1 else 'rows'})"
        elif count == rows:
            name = note.name
        else:
            continue  # Some rows do have the column.
        names_by_finding.setdefault((note.finding, note.advice), []).append(name)
    lines = []
    for (finding, advice), names in names_by_finding.items():
        line = f"In the dataset {dataset}, {_with_names(finding, names)}. {advice}".rstrip()
        # Names come from users' files, and may hold what cannot be written as UTF-8.
        lines.append(line.encode(errors="backslashreplace").decode())
    return lines


def _with_names(finding: str, names: list[str]) -> str:
    """Puts the names into the finding, which turns plural for several."""
    if len(names) == 1:
        return finding.format(names[0])
    if len(names) > _LISTED_NAMES:
        names = [*names[:_LISTED_NAMES], f"{len(names) - _LISTED_NAMES:,} more"]
    plural = finding.replace(" {} is ", "s {} are ").replace("column {}", "columns {}")
    return plural.format(f"{', '.join(names[:-1])} and {names[-1]}")
