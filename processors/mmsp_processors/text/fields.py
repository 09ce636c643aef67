"""Writes messages as a client does at inference, with `reasoning_content`, `tool_calls` and the role `tool`."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mmsp_processors.conversation import RESULT_END, RESULT_START, Answer
from mmsp_processors.errors import RowError
from mmsp_processors.text.tokenizer import sealed

_BLOCK = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


class Message(NamedTuple):
    """A turn as escaped text, with marks in place of its media. The last two fields are the turn's."""

    role: str
    text: str
    answer: Answer | None = None
    is_result: bool = False


def as_fields(messages: Sequence[Message]) -> Iterator[dict[str, Any]]:
    for role, text, answer, is_result in messages:
        if is_result:
            results = text.removeprefix(RESULT_START).removesuffix(RESULT_END)
            for result in results.split(f"{RESULT_END}\n{RESULT_START}"):
                yield {"role": "tool", "content": result}
        elif role == "assistant":
            yield _answer(answer or Answer(text))
        else:
            yield {"role": role, "content": text}


def _answer(answer: Answer) -> dict[str, Any]:
    """Moves all thinking to `reasoning_content`, since Qwen3.8 would write an empty block before one in the text."""
    text = answer.text
    thoughts = [answer.thought]
    if not answer.thought and "</think>" in text and "<think>" not in text:
        text = f"<think>{text}"  # These models write no opening tag, since their prompt holds it.
    while block := _BLOCK.match(text):
        thoughts.append(block[1])
        text = text[block.end() :]
    if text.lstrip().startswith("<think>"):
        raise RowError("an answer opens <think> and never closes it; add </think> where the thinking ends")
    distinct = dict.fromkeys(thought.strip() for thought in thoughts if thought.strip())
    fields: dict[str, Any] = {"role": "assistant", "content": text, "reasoning_content": "\n\n".join(distinct)}
    if answer.calls:
        fields["tool_calls"] = [_call(call) for call in answer.calls]
    return fields


def _call(text: str) -> dict[str, Any]:
    call = json.loads(text)
    if not isinstance(call["arguments"], dict):
        raise RowError("a call's arguments are not an object, and the chat template needs a name for each")
    # The template writes > after each name, which must not complete a control token.
    arguments = {sealed(name): value for name, value in call["arguments"].items()}
    return {"type": "function", "function": {"name": sealed(str(call["name"])), "arguments": arguments}}
