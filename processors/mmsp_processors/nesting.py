"""Limits the nesting of values, since printing, copying or pickling a very deep one overflows the stack."""

from itertools import chain
from typing import Any

MAX_NESTING = 64
TOO_DEEP = f"is nested more than {MAX_NESTING} levels deep"


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        # Each container is visited once, since YAML's aliases can repeat a value, or put it inside itself.
        nested = {id(item): item for item in level if isinstance(item, dict | list)}.values()
        if not nested:
            return False
        level = list(chain.from_iterable(item.values() if isinstance(item, dict) else item for item in nested))
    return True
