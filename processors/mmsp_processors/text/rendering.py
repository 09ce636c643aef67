"""Renders a Jinja chat template as `apply_chat_template` does, and finds out by trying it how the template behaves."""

import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from mmsp_processors.errors import RowError

_OPENING = re.compile(r"<think>\s*(</think>\s*)?\Z")
_QUESTION = {"role": "user", "content": "Question?"}
_CALL = {"type": "function", "function": {"name": "probe", "arguments": {}}}
_ANSWER = {"role": "assistant", "content": "", "reasoning_content": "Thought.", "tool_calls": [_CALL]}


class Renderer:
    def __init__(self, template: str, tokenizer: Any) -> None:
        self._template = template
        # `apply_chat_template` collects and copies all of these for each row, which takes longer than rendering it.
        self._tokens = {name: token for name, token in tokenizer.special_tokens_map.items() if name in template}

    def render(self, messages: list[Any], thinks: bool, tools: Sequence[Any] = (), prompt: bool = False) -> str:
        """Returns the messages as text. With `prompt`, it ends with the generation prompt."""
        options = {"add_generation_prompt": prompt, "enable_thinking": thinks, **self._tokens}
        try:
            (text,), _ = render_jinja_template([messages], tools or None, chat_template=self._template, **options)
        except TemplateError as error:
            raise RowError(f"the model's chat template refuses it: {error}") from None
        return text

    def opening(self, thinks: bool) -> str:
        """Returns what the generation prompt holds of a thinking block: nothing, its start, or a whole empty one."""
        match = _OPENING.search(self._try_render([_QUESTION], thinks, prompt=True))
        return match[0] if match else ""

    def is_xml(self) -> bool:
        """Whether the template has the format of Qwen3.5, which it writes from `reasoning_content` and `tool_calls`."""
        text = self._try_render([_QUESTION, _ANSWER], thinks=True, prompt=False)
        return all(sign in text for sign in ("<|im_start|>assistant\n", "Thought.", "<function=probe>"))

    def _try_render(self, messages: list[Any], thinks: bool, prompt: bool) -> str:
        try:
            return self.render(messages, thinks, prompt=prompt)
        except (RowError, TypeError):  # A template for other models may expect other fields.
            return ""
