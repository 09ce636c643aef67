"""Limits the nesting of values, since printing, copying or pickling a very deep one overflows the stack."""

from typing import Any

MAX_NESTING = 64
TOO_DEEP = f"is nested more than {MAX_NESTING} levels deep"


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        # Each container is visited once, since YAML's aliases can repeat a value, or put it inside itself.
        containers = {id(item): item for item in level if isinstance(item, dict | list)}
        if not containers:
            return False
        level = []
        for container in containers.values():
            level.extend(container.values() if isinstance(container, dict) else container)
    return True


def may_be_too_deep(json_text: str) -> bool:
    """Whether JSON has enough brackets to be too deep. Counting them is far quicker than `is_too_deep`."""
    return json_text.count("[") + json_text.count("{") > MAX_NESTING
