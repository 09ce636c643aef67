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

Settings = dict[str, dict[str, Any]]  # It maps a file's name to its content, which is empty for a missing file.

_PROCESSORS_FILES = ("chat_template.json", "chat_template.jinja", "processor_config.json")
# A default is one marked line before the template, so that a later run on the result can take it off again.
_SYSTEM_MARK = "{# mmsp: default_system #}"
_THINKING_MARK = "{# mmsp: enable_thinking #}"
_QUESTION = {"role": "user", "content": "Question?"}
_ANSWER = {"role": "assistant", "content": "Answer."}
_DIALOGUES: list[list[Any]] = [[_QUESTION], [{"role": "system", "content": "System."}, _QUESTION, _ANSWER, _QUESTION]]
_WITH_MEDIA = [{"role": "user", "content": [{"type": "image"}, {"type": "video"}, {"type": "text", "text": "Both?"}]}]
# The templates with XML calls differ in the thinking of earlier answers, and in the spelling of true and null.
_CALL = {"type": "function", "function": {"name": "look", "arguments": {"at": "this", "twice": True, "for": None}}}
_CALLING = _ANSWER | {"reasoning_content": "Thought.", "tool_calls": [_CALL]}
_WITH_CALLS = [_QUESTION, _CALLING, _QUESTION, _CALLING, {"role": "tool", "content": "Result."}]
_TOOLS = [{"type": "function", "function": {"name": "look"}}]


@dataclass(frozen=True)
class Prompting:
    """Holds the keys of these names, and whether any training row had tools."""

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
    """Yields each template's file, and the object and key that hold it. The one that training reads comes first."""
    for name in (*_PROCESSORS_FILES, "tokenizer_config.json"):
        found = files[name].get("chat_template")
        if isinstance(found, list):
            for entry in found:
                yield name, entry, "template"
        elif isinstance(found, str):
            yield name, files[name], "chat_template"


def _jinja(named: Named) -> str:
    if named.xml:
        return named.xml.jinja()
    return (resources(__package__) / "chatml.jinja").read_text(encoding="utf-8")


def _adapted(original: str, prompting: Prompting, tokenizer: Any, dialogues: list[list[Any]]) -> str:
    """Returns the model's template behind the run's defaults, or the run's named template if its prompts differ."""
    named = TEMPLATES[prompting.template] if prompting.template else None
    system = prompting.default_system
    thinking = prompting.enable_thinking
    if named:
        system = named.system if system is None else system
        thinking = named.thinking(thinking)
    if named or system:
        original = _without(_SYSTEM_MARK, original)
    if thinking is not None:
        original = _without(_THINKING_MARK, original)
    system_line = _SYSTEM_MARK + _system_line(system) if system else ""
    if not named:
        if prompting.has_tools:
            original = _with_tools(original, tokenizer)
        return system_line + _with_thinking(original, thinking, tokenizer)

    if not (named.thinks or named.xml):
        thinking = None
    trained = system_line + _with_thinking(_jinja(named), thinking, tokenizer)
    if Renderer(original, tokenizer).is_xml() != bool(named.xml):
        return trained
    trained_prompts = _prompts(trained, tokenizer, dialogues, named, thinking)
    for candidate in (original, system_line + _with_thinking(original, thinking, tokenizer)):
        if _prompts(candidate, tokenizer, dialogues, named, thinking) == trained_prompts:
            return candidate
    return trained


def _prompts(
    template: str, tokenizer: Any, dialogues: list[list[Any]], named: Named, thinking: bool | None
) -> list[str]:
    """Renders the dialogues in each way in which a caller may ask for them."""
    ways: list[dict[str, Any]] = [{}]
    if named.xml and thinking is None:  # Either default is right, so both are compared with thinking on and off.
        ways = [{"enable_thinking": True}, {"enable_thinking": False}]
    prompts = []
    for options in ways:
        prompts += [_render(template, tokenizer, messages, prompt=True, **options) for messages in dialogues]
        if named.xml:
            prompts.append(_render(template, tokenizer, _WITH_CALLS, prompt=True, tools=_TOOLS, **options))
    return prompts


def thinks_by_default(tokenizer: Any) -> bool:
    """Whether the model's own template gives the prompt for thinking when a caller does not choose."""
    template = own_template(tokenizer)
    by_default = _render(template, tokenizer, [_QUESTION], prompt=True)
    return by_default == _render(template, tokenizer, [_QUESTION], prompt=True, enable_thinking=True)


def _with_thinking(template: str, thinking: bool | None, tokenizer: Any) -> str:
    """Returns the template with that default for `enable_thinking`. The small Qwen3.5 models' own default is false."""
    if thinking is None:
        return template
    by_default = _render(template, tokenizer, [_QUESTION], prompt=True)
    if by_default == _render(template, tokenizer, [_QUESTION], prompt=True, enable_thinking=thinking):
        return template
    default = f"{{% set enable_thinking = {json.dumps(thinking)} %}}"
    return f"{_THINKING_MARK}{{% if enable_thinking is not defined %}}{default}{{% endif %}}\n{template}"


def _with_tools(template: str, tokenizer: Any) -> str:
    """Qwen-VL's templates ignore tools, which training has written itself. So mmsp's template takes those dialogues."""
    prompt = _render(template, tokenizer, [_QUESTION], prompt=True)
    prompt_with_tools = _render(template, tokenizer, [_QUESTION], prompt=True, tools=_TOOLS)
    if not prompt.startswith("<|im_start|>") or prompt != prompt_with_tools:
        return template
    for_tools = _jinja(Named())
    if system := re.match(r"<\|im_start\|>system\n(.*?)<\|im_end\|>", prompt, re.DOTALL):
        for_tools = _system_line(system[1]) + for_tools
    without_end = template.removesuffix("\n")  # Jinja drops a template's last newline.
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
    """Returns an empty text if the template cannot render the messages."""
    try:
        options |= {"chat_template": template, "add_generation_prompt": prompt, "tokenize": False}
        return tokenizer.apply_chat_template(messages, **options)
    except (TemplateError, TypeError):  # A template for text alone adds a list of parts to a string.
        return ""


def _end_token(template: str, tokenizer: Any) -> str | None:
    """Returns the control token that follows an answer."""
    dialogue = _render(template, tokenizer, [_QUESTION, _ANSWER], prompt=False)
    after = dialogue.partition(_ANSWER["content"])[2].lstrip()
    found = [token for token in tokenizer.get_added_vocab() if token.strip() and after.startswith(token)]
    return max(found, key=len, default=None)


def _stop_at(end: str, files: Settings, source: Source) -> None:
    """Makes generation stop at the token `end`. The former end tokens still stop it too."""
    tokenizer = source.tokenizer
    if tokenizer.eos_token != end:
        files["tokenizer_config.json"].setdefault("eos_token", None)
        for settings in (files["tokenizer_config.json"], files["special_tokens_map.json"]):
            if "eos_token" in settings:
                former = settings["eos_token"]
                settings["eos_token"] = former | {"content": end} if isinstance(former, dict) else end

    generation = files["generation_config.json"]
    text_config = source.config.get_text_config()
    of_model = {key: getattr(text_config, key, None) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    stops = (generation or of_model).get("eos_token_id")
    if not isinstance(stops, list):
        stops = [] if stops is None else [stops]
    end_id = tokenizer.convert_tokens_to_ids(end)
    if end_id in stops:
        return
    if not generation:
        generation |= {key: value for key, value in of_model.items() if value is not None}
    generation["eos_token_id"] = [end_id, *stops]
    generation.pop("_from_model_config", None)  # With it, `transformers` may go back to config.json's.
