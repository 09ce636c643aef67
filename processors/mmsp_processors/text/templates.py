"""Renders messages with a chat template, and splits the text into prompts and answers."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from mmsp_processors.errors import DataError, RowError

Message = tuple[str, str]  # Role and escaped text.
Exchange = tuple[str, str]  # The text since the last answer, and the next answer through its end marker.

_ANSWER = re.compile(r"(?<=<\|im_start\|>assistant\n)(.*?<\|im_end\|>\n?)", re.DOTALL)
_THOUGHT = re.compile(r"<think>.*?</think>\n*", re.DOTALL)
_EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
# The wording that Qwen's models were trained on.
_TOOLS = (
    "# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n%s\n</tools>\n\n"
    "For each function call, return a json object with function name and arguments within <tool_call></tool_call> "
    'XML tags:\n<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
)
_SYSTEM = re.compile(r"<\|im_start\|>system\n(.*?)<\|im_end\|>\n", re.DOTALL)


@dataclass(frozen=True)
class _Named:
    system: str = ""
    thinks: bool = False


TEMPLATES = {
    "qwen": _Named("You are Qwen, created by Alibaba Cloud. You are a helpful assistant."),
    "qwen2_vl": _Named("You are a helpful assistant."),
    "qwen3": _Named(thinks=True),
    "qwen3_vl": _Named(thinks=True),
    "qwen3_nothink": _Named(),
    "qwen3_vl_nothink": _Named(),
}


class Chat:
    """One of LLaMA-Factory's templates by name, or else the checkpoint's own."""

    def __init__(
        self, tokenizer: Any, name: str | None, default_system: str | None, enable_thinking: bool | None
    ) -> None:
        self._tokenizer, self._enable_thinking = tokenizer, enable_thinking
        if name is not None and name not in TEMPLATES:
            raise DataError(f"template: {name} is not one of {', '.join(TEMPLATES)}. Omit it to use the model's own.")
        self._named = TEMPLATES[name] if name else None
        self._template = None if name else _own_template(tokenizer)
        if name and "<|im_start|>" not in tokenizer.get_added_vocab():
            raise DataError(f"template: {name} needs the token <|im_start|>, which this model lacks. Omit the key.")
        self._system = self._named.system if self._named and default_system is None else default_system

    def render(self, messages: Sequence[Message], tools: Sequence[str] = (), last_only: bool = False) -> list[Exchange]:
        """`messages` end with an answer. With `last_only` a thinking template drops earlier answers' <think>."""
        if self._system and messages[0][0] != "system":
            messages = [("system", self._system), *messages]
        if self._named:
            text = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in messages)
        else:
            text = self._apply(messages)
        pieces = _ANSWER.split(_with_tools(text, tools) if tools else text)
        exchanges = list(zip(pieces[::2], pieces[1::2], strict=False)) or self._by_prefixes(messages)
        if len(exchanges) != sum(role == "assistant" for role, _ in messages):
            raise RowError("the model's chat template drops or adds an answer; set the key template to use another")
        if not last_only:
            return [self._place_thought(*exchange) for exchange in exchanges]
        thinks = self._named and self._named.thinks
        history = [(prompt, _THOUGHT.sub("", answer) if thinks else answer) for prompt, answer in exchanges[:-1]]
        return [*history, self._place_thought(*exchanges[-1])]

    def _place_thought(self, prompt: str, answer: str) -> Exchange:
        if self._named and self._named.thinks:
            if self._enable_thinking is False:
                return prompt + _EMPTY_THOUGHT, _THOUGHT.sub("", answer)
            if "<think>" not in answer and "</think>" not in answer:
                return (prompt, _EMPTY_THOUGHT + answer) if self._enable_thinking else (prompt + _EMPTY_THOUGHT, answer)
        elif not self._named and not self._enable_thinking and answer.startswith(_EMPTY_THOUGHT):
            return prompt + _EMPTY_THOUGHT, answer.removeprefix(_EMPTY_THOUGHT)
        return prompt, answer

    def _apply(self, messages: Sequence[Message], prompt: bool = False) -> str:
        listed = [{"role": role, "content": content} for role, content in messages]
        options = {"add_generation_prompt": prompt, "enable_thinking": self._enable_thinking is not False}
        try:
            return self._tokenizer.apply_chat_template(listed, chat_template=self._template, tokenize=False, **options)
        except TemplateError as error:
            raise RowError(f"the model's chat template refuses it: {error}") from None

    def _by_prefixes(self, messages: Sequence[Message]) -> list[Exchange]:
        """Finds the answers in a template without Qwen's markers, as the text that follows each generation prompt."""
        exchanges, done = [], ""
        for place, (role, _) in enumerate(messages):
            if role == "assistant":
                prompt, whole = self._apply(messages[:place], prompt=True), self._apply(messages[: place + 1])
                if not (prompt.startswith(done) and whole.startswith(prompt)):
                    raise RowError("the model's chat template rewrites earlier turns, so its answers cannot be found")
                exchanges.append((prompt[len(done) :], whole[len(prompt) :]))
                done = whole
        return exchanges


def _with_tools(text: str, tools: Sequence[str]) -> str:
    """Adds the tools to the system turn. The template does not get them, since Qwen-VL's templates ignore tools."""
    if not text.startswith("<|im_start|>"):
        raise RowError("it has tools, and the model's chat template does not use Qwen's <|im_start|> format")
    system = _SYSTEM.match(text)
    content = (f"{system[1]}\n\n" if system else "") + _TOOLS % "\n".join(tools)
    return f"<|im_start|>system\n{content}<|im_end|>\n{text[system.end() if system else 0 :]}"


def _own_template(tokenizer: Any) -> str:
    # Published VL checkpoints keep the template that inference uses in the processor's file.
    processors = Path(tokenizer.name_or_path) / "chat_template.json"
    if processors.is_file():
        return json.loads(processors.read_bytes())["chat_template"]
    if not tokenizer.chat_template:
        raise DataError(f"The model has no chat template. Set template to one of {', '.join(TEMPLATES)}.")
    return tokenizer.get_chat_template()
