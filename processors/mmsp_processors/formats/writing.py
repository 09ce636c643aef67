"""Writes turns as the columns of a row in OpenAI's format, from which `RowParser` reads the same turns again."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from mmsp_processors.conversation import RESULT_END, RESULT_START, MediaFile, Subtitles, Turn

_MISSING_FILE = "no subtitles"  # With an entry's `missing_subtitles`, any name that no file has stands for that text.


def prompt_columns(turns: Sequence[Turn], tools: Sequence[str]) -> dict[str, Any]:
    """Returns `messages`, in which no answer is trained, and the columns for any tools and subtitles."""
    columns: dict[str, Any] = {"messages": [_message(turn) for turn in turns]}
    if tools:
        columns["tools"] = [json.loads(tool) for tool in tools]
    subtitles = _subtitles_of_videos(turns)
    if any(subtitles):
        columns["subtitles"] = [(each.source or _MISSING_FILE) if each else None for each in subtitles]
        columns["subtitle_offset"] = next((each.offset for each in subtitles if each and each.source), 0.0)
    return columns


def subtitle_options(turns: Sequence[Turn]) -> dict[str, str]:
    """Returns the options that a dataset's entry needs for the subtitles of these turns."""
    options: dict[str, str] = {}
    for subtitles in filter(None, _subtitles_of_videos(turns)):
        options["subtitles"] = subtitles.mode
        if subtitles.stand_in:
            options["missing_subtitles"] = subtitles.stand_in
    return options


def _subtitles_of_videos(turns: Sequence[Turn]) -> list[Subtitles | None]:
    return [file.subtitles for turn in turns for file in turn.files if file.kind == "video"]


def _message(turn: Turn) -> dict[str, Any]:
    if turn.is_result:
        return {"role": "tool", "content": _content(_without_result_tags(turn.parts))}
    message: dict[str, Any] = {"role": turn.role, "content": _content(turn.parts)}
    if turn.role != "assistant":
        return message
    if answer := turn.answer:
        message["content"] = answer.text
        if answer.thought:
            message["reasoning_content"] = answer.thought
        if answer.calls:
            message["tool_calls"] = [{"type": "function", "function": json.loads(call)} for call in answer.calls]
    return message | {"loss": False}


def _without_result_tags(parts: Sequence[str | MediaFile]) -> list[str | MediaFile]:
    """Removes the outermost tags, which reading adds again. Those between two results stay."""
    inner = list(parts)
    inner[0] = str(inner[0]).removeprefix(RESULT_START)
    inner[-1] = str(inner[-1]).removesuffix(RESULT_END)
    return inner


def _content(parts: Sequence[str | MediaFile]) -> str | list[dict[str, Any]]:
    if all(isinstance(part, str) for part in parts):
        return "".join(map(str, parts))
    return [_content_part(part) for part in parts if part]


def _content_part(part: str | MediaFile) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = part.source if isinstance(part.source, str) else list(part.source)
    options = {name: value for name, value in asdict(part.options).items() if value is not None}
    return {"type": part.kind, part.kind: source, **options}
