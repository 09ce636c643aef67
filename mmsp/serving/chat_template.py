"""Makes a result's chat template give the prompts of training, and its generation stop where an answer ends."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files as resources
from typing import Any

from jinja2 import TemplateError

from mmsp_models.weights.source import Source
from mmsp_processors.text.templates import TEMPLATES

Settings = dict[str, dict[str, Any]]  # By file name, and empty for a file that does not exist.

_PROCESSORS_FILES = ("chat_template.json", "chat_template.jinja", "processor_config.json")
# A default is one marked line before the template, so that a later run on the result can take it off again.
_SYSTEM_MARK, _THINKING_MARK = "{# mmsp: default_system #}", "{# mmsp: enable_thinking #}"
_NO_THINKING = (
    f"{_THINKING_MARK}{{% if enable_thinking is not defined %}}{{% set enable_thinking = false %}}{{% endif %}}\n"
)
_QUESTION, _ANSWER = {"role": "user", "content": "Question?"}, {"role": "assistant", "content": "Answer."}
_DIALOGUES: list[list[Any]] = [[_QUESTION], [{"role": "system", "content": "System."}, _QUESTION, _ANSWER, _QUESTION]]
_WITH_MEDIA = [{"role": "user", "content": [{"type": "image"}, {"type": "video"}, {"type": "text", "text": "Both?"}]}]


@dataclass(frozen=True)
class Prompting:
    """The keys of these names."""

    template: str | None
    default_system: str | None
    enable_thinking: bool | None


def adapt_chat(files: Settings, source: Source, prompting: Prompting) -> None:
    has_media = hasattr(source.config, "vision_config")
    if not any(files[name].get("chat_template") for name in _PROCESSORS_FILES):
        own = files["tokenizer_config.json"].get("chat_template")
        # A processor does not read the tokenizer's template.
        if has_media and isinstance(own, str):
            files["chat_template.json"]["chat_template"] = own
        elif prompting.template and (has_media or not own):
            files["chat_template.json" if has_media else "tokenizer_config.json"]["chat_template"] = _chatml()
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


def _chatml() -> str:
    return (resources(__package__) / "chatml.jinja").read_text(encoding="utf-8")


def _adapted(own: str, prompting: Prompting, tokenizer: Any, dialogues: list[list[Any]]) -> str:
    """The model's own template behind the run's defaults, unless it differs from the named one of the run."""
    named = TEMPLATES[prompting.template] if prompting.template else None
    system = named.system if named and prompting.default_system is None else prompting.default_system
    own = _without(_SYSTEM_MARK, own) if named or system else own
    own = own if prompting.enable_thinking is None else _without(_THINKING_MARK, own)
    no_thinking = prompting.enable_thinking is False and (named.thinks if named else "enable_thinking" in own)
    defaults = (_system_line(system) if system else "") + (_NO_THINKING if no_thinking else "")
    if not named:
        return defaults + own
    trained = _prompts(defaults + _chatml(), tokenizer, dialogues)
    fitting = (text for text in (own, defaults + own) if _prompts(text, tokenizer, dialogues) == trained)
    return next(fitting, defaults + _chatml())


def _without(mark: str, template: str) -> str:
    return re.sub(f"^{re.escape(mark)}.*\n", "", template, flags=re.MULTILINE)


def _system_line(system: str) -> str:
    # Jinja reads a JSON string as that text, whatever braces or quotes it holds, if it has no surrogate escapes.
    message = json.dumps({"role": "system", "content": system}, ensure_ascii=False)
    return (
        f"{_SYSTEM_MARK}{{% if messages[0]['role'] != 'system' %}}"
        f"{{% set messages = [{message}] + messages | list %}}{{% endif %}}\n"
    )


def _render(template: str, tokenizer: Any, messages: list[Any], prompt: bool) -> str:
    """Empty if the template cannot render them."""
    try:
        options = {"chat_template": template, "add_generation_prompt": prompt, "tokenize": False}
        return tokenizer.apply_chat_template(messages, **options)
    except (TemplateError, TypeError):  # A template for text alone adds a list of parts to a string.
        return ""


def _prompts(template: str, tokenizer: Any, dialogues: list[list[Any]]) -> list[str]:
    return [_render(template, tokenizer, messages, prompt=True) for messages in dialogues]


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
