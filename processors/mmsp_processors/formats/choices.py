"""Refuses a multiple-choice row whose options or video were not read, since its letter could only be guessed."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from mmsp_processors.conversation import Turn
from mmsp_processors.errors import RowError
from mmsp_processors.formats.columns import Row
from mmsp_processors.formats.presets import preset_of
from mmsp_processors.formats.values import try_json

_LETTER = r"\s*\(?[A-Ja-j]\)?\.?\s*"
_LETTER_LABEL = re.compile(rf"{_LETTER}|<answer>{_LETTER}</answer>\s*")
# Matches options, answer_choices or candidates, and a column for each option, such as option0, choice_a or A.
_OPTION_COLUMN = re.compile(r"(\w+_)?(options|choices|candidates)|(option|choice|opt?)[_ ]?([a-j]|\d)|a\d|[a-j]")
_VIDEO_COLUMN = re.compile(r"(videos?|vid|clips?)([_ ]?(id|uid|name|path|file|filename|url)s?)?")
_VIDEO_FILE = re.compile(r".*\.(mp4|mkv|webm|avi|mov)", re.IGNORECASE)
_LISTED_OPTIONS = re.compile(r"\bA[.):：].*\bB[.):：]", re.DOTALL)  # noqa: RUF001


def check_choices(turns: Sequence[Turn], row: Row, sees_media: bool) -> None:
    """Checks a dialogue after all of its row has been read."""
    label = "".join(turns[-1].texts).rpartition("</think>")[2].strip()
    if not _LETTER_LABEL.fullmatch(label):
        return
    unread = row.unread()
    prompt = "\n".join(text for turn in turns[:-1] for text in turn.texts)
    missing = {}
    if option_columns := _unread_options(unread, prompt):
        missing["options"] = option_columns
    may_lack_video = sees_media and row.names.candidates["videos"] and not any(turn.files for turn in turns)
    if may_lack_video and (video_columns := _unread_videos(unread)):
        missing["video"] = video_columns
    if missing:
        parts = " or ".join(f"its {what} (in {', '.join(columns)})" for what, columns in missing.items())
        raise RowError(f"its label is an option's letter, and the model would not see {parts}; {_advice(missing, row)}")


def _unread_options(unread: Mapping[str, Any], prompt: str) -> list[str]:
    """Returns the unread columns that hold options, unless the prompt has those options too."""
    columns = [name for name in unread if _OPTION_COLUMN.fullmatch(name.lower())]
    is_lone_letter = len(columns) == 1 and len(columns[0]) == 1
    if not columns or is_lone_letter or _LISTED_OPTIONS.search(prompt):
        return []
    options = [option for name in columns for option in _texts(unread[name])]
    # A whole word is looked for, since the option 2 is in no way shown by a question on the year 2024.
    are_shown = all(re.search(rf"(?<!\w){re.escape(option)}(?!\w)", prompt) for option in options)
    return [] if are_shown else columns


def _texts(value: Any) -> list[str]:
    if isinstance(value, str) and isinstance(listed := try_json(value), list):
        value = listed
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    return [str(value).strip()]


def _unread_videos(unread: Mapping[str, Any]) -> list[str]:
    columns = []
    for name, value in unread.items():
        names_file = isinstance(value, str) and _VIDEO_FILE.fullmatch(value)
        if names_file or _VIDEO_COLUMN.fullmatch(name.lower()):
            columns.append(name)
    return columns


def _advice(missing: Mapping[str, list[str]], row: Row) -> str:
    if not row.names.templates and (preset := preset_of([row.published])):
        return f'give the dataset an entry in dataset_info.json with "preset": "{preset.path.stem}"'
    examples = []
    if columns := missing.get("options"):
        question = next((name for name in row.names.candidates["prompt"] if name in row.published), "question")
        placeholder = "<video>" if "video" in missing else ""
        examples.append(f'"prompt": "{placeholder}{{{{ {question} }}}}\\n{_options_template(columns)}"')
    if columns := missing.get("video"):
        column = columns[-1]
        extension = "" if _VIDEO_FILE.fullmatch(str(row.published.get(column))) else ".mp4"
        examples.append(f'"videos": "{{{{ {column} }}}}{extension}"')
    return (
        f'give the dataset an entry in dataset_info.json with "templates": {{{", ".join(examples)}}}, '
        "or list those columns in its ignored_columns"
    )


def _options_template(columns: Sequence[str]) -> str:
    listed = columns[0] if len(columns) == 1 else f"[{', '.join(columns)}]"
    return f"{{% for option in {listed} %}}{{{{ loop.index0 | letter }}}}. {{{{ option }}}}\\n{{% endfor %}}"
