"""Describes keys from their declarations and from the tables of other programs' names, for the help and the docs."""

from typing import Any, Literal, get_args, get_origin

from mmsp.config.keys.fields import Keys
from mmsp.config.settings import Config
from mmsp.config.swift.table import Becomes, Entry, Idle


def groups() -> list[type[Keys]]:
    """Returns the groups of keys, in the order in which they are listed."""
    bases: Any = Config.__bases__
    return list(reversed(bases))


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [f"`{value}`" for value in get_args(annotation)]
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def default_of(key: str) -> str:
    """Returns a key's default as a user would write it. It is empty if the key is unset by default."""
    default = Config.model_fields[key].default
    if default in (None, "", (), {}):
        return ""
    return ",".join(default) if isinstance(default, tuple) else str(default).lower()


def meaning_of(key: str) -> str:
    """Returns a key's help in Markdown, with the values that it takes."""
    field = Config.model_fields[key]
    choices = _choices(field.annotation)
    if len(choices) > 1:
        return f"{field.description} One of {', '.join(choices)}."
    return field.description or ""


def outcome_of(entry: Entry) -> str:
    """Says in Markdown what becomes of another program's key."""
    if isinstance(entry, Becomes):
        return f"`{entry.key}`. {entry.remark}" if entry.remark else f"`{entry.key}`"
    if isinstance(entry, Idle):
        return f"Accepted with a notice: {entry.reason}"
    return f"Refused: mmsp does not support {entry.feature}. {entry.nearest}"
