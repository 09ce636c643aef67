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

# A lazy `.*?` would test for the end marker at every character.
_ANSWER = re.compile(r"(?<=<\|im_start\|>assistant\n)([^<]*+(?:<(?!\|im_end\|>)[^<]*+)*+<\|im_end\|>\n?)")
_SYSTEM = re.compile(r"<\|im_start\|>system\n(.*?)<\|im_end\|>\n", re.DOTALL)
_THOUGHT = re.compile(r"<think>.*?</think>\n*", re.DOTALL)
_EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
_OPEN_EMPTY_THOUGHT = "<think>\n\n"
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
    """A chat template, with the system message for rows that have none."""

    def __init__(self, system: str | None, enable_thinking: bool | None) -> None:
        self._system = system
        self._enable_thinking = enable_thinking

    def render(
        self, messages: Sequence[Message], tools: Sequence[str], last_only: bool, notes: set[Note]
    ) -> list[Exchange]:
        """Returns an exchange for each answer in `messages`, which must end with one.

        With `last_only`, the earlier answers are written as a part of the last one's prompt.
        """
        if self._system and messages[0].role != "system":
            messages = [Message("system", self._system), *messages]
        exchanges = self._exchanges(messages, tools, last_only, notes)
        roles = [message.role for message in messages]
        if len(exchanges) != roles.count("assistant"):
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
        history = exchanges[:-1] if last_only else []
        trained = exchanges[len(history) :]
        history = [(prompt, _without_thoughts(answer)) for prompt, answer in history]
        return history + [self._with_block(prompt, answer) for prompt, answer in trained]

    def _with_block(self, prompt: str, answer: str) -> Exchange:
        """Gives an exchange its thinking block. An empty one is trained only if `enable_thinking` is true."""
        if self._enable_thinking is False:
            return prompt + _EMPTY_THOUGHT, _without_thoughts(answer)
        if "<think>" in answer or "</think>" in answer:
            return prompt, answer.replace("</think>\n\n\n<tool_call>\n", "</think>\n\n<tool_call>\n")
        if self._enable_thinking:
            return prompt, _EMPTY_THOUGHT + answer
        return prompt + _EMPTY_THOUGHT, answer


class _JinjaChat(Chat):
    """A template that gets each message as text. Qwen-VL's ignore tools, so those are written here, in JSON."""

    def __init__(self, renderer: Renderer, system: str | None, enable_thinking: bool | None) -> None:
        super().__init__(system, enable_thinking)
        self._renderer = renderer
        thinking_modes = (False, True) if enable_thinking is None else (enable_thinking,)
        openings = [renderer.opening(thinks) for thinks in thinking_modes]
        # These are the parts of a thinking block that the generation prompt may end with.
        self._openings = [opening for opening in openings if opening]

    def _exchanges(
        self, messages: Sequence[Message], tools: Sequence[str], last_only: bool, notes: set[Note]
    ) -> list[Exchange]:
        fields = [{"role": message.role, "content": message.text} for message in messages]
        thinks = self._enable_thinking is not False
        exchanges = _split(_with_tools(self._renderer.render(fields, thinks), tools))
        if not exchanges:
            exchanges = self._by_prefixes(fields, thinks)
        return self._with_openings_in_prompts(exchanges, last_only)

    def _with_openings_in_prompts(self, exchanges: list[Exchange], last_only: bool) -> list[Exchange]:
        """Moves what the generation prompt holds of a thinking block from each trained answer to its prompt."""
        if not self._openings or not exchanges:
            return exchanges
        *earlier, last = exchanges
        if not last_only:
            earlier = [self._move_opening(exchange, is_last=False) for exchange in earlier]
        return [*earlier, self._move_opening(last, is_last=True)]

    def _move_opening(self, exchange: Exchange, is_last: bool) -> Exchange:
        prompt, answer = exchange
        opening = next((opening for opening in self._openings if answer.startswith(opening)), "")
        if opening:
            # In a later prompt, the two newlines of an empty block are one token.
            if not is_last and answer.startswith(_EMPTY_THOUGHT):
                opening = max(opening, _OPEN_EMPTY_THOUGHT, key=len)
            return prompt + opening, answer.removeprefix(opening)
        if is_last and _EMPTY_THOUGHT in self._openings and "</think>" not in answer:
            # Some templates write the empty block only in the generation prompt, which the answer must follow.
            return prompt + _EMPTY_THOUGHT, answer
        return exchange

    def _by_prefixes(self, messages: list[dict[str, str]], thinks: bool) -> list[Exchange]:
        """Finds the answers in a template without Qwen's markers, as the text that follows each generation prompt."""
        exchanges = []
        earlier_text = ""
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            prompt = self._renderer.render(messages[:index], thinks, prompt=True)
            answered = self._renderer.render(messages[: index + 1], thinks)
            if not (prompt.startswith(earlier_text) and answered.startswith(prompt)):
                raise RowError("the model's chat template rewrites earlier turns, so its answers cannot be found")
            exchanges.append((prompt.removeprefix(earlier_text), answered.removeprefix(prompt)))
            earlier_text = answered
        return exchanges


class _XmlChat(_JinjaChat):
    """A template in Qwen3.5's format, which writes the thinking, the tools and the calls itself."""

    def _exchanges(
        self, messages: Sequence[Message], tools: Sequence[str], last_only: bool, notes: set[Note]
    ) -> list[Exchange]:
        fields = list(as_fields(messages))
        answers = [message for message in fields if message["role"] == "assistant"]
        if self._enable_thinking is False:
            for answer in answers:
                if answer["reasoning_content"]:
                    answer["reasoning_content"] = ""
                    notes.add(_THINKING_OFF)
        # Qwen3.8's system message depends on this, so with null it must suit the last answer.
        thinks = self._enable_thinking or bool(answers[-1]["reasoning_content"])
        exchanges = _split(self._renderer.render(fields, thinks, tools=[json.loads(tool) for tool in tools]))
        if not last_only:
            for answer, (_, rendered) in zip(answers, exchanges, strict=False):
                if answer["reasoning_content"] and not rendered.startswith("<think>"):
                    notes.add(_EARLIER_THINKING)
        return self._with_openings_in_prompts(exchanges, last_only)


def open_chat(tokenizer: Any, name: str | None, default_system: str | None, enable_thinking: bool | None) -> Chat:
    """Returns the template of that name, or without a name the checkpoint's own."""
    if name is None:
        renderer = Renderer(own_template(tokenizer), tokenizer)
        chat_class = _XmlChat if renderer.is_xml() else _JinjaChat
        return chat_class(renderer, default_system, enable_thinking)
    if name not in TEMPLATES:
        raise DataError(f"template: {name} is not one of {', '.join(TEMPLATES)}. Omit it to use the model's own.")
    if "<|im_start|>" not in tokenizer.get_added_vocab():
        raise DataError(f"template: {name} needs the token <|im_start|>, which this model lacks. Omit the key.")
    template = TEMPLATES[name]
    system = template.system if default_system is None else default_system
    if template.xml:
        return _XmlChat(Renderer(template.xml.jinja(), tokenizer), system, template.thinking(enable_thinking))
    return _FactoryChat(template.thinks, system, enable_thinking)


def _split(text: str) -> list[Exchange]:
    """Splits text in Qwen's format at its answers. Text in any other format gives no exchange."""
    pieces = _ANSWER.split(text)
    return list(zip(pieces[::2], pieces[1::2], strict=False))


def _with_opening_tag(message: Message) -> Message:
    """Adds a missing <think>.

    A model whose prompt opens the thinking writes only the closing tag, and datasets keep its answers that way.
    """
    thought, closing_tag, reply = message.text.partition("</think>")
    if message.role != "assistant" or not closing_tag or "<think>" in thought:
        return message
    return message._replace(text="<think>\n" + thought.strip("\n") + "\n</think>\n\n" + reply.lstrip("\n"))


def _without_thoughts(answer: str) -> str:
    return "".join(map(sealed, _THOUGHT.split(answer))).lstrip("\n")


def _with_tools(text: str, tools: Sequence[str]) -> str:
    """Adds the tools, and the instruction to call them in JSON, to the system turn."""
    if not tools:
        return text
    if not text.startswith("<|im_start|>"):
        raise RowError("it has tools, and the model's chat template does not use Qwen's <|im_start|> format")
    content = _TOOLS % "\n".join(tools)
    if system := _SYSTEM.match(text):
        content = f"{system[1]}\n\n{content}"
        text = text[system.end() :]
    return f"<|im_start|>system\n{content}<|im_end|>\n{text}"
