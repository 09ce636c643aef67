"""Makes a result's chat template give the prompts of training, and its generation stop where an answer ends."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files as resources
from typing import Any

from jinja2 import TemplateError

from mmsp_models.weights.source import Source
from mmsp_processors.text.rendering import Renderer
from mmsp_processors.text.templates import TEMPLATES, Named, own_template

Settings = dict[str, dict[str, Any]]  # By file name, and empty for a file that does not exist.

_PROCESSORS_FILES = ("chat_template.json", "chat_template.jinja", "processor_config.json")
# A default is one marked line before the template, so that a later run on the result can take it off again.
_SYSTEM_MARK, _THINKING_MARK = "{# mmsp: default_system #}", "{# mmsp: enable_thinking #}"
_QUESTION, _ANSWER = {"role": "user", "content": "Question?"}, {"role": "assistant", "content": "Answer."}
_DIALOGUES: list[list[Any]] = [[_QUESTION], [{"role": "system", "content": "System."}, _QUESTION, _ANSWER, _QUESTION]]
_WITH_MEDIA = [{"role": "user", "content": [{"type": "image"}, {"type": "video"}, {"type": "text", "text": "Both?"}]}]
# What the templates with XML calls differ in: thinking in earlier answers, and the spelling of true and null.
_CALL = {"type": "function", "function": {"name": "look", "arguments": {"at": "this", "twice": True, "for": None}}}
_CALLING = _ANSWER | {"reasoning_content": "Thought.", "tool_calls": [_CALL]}
_WITH_CALLS = [_QUESTION, _CALLING, _QUESTION, _CALLING, {"role": "tool", "content": "Result."}]
_TOOLS = [{"type": "function", "function": {"name": "look"}}]


@dataclass(frozen=True)
class Prompting:
    """The keys of these names, and whether any training row had tools."""

    template: str | None
    default_system: str | None
    enable_thinking: bool | None
    has_tools: bool = False


def adapt_chat(files: Settings, source: Source, prompting: Prompting) -> None:
    has_media = hasattr(source.config, "vision_config")
    if not any(files[name].get("chat_template") for name in _PROCESSORS_FILES):
        own = files["tokenizer_config.json"].get("chat_template")
        # A processor does not read the tokenizer's template.
        if has_media and isinstance(own, str):
            files["chat_template.json"]["chat_template"] = own
        elif prompting.template and (has_media or not own):
            name = "chat_template.json" if has_media else "tokenizer_config.json"
            files[name]["chat_template"] = _jinja(TEMPLATES[prompting.template])
    ends = []
    for name, holder, key in _templates(files):
        dialogues = [*_DIALOGUES, _WITH_MEDIA] if has_media and name in _PROCESSORS_FILES else _DIALOGUES
        holder[key] = _adapted(holder[key], prompting, source.tokenizer, dialogues)
        ends.append(_end_token(holder[key], source.tokenizer))
    if end := next(filter(None, ends), None):
        _stop_at(end, files, source)


def _templates(files: Settings) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each template's file, and the object and key that hold it. The one that training reads comes first."""
    for name in (*_PROCESSORS_FILES, "tokenizer_config.json"):
        if isinstance(found := files[name].get("chat_template"), list):
            yield from ((name, entry, "template") for entry in found)
        elif isinstance(found, str):
            yield name, files[name], "chat_template"


def _jinja(named: Named) -> str:
    return named.xml.jinja() if named.xml else (resources(__package__) / "chatml.jinja").read_text(encoding="utf-8")


def _adapted(own: str, prompting: Prompting, tokenizer: Any, dialogues: list[list[Any]]) -> str:
    """The model's own template behind the run's defaults, unless it differs from the named one of the run."""
    named = TEMPLATES[prompting.template] if prompting.template else None
    system = named.system if named and prompting.default_system is None else prompting.default_system
    own = _without(_SYSTEM_MARK, own) if named or system else own
    thinking = named.thinking(prompting.enable_thinking) if named else prompting.enable_thinking
    own = own if thinking is None else _without(_THINKING_MARK, own)
    system_line = _SYSTEM_MARK + _system_line(system) if system else ""
    if not named:
        own = _with_tools(own, tokenizer) if prompting.has_tools else own
        return system_line + _with_thinking(own, thinking, tokenizer)
    thinking = thinking if named.thinks or named.xml else None
    trained = system_line + _with_thinking(_jinja(named), thinking, tokenizer)
    if Renderer(own, tokenizer).is_xml() != bool(named.xml):
        return trained
    ways: list[dict[str, Any]] = [{}]
    if named.xml and thinking is None:  # Either default is right, so both are compared with thinking on and off.
        ways = [{"enable_thinking": True}, {"enable_thinking": False}]
    cases = [(messages, way) for messages in dialogues for way in ways]
    cases += [(_WITH_CALLS, {"tools": _TOOLS, **way}) for way in ways if named.xml]

    def prompts(template: str) -> list[str]:
        return [_render(template, tokenizer, messages, prompt=True, **options) for messages, options in cases]

    candidates = (own, system_line + _with_thinking(own, thinking, tokenizer))
    return next((text for text in candidates if prompts(text) == prompts(trained)), trained)


def thinks_by_default(tokenizer: Any) -> bool:
    """Whether the model's own template gives the prompt for thinking when a caller does not choose."""
    template = own_template(tokenizer)
    by_default = _render(template, tokenizer, [_QUESTION], prompt=True)
    return by_default == _render(template, tokenizer, [_QUESTION], prompt=True, enable_thinking=True)


def _with_thinking(template: str, thinking: bool | None, tokenizer: Any) -> str:
    """The template with that default for `enable_thinking`. The small Qwen3.5 models' own default is false."""
    if thinking is None:
        return template
    by_default = _render(template, tokenizer, [_QUESTION], prompt=True)
    if by_default == _render(template, tokenizer, [_QUESTION], prompt=True, enable_thinking=thinking):
        return template
    default = f"{{% set enable_thinking = {json.dumps(thinking)} %}}"
    return f"{_THINKING_MARK}{{% if enable_thinking is not defined %}}{default}{{% endif %}}\n{template}"


def _with_tools(own: str, tokenizer: Any) -> str:
    """Qwen-VL's templates ignore tools, which training has written itself. So mmsp's template takes those dialogues."""
    prompt = _render(own, tokenizer, [_QUESTION], prompt=True)
    if not prompt.startswith("<|im_start|>") or prompt != _render(
        own, tokenizer, [_QUESTION], prompt=True, tools=_TOOLS
    ):
        return own
    own_system = re.match(r"<\|im_start\|>system\n(.*?)<\|im_end\|>", prompt, re.DOTALL)
    for_tools = (_system_line(own_system[1]) if own_system else "") + _jinja(Named())
    without_end = own.removesuffix("\n")  # Jinja drops a template's last newline.
    return f"{{% if tools %}}\n{for_tools}{{% else %}}\n{without_end}{{% endif %}}"


def _without(mark: str, template: str) -> str:
    return re.sub(f"^{re.escape(mark)}.*\n", "", template, flags=re.MULTILINE)


def _system_line(system: str) -> str:
    # Jinja reads a JSON string as that text, whatever braces or quotes it holds, if it has no surrogate escapes.
    message = json.dumps({"role": "system", "content": system}, ensure_ascii=False)
    return (
        f"{{% if messages[0]['role'] != 'system' %}}{{% set messages = [{message}] + messages | list %}}{{% endif %}}\n"
    )


def _render(template: str, tokenizer: Any, messages: list[Any], prompt: bool, **options: Any) -> str:
    """Empty if the template cannot render them."""
    try:
        options |= {"chat_template": template, "add_generation_prompt": prompt, "tokenize": False}
        return tokenizer.apply_chat_template(messages, **options)
    except (TemplateError, TypeError):  # A template for text alone adds a list of parts to a string.
        return ""


def _end_token(template: str, tokenizer: Any) -> str | None:
    """The control token that follows an answer."""
    after = _render(template, tokenizer, [_QUESTION, _ANSWER], prompt=False).partition(_ANSWER["content"])[2]
    found = [token for token in tokenizer.get_added_vocab() if token.strip() and after.lstrip().startswith(token)]
    return max(found, key=len, default=None)


def _stop_at(end: str, files: Settings, source: Source) -> None:
    """The former end tokens still stop generation."""
    tokenizer = source.tokenizer
    if tokenizer.eos_token != end:
        files["tokenizer_config.json"].setdefault("eos_token", None)
        for settings in (files["tokenizer_config.json"], files["special_tokens_map.json"]):
            if "eos_token" in settings:
                former = settings["eos_token"]
                settings["eos_token"] = former | {"content": end} if isinstance(former, dict) else end
    text, generation = source.config.get_text_config(), files["generation_config.json"]
    ids = {key: getattr(text, key, None) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    former = (generation or ids).get("eos_token_id")
    stops = former if isinstance(former, list) else [] if former is None else [former]
    if (number := tokenizer.convert_tokens_to_ids(end)) not in stops:
        generation |= {} if generation else {key: value for key, value in ids.items() if value is not None}
        generation["eos_token_id"] = [number, *stops]
        generation.pop("_from_model_config", None)  # With it, `transformers` may go back to config.json's.
