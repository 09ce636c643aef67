"""Reads ms-swift's environment variables for media, from the environment and from the keys that hold some."""

import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from mmsp.config.keys.limits import PIXEL_KEYS
from mmsp.config.names import by_name
from mmsp.config.swift import table
from mmsp.config.swift.request import Request
from mmsp.config.typos import shown_name

VARIABLES = by_name(table.VARIABLES)


class Variable(NamedTuple):
    name: str
    value: Any
    written_as: str  # What a message calls it.


def read_variables(request: Request, problems: list[str]) -> list[Variable]:
    """Returns the variables that count. The environment counts only for a config that is written for ms-swift."""
    overriding_key, yielding_key = table.VARIABLE_KEYS
    variables = list(_in_key(yielding_key, request, problems))
    if request.is_for_swift and request.runs_the_model:
        for name in VARIABLES:
            if value := os.environ.get(name):
                variables.append(Variable(name, value, f"The environment variable {name}"))
    variables += _in_key(overriding_key, request, problems)
    last = {variable.name: variable for variable in variables}
    for token_key, pixel_key in PIXEL_KEYS.items():
        if token_key.upper() in last:  # As in ms-swift, it overrides the limit in pixels.
            last.pop(pixel_key.upper().removeprefix("IMAGE_"), None)
    return list(last.values())


def _in_key(key: str, request: Request, problems: list[str]) -> Iterator[Variable]:
    entries = request.stated.get(key) or {}
    if isinstance(entries, str):
        try:
            entries = json.loads(entries)
        except (ValueError, RecursionError):
            entries = None
    if not isinstance(entries, dict):
        problems.append(f'{key} must be a mapping, such as {{"fps_max_frames": 12}}.')
        return
    for name, value in entries.items():
        variable = str(name).upper()
        if variable in VARIABLES:
            yield Variable(variable, value, f"{name} in {key}")
        else:
            advice = "Only the variables for media are read from there. Set any other in the shell."
            problems.append(f"{key} has {shown_name(str(name))}. {advice}")
