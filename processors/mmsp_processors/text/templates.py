"""Lists the values of the key `template`, which are LLaMA-Factory's names, and finds a model's own template."""

import json
from dataclasses import asdict, dataclass
from importlib.resources import files as resources
from pathlib import Path
from typing import Any

from mmsp_processors.errors import DataError


@dataclass(frozen=True)
class XmlFormat:
    """The format of Qwen3.5 and its successors, whose tool calls are XML. The fields are variables of xml.jinja."""

    json_values: bool = False  # Whether a call's argument reads true and null, or True and None.
    keeps_thoughts: bool = False  # Whether answers before the user's last message keep their thinking block.
    empty_block: bool = True  # Whether the generation prompt, and an answer without thoughts, have a thinking block.
    effort_text: str = ""  # It opens the system message while thinking is on.

    def jinja(self) -> str:
        lines = [f"{{% set {name} = {json.dumps(value)} %}}\n" for name, value in asdict(self).items()]
        return "".join(lines) + (resources(__package__) / "xml.jinja").read_text(encoding="utf-8")


@dataclass(frozen=True)
class Named:
    """A chat template that the key `template` can name."""

    system: str = ""
    thinks: bool = False  # Whether `enable_thinking` has an effect.
    xml: XmlFormat | None = None  # Without it, the format is ChatML with tool calls in JSON.

    def thinking(self, enable_thinking: bool | None) -> bool | None:
        """Returns the `enable_thinking` that applies. The XML format has a thinking block even if it never thinks."""
        return False if self.xml and not self.thinks else enable_thinking


# The wording that Qwen3.8 was trained on.
_EFFORT = (
    "Reasoning effort is set to xhigh. Please think carefully through the task, validate key assumptions, consider "
    "plausible alternatives, and prioritize correctness, consistency, and clarity in the final answer."
)
TEMPLATES = {
    "qwen": Named("You are Qwen, created by Alibaba Cloud. You are a helpful assistant."),
    "qwen2_vl": Named("You are a helpful assistant."),
    "qwen3": Named(thinks=True),
    "qwen3_vl": Named(thinks=True),
    "qwen3_nothink": Named(),
    "qwen3_vl_nothink": Named(),
    "qwen3_5": Named(thinks=True, xml=XmlFormat()),
    "qwen3_5_nothink": Named(xml=XmlFormat()),
    "qwen3_5_plain": Named(xml=XmlFormat(empty_block=False)),
    "qwen3_6": Named(thinks=True, xml=XmlFormat(json_values=True)),
    "qwen3_8": Named(thinks=True, xml=XmlFormat(json_values=True, keeps_thoughts=True, effort_text=_EFFORT)),
}

# LLaMA-Factory's own template of each of these names writes no thinking block, as the one beside it here does.
WITHOUT_BLOCK = {"qwen3_5_nothink": "qwen3_5_plain"}


def can_think(tokenizer: Any, name: str | None) -> bool:
    """Whether `enable_thinking` may have an effect on the template of that name, or else on the model's own."""
    if name is None:
        return "think" in own_template(tokenizer)
    return name in TEMPLATES and TEMPLATES[name].thinks


def own_template(tokenizer: Any) -> str:
    # Published VL checkpoints keep the template that inference uses in the processor's file.
    processor_file = Path(tokenizer.name_or_path) / "chat_template.json"
    if processor_file.is_file():
        return json.loads(processor_file.read_bytes())["chat_template"]
    if not tokenizer.chat_template:
        raise DataError(f"The model has no chat template. Set template to one of {', '.join(TEMPLATES)}.")
    return tokenizer.get_chat_template()
