"""A list of messages in any of the common spellings, as turns whose media are not yet bound to files."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mmsp_processors.catalogue import Tags
from mmsp_processors.conversation import MediaKind, Role
from mmsp_processors.errors import RowError

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "function_call": "call",
    "tool_call": "call",
    "observation": "result",
    "tool": "result",
    "tool_response": "result",
}
_THOUGHT_FIRST = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


@dataclass(frozen=True)
class Inline:
    """An image or video that stands in a content list. With no `value`, it is the next one of the row's column."""

    kind: MediaKind
    value: Any = None


@dataclass(frozen=True)
class Message:
    role: Role
    parts: tuple[str | Inline, ...]
    trained: bool = True


def parse_json(value: Any, what: str) -> Any:
    """Tables and LLaMA-Factory's files hold nested values as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise RowError(f"{what} is not valid JSON: {error}") from None


def read_messages(listed: Any, tags: Tags, column: str) -> list[Message]:
    """Tool calls and results become text in Qwen's markup, with consecutive ones in one turn."""
    listed = parse_json(listed, column)
    if not isinstance(listed, list) or not all(isinstance(message, dict) for message in listed):
        raise RowError(f"{column} is not a list of messages")
    roles = _ROLES | {tags.system_tag: "system", tags.user_tag: "user", tags.assistant_tag: "assistant"}
    roles |= {tags.function_tag: "call", tags.observation_tag: "result"}
    messages: list[Message] = []
    previous = None
    for raw in listed:
        name = _first(raw, tags.role_tag, "role", "from")
        if (role := roles.get(str(name))) is None:
            raise RowError(f"a message's role is {name}, which is none of {', '.join(roles)}")
        message = _message(raw, role, _first(raw, tags.content_tag, "content", "value"))
        if (previous, role) in (("call", "call"), ("assistant", "call"), ("result", "result")):
            earlier = messages.pop()
            message = replace(message, parts=(*earlier.parts, *["\n"] * any(earlier.parts), *message.parts))
        messages.append(message)
        previous = role
    return messages


def _first(values: dict[str, Any], *keys: str) -> Any:
    for key in keys:
        if (value := values.get(key)) is not None:
            return value
    return None


def _message(raw: dict[str, Any], role: str, content: Any) -> Message:
    trained = _first(raw, "loss", "weight") not in (False, "false")
    if role == "call":
        thought = _THOUGHT_FIRST.match(content) if isinstance(content, str) else None
        opening, calls = (thought[0], content[thought.end() :]) if thought else ("", content)
        return Message("assistant", (opening + _calls(calls),), trained)
    if role == "result":
        parts = read_content(content if isinstance(content, str | list) else json.dumps(content, ensure_ascii=False))
        return Message("user", ("<tool_response>\n", *parts, "\n</tool_response>"))
    if role != "assistant":
        return Message("system" if role == "system" else "user", read_content(content))
    parts = read_content(content or "" if raw.get("tool_calls") else content)
    if raw.get("tool_calls"):
        parts = (*parts, *["\n"] * any(parts), _calls(raw["tool_calls"]))
    if reasoning := raw.get("reasoning_content"):
        parts = ("<think>\n" + str(reasoning).strip("\n") + "\n</think>\n\n", *parts)
    return Message("assistant", parts, trained)


def _calls(value: Any) -> str:
    calls, texts = parse_json(value, "a function call"), []
    for call in calls if isinstance(calls, list) else [calls]:
        call = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(call, dict) or "name" not in call:
            raise RowError("a function call has no name")
        named = {"name": call["name"], "arguments": parse_json(call.get("arguments") or {}, "a call's arguments")}
        texts.append(f"<tool_call>\n{json.dumps(named, ensure_ascii=False, default=str)}\n</tool_call>")
    return "\n".join(texts)


def read_content(content: Any) -> tuple[str | Inline, ...]:
    if isinstance(content, str | int | float):
        return (str(content),)
    if not isinstance(content, list):
        raise RowError("a message has no text")
    return tuple(map(_part, content))


def _part(part: Any) -> str | Inline:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise RowError("a content list holds something that is neither text nor an object")
    kind = str(part.get("type") or next((key for key, value in part.items() if value is not None), None))
    if kind == "text" and isinstance(part.get("text"), str):
        return part["text"]
    if kind not in ("image", "image_url", "video", "video_url"):
        raise RowError(f"a content list holds a part of type {kind}; mmsp reads text, image and video")
    if own := [key for key in ("video_start", "video_end") if part.get(key) is not None]:
        raise RowError(f"a video has {own[0]}, and mmsp reads whole clips only")
    value = _first(part, kind, "path", "url")
    value = value["url"] if isinstance(value, dict) and "url" in value else value
    return Inline("image" if kind.startswith("image") else "video", value)


def check_order(messages: Sequence[Message]) -> None:
    roles = [message.role for message in messages]
    dialogue = roles[1:] if roles[:1] == ["system"] else roles
    if roles[-1:] != ["assistant"]:
        raise RowError("it does not end with an answer")
    if dialogue != ["user", "assistant"] * (len(dialogue) // 2):
        raise RowError(f"its roles are out of order: {', '.join(roles)}")
    answers = [message for message in messages if message.role == "assistant"]
    if any(isinstance(part, Inline) for message in answers for part in message.parts):
        raise RowError("an answer holds an image or a video")
    if not any(str(part).strip() for part in messages[-1].parts):
        raise RowError("its answer is empty, so it has no supervised token")


def read_tools(value: Any) -> tuple[str, ...]:
    tools = parse_json(value, "tools") if value else []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise RowError("tools is not a list of objects")
    wrapped = [tool if tool.get("type") == "function" else {"type": "function", "function": tool} for tool in tools]
    return tuple(json.dumps(tool, ensure_ascii=False, default=str) for tool in wrapped)
