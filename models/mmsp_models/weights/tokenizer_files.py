"""Reads a folder's added tokens and its chat template from their files, without loading a tokenizer."""

from pathlib import Path
from typing import Any, NamedTuple

from mmsp_models.weights.source import read_settings

TEMPLATE_FILE = "chat_template.jinja"
PROCESSOR_TEMPLATE_FILE = "chat_template.json"


class AddedToken(NamedTuple):
    """Describes a token beyond a tokenizer's learnt vocabulary, with the options of `tokenizers.AddedToken`."""

    content: str
    special: bool = False
    id: int | None = None  # If it is None, the token gets the next free id.
    normalized: bool | None = None
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


def _token(entry: dict[str, Any]) -> AddedToken:
    return AddedToken(**{name: entry[name] for name in AddedToken._fields if name in entry})


def read_added_tokens(folder: Path) -> list[AddedToken]:
    """Returns the tokens in the order of their ids. A folder without a tokenizer has none."""
    entries = read_settings(folder / "tokenizer.json").get("added_tokens", [])
    if not entries:
        by_id = read_settings(folder / "tokenizer_config.json").get("added_tokens_decoder", {})
        entries = [entry | {"id": int(number)} for number, entry in by_id.items()]
    if not entries:
        ids = read_settings(folder / "added_tokens.json")
        entries = [{"content": content, "id": number} for content, number in ids.items()]
    return [_token(entry) for entry in sorted(entries, key=lambda entry: entry["id"])]


def read_chat_template(folder: Path) -> str | None:
    """Returns the template that training renders, from the first of the three files that can hold one."""
    template = read_settings(folder / PROCESSOR_TEMPLATE_FILE).get("chat_template")
    if template:
        return template
    if (folder / TEMPLATE_FILE).is_file():
        return (folder / TEMPLATE_FILE).read_text(encoding="utf-8")
    template = read_settings(folder / "tokenizer_config.json").get("chat_template")
    return template if isinstance(template, str) else None
