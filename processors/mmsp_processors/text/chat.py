"""Writes a dialogue in a chat template's format, and splits the text into prompts and answers."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from mmsp_processors.errors import DataError, RowError
from mmsp_processors.notes import Note
from mmsp_processors.text.fields import Message, as_fields
from mmsp_processors.text.rendering import Renderer
from mmsp_processors.text.templates import TEMPLATES, own_template
from mmsp_processors.text.tokenizer import sealed

Exchange = tuple[str, str]  # The text since the last answer, and the next answer through its end marker.

# Lazy `.*?` would test for the end marker at every character.
_ANSWER = re.compile(r"(?<=<\|im_start\|>assistant\n)([^<]*+(?:<(?!\|im_end\|>)[^<]*+)*+<\|im_end\|>\n?)")
_SYSTEM = re.compile(r"<\|im_start\|>system\n(.*?)<\|im_end\|>\n", re.DOTALL)
_THOUGHT = re.compile(r"<think>.*?</think>\n*", re.DOTALL)
_EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
_THIRD_NEWLINE = "</think>\n\n\n"
# The wording that Qwen's models were trained on.
_TOOLS = (
    "# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n%s\n</tools>\n\n"
    "For each function call, return a json object with function name and arguments within <tool_call></tool_call> "
    'XML tags:\n<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
)
TOOLS_PHRASE = " may call one or more functions to assist with the user"  # Its tokens do not depend on their context.
_UNTRAINED = "the thinking in {} is not trained"
_THINKING_OFF = Note(_UNTRAINED, "answers", "To train it, set enable_thinking, with no _nothink template.")
_EARLIER_THINKING = Note(
    _UNTRAINED,
    "earlier answers",
    "As at inference, the template drops it before the user's last message. To train it, end a row at each answer.",
)


class Chat(ABC):
    def __init__(self, system: str | None, enable_thinking: bool | None) -> None:
        self._system, self._enable_thinking = system, enable_thinking

    def render(
        self, messages: Sequence[Message], tools: Sequence[str], last_only: bool, notes: set[Note]
    ) -> list[Exchange]:
        """`messages` end with an answer. With `last_only`, the earlier answers are only a part of its prompt."""
        if self._system and messages[0].role != "system":
            messages = [Message("system", self._system), *messages]
        exchanges = self._exchanges(messages, tools, last_only, notes)
        if len(exchanges) != [message.role for message in messages].count("assistant"):
            raise RowError("the model's chat template drops or adds an answer; set the key template to use another")
        return exchanges

    @abstractmethod
    def _exchanges(
        self, messages: Sequence[Message], tools: Sequence[str], last_only: bool, notes: set[Note]
    ) -> list[Exchange]: ...


class _FactoryChat(Chat):
    """ChatML with LLaMA-Factory's rule for thinking: every trained answer has a block, or none gets one."""

    def __init__(self, thinks: bool, system: str | None, enable_thinking: bool | None) -> None:
        super().__init__(system, enable_thinking)
        self._thinks = thinks

    def _exchanges(
        self, messages: Sequence[Message], tools: Sequence[str], last_only: bool, notes: set[Note]
    ) -> list[Exchange]:
        if messages[0].role == "system" and not messages[0].text:  # LLaMA-Factory takes it for none.
            messages = [Message("system", self._system), *messages[1:]] if self._system else messages[1:]
        if self._thinks:
            messages = [_with_opening_tag(message) for message in messages]
        text = "".join([f"<|im_start|>{message.role}\n{message.text}<|im_end|>\n" for message in messages])
        exchanges = _split(_with_tools(text, tools))
        if not self._thinks:
            return exchanges
        history = [(prompt, _without_thoughts(answer)) for prompt, answer in exchanges[:-1]] if last_only else []
        return history + [self._with_block(*exchange) for exchange in exchanges[len(history) :]]

    def _with_block(self, prompt: str, answer: str) -> Exchange:
        if self._enable_thinking is False:
            return prompt + _EMPTY_THOUGHT, _without_thoughts(answer)
        if "<think>" in answer or "</think>" in answer:
            return prompt, answer.replace(f"{_THIRD_NEWLINE}<tool_call>\n", "</think>\n\n<tool_call>\n")
        return (prompt, _EMPTY_THOUGHT + answer) if self._enable_thinking else (prompt + _EMPTY_THOUGHT, answer)


class _JinjaChat(Chat):
    """A template that gets each message as text. Qwen-VL's ignore tools, so those are written here, in JSON."""

    def __init__(self, renderer: Renderer, system: str | None, enable_thinking: bool | None) -> None:
        super().__init__(system, enable_thinking)
        self._renderer = renderer
        ways = (False, True) if enable_thinking is None else (enable_thinking,)
        self._openings = [opening for thinks in ways if (opening := renderer.opening(thinks))]

    def _exchanges(
        self, messages: Sequence[Message], tools: Sequence[str], last_only: bool, notes: set[Note]
    ) -> list[Exchange]:
        listed = [{"role": message.role, "content": message.text} for message in messages]
        thinks = self._enable_thinking is not False
        exchanges = _split(_with_tools(self._renderer.render(listed, thinks), tools))
        return self._opened(exchanges or self._by_prefixes(listed, thinks), last_only)

    def _opened(self, exchanges: list[Exchange], last_only: bool) -> list[Exchange]:
        """Moves what the generation prompt holds of a thinking block from each answer to its prompt."""
        for place, (prompt, answer) in enumerate(exchanges if self._openings else ()):
            is_last = place == len(exchanges) - 1
            if (is_last or not last_only) and (opening := next(filter(answer.startswith, self._openings), "")):
                # In a later prompt, the two newlines of an empty block are one token.
                if not is_last and answer.startswith(_EMPTY_THOUGHT):
                    opening = max(opening, "<think>\n\n", key=len)
                exchanges[place] = prompt + opening, answer.removeprefix(opening)
            elif is_last and _EMPTY_THOUGHT in self._openings and "</think>" not in answer:
                # Some templates write the empty block only in the generation prompt, which the answer must follow.
                exchanges[place] = prompt + _EMPTY_THOUGHT, answer
        return exchanges

    def _by_prefixes(self, messages: list[dict[str, str]], thinks: bool) -> list[Exchange]:
        """Finds the answers in a template without Qwen's markers, as the text that follows each generation prompt."""
        exchanges, done, render = [], "", self._renderer.render
        for place, message in enumerate(messages):
            if message["role"] == "assistant":
                prompt, whole = render(messages[:place], thinks, prompt=True), render(messages[: place + 1], thinks)
                if not (prompt.startswith(done) and whole.startswith(prompt)):
                    raise RowError("the model's chat template rewrites earlier turns, so its answers cannot be found")
                exchanges.append((prompt[len(done) :], whole[len(prompt) :]))
                done = whole
        return exchanges


class _XmlChat(_JinjaChat):
    """A template in Qwen3.5's format, which writes the thinking, the tools and the calls itself."""

    def _exchanges(
        self, messages: Sequence[Message], tools: Sequence[str], last_only: bool, notes: set[Note]
    ) -> list[Exchange]:
        listed = list(as_fields(messages))
        answers = [message for message in listed if message["role"] == "assistant"]
        for answer in answers if self._enable_thinking is False else ():
            if answer["reasoning_content"]:
                answer["reasoning_content"] = ""
                notes.add(_THINKING_OFF)
        # Qwen3.8's system message depends on this, so with null it must suit the last answer.
        thinks = self._enable_thinking or bool(answers[-1]["reasoning_content"])
        exchanges = _split(self._renderer.render(listed, thinks, list(map(json.loads, tools))))
        for answer, (_, text) in zip(() if last_only else answers, exchanges, strict=False):
            if answer["reasoning_content"] and not text.startswith("<think>"):
                notes.add(_EARLIER_THINKING)
        return self._opened(exchanges, last_only)


def open_chat(tokenizer: Any, name: str | None, default_system: str | None, enable_thinking: bool | None) -> Chat:
    """The template of that name, or else the checkpoint's own."""
    if name is None:
        renderer = Renderer(own_template(tokenizer), tokenizer)
        return (_XmlChat if renderer.is_xml() else _JinjaChat)(renderer, default_system, enable_thinking)
    if (named := TEMPLATES.get(name)) is None:
        raise DataError(f"template: {name} is not one of {', '.join(TEMPLATES)}. Omit it to use the model's own.")
    if "<|im_start|>" not in tokenizer.get_added_vocab():
        raise DataError(f"template: {name} needs the token <|im_start|>, which this model lacks. Omit the key.")
    system = named.system if default_system is None else default_system
    if named.xml:
        return _XmlChat(Renderer(named.xml.jinja(), tokenizer), system, named.thinking(enable_thinking))
    return _FactoryChat(named.thinks, system, enable_thinking)


def _split(text: str) -> list[Exchange]:
    pieces = _ANSWER.split(text)
    return list(zip(pieces[::2], pieces[1::2], strict=False))


def _with_opening_tag(message: Message) -> Message:
    """A model whose prompt opens the thinking writes only the closing tag, and datasets keep its answers that way."""
    thought, closed, said = message.text.partition("</think>")
    if message.role != "assistant" or not closed or "<think>" in thought:
        return message
    return message._replace(text="<think>\n" + thought.strip("\n") + "\n</think>\n\n" + said.lstrip("\n"))


def _without_thoughts(answer: str) -> str:
    return "".join(map(sealed, _THOUGHT.split(answer))).lstrip("\n")


def _with_tools(text: str, tools: Sequence[str]) -> str:
    """Adds the tools, and the instruction to call them in JSON, to the system turn."""
    if not tools:
        return text
    if not text.startswith("<|im_start|>"):
        raise RowError("it has tools, and the model's chat template does not use Qwen's <|im_start|> format")
    system = _SYSTEM.match(text)
    content = (f"{system[1]}\n\n" if system else "") + _TOOLS % "\n".join(tools)
    return f"<|im_start|>system\n{content}<|im_end|>\n{text[system.end() if system else 0 :]}"
