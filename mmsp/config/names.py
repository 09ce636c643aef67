"""Looks a name up in a table whose keys each list several, as those of `foreign_keys.py` do."""

from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

Explanation = TypeVar("Explanation")


class Listed(NamedTuple, Generic[Explanation]):
    """What a table says about one name."""

    values: list[str]  # They stand after the name's `=`.
    explanation: Explanation


def by_name(table: Mapping[str, Explanation]) -> dict[str, Listed[Explanation]]:
    entries = {}
    for names, explanation in table.items():
        for name in names.split():
            key, _, values = name.partition("=")
            entries[key] = Listed(values.split(",") if values else [], explanation)
    return entries


def look_up(name: str, entries: Mapping[str, Listed[Explanation]]) -> Listed[Explanation] | None:
    """Returns the name's own entry, or else that of a pattern which ends in `*`."""
    if name in entries:
        return entries[name]
    for pattern, entry in entries.items():
        if pattern.endswith("*") and name.startswith(pattern.removesuffix("*")):
            return entry
    return None
