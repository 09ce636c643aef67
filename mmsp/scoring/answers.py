"""Reads a line of `generated_predictions.jsonl` as the answer that is scored.

Every score is computed from these lines, so stored answers get the same scores again. A line's `scored` holds the texts
that its other fields do not give, such as an answer with its special tokens.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Line = dict[str, Any]
Message = dict[str, str]

_ROLE = re.compile(r"^(system|user|assistant)\n", re.MULTILINE)
# An answer may be marked as in <answer>B</answer>, \boxed{B} or \boxed{\text{B}}.
_BRACED = r"(?:[^{}]|\{[^{}]*\})*+"
_TAGGED = re.compile(
    rf"<answer>(.*?)(?:</answer>|$)|\\boxed\{{(?:\\text\w*\{{|\\math\w*\{{)?({_BRACED})\}}", re.DOTALL | re.IGNORECASE
)


@dataclass(frozen=True)
class Answer:
    """A model's answer to one row. Its texts keep their thinking and their special tokens."""

    text: str
    label: str  # It is empty for a row without one.
    messages: list[Message] = field(default_factory=list)  # The prompt, without its media.
    # These two differ from the first two only in their boxes, which are in the model's own coordinates.
    model_text: str | None = None
    model_label: str | None = None
    tokens: list[int] | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, line: Line, columns: Mapping[str, Any]) -> "Answer":
        texts = line | line.get("scored", {})
        messages = texts.get("messages") or split_messages(line["prompt"])
        opening = ""
        if messages[-1]["role"] == "assistant":
            opening = messages[-1]["content"]
            messages = messages[:-1]
        # Some chat templates open the thinking themselves, and it belongs to the answer.
        if not opening.rstrip().endswith("<think>"):
            opening = ""

        def reopened(text: str | None) -> str | None:
            return text and opening + text

        return cls(
            text=opening + texts["predict"],
            label=reopened(texts["label"]) or "",
            messages=messages,
            model_text=reopened(texts.get("model_predict")),
            model_label=reopened(texts.get("model_label")),
            tokens=line.get("tokens"),
            columns=columns,
        )

    @property
    def question(self) -> str:
        return "\n".join(message["content"] for message in self.messages)

    @property
    def reply(self) -> str:
        return without_thinking(self.text)

    @property
    def expected(self) -> str:
        """The label without its thinking."""
        return without_thinking(self.label)


def split_messages(prompt: str) -> list[Message]:
    """Divides a prompt's text at the lines that name a role. A prompt without such lines is one user's message."""
    before, *parts = _ROLE.split(prompt)
    if before or not parts:
        return [{"role": "user", "content": prompt}]
    roles = parts[::2]
    contents = parts[1::2]
    return [
        {"role": role, "content": content if number == len(roles) else content.removesuffix("\n")}
        for number, (role, content) in enumerate(zip(roles, contents, strict=True), start=1)
    ]


def without_thinking(text: str, prompt: str = "") -> str:
    """Returns what follows the thinking, which the prompt may have opened. That is empty if the thinking never ends."""
    _, closing_tag, reply = text.rpartition("</think>")
    is_opened = prompt.rstrip().endswith("<think>") or text.lstrip().startswith("<think>")
    return "" if is_opened and not closing_tag else reply.strip()


def tagged_part(text: str) -> str | None:
    """Returns what stands in the last `<answer>` tag or `\\boxed{}`, if there is one."""
    tagged = _TAGGED.findall(text)
    return "".join(tagged[-1]).strip() if tagged else None


def final_part(text: str) -> str:
    """Returns the tagged part of a text, or else all of it."""
    tagged = tagged_part(text)
    return text if tagged is None else tagged
