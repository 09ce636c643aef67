"""Names a mistake in a config or an argument without quoting a token that the mistake has put in the wrong place."""

import re
from typing import Any

import yaml

from mmsp_processors.media.secrets import HIDDEN, is_secret_name

# The secret keys of mmsp, LLaMA-Factory and ms-swift.
_SECRET_KEY = r"hub[_-]token|swanlab[_-](?:api[_-]key|token|(?:lark[_-])?(?:secret|webhook[_-]url))"
_SECRET_SETTING = re.compile(rf"\b(?:\w{{1,16}}_)?(?:{_SECRET_KEY})(?=['\"]?(?:\s*[=:]|\s+\S))")
_NAME = re.compile(rf"[\w.-]*?(?:{_SECRET_KEY})|[\w.-]*")
_QUOTED_WORD = re.compile(r"'[^']{2,}'")


def shown_name(text: str) -> str:
    """Cuts a mistyped key or command off where its value may begin, as in `hf_hub_token:abc`."""
    found = _NAME.match(text)
    name = found[0] if found else ""
    return name if name == text else f"{name}{HIDDEN}"


def shown_value(key: str, value: Any) -> str:
    return HIDDEN if is_secret_name(key) else repr(value)


def swallowed_secret(value: Any) -> str | None:
    """Returns the secret key that a wrong indent or a missing argument has made a part of this value, if any."""
    found = _SECRET_SETTING.search(str(value))
    return found[0] if found else None


def describe_yaml_error(error: yaml.YAMLError) -> str:
    """Says what is wrong and where. YAML's own message would quote the line."""
    if isinstance(error, yaml.reader.ReaderError):
        return f"it has a character that cannot be read at position {error.position}. Save it as UTF-8"
    if not isinstance(error, yaml.MarkedYAMLError):
        return _QUOTED_WORD.sub(HIDDEN, str(error))
    parts = []
    for text, mark in ((error.context, error.context_mark), (error.problem, error.problem_mark)):
        if text:
            place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
            parts.append(_without_names(text) + place)
    return ", ".join(parts)


def _without_names(text: str) -> str:
    """An alias, an anchor or a tag is a value that happens to start with `*`, `&` or `!`."""
    return re.sub(r"(alias|anchor|tag|handle) ['\"].*['\"]", rf"\1 {HIDDEN}", text)
