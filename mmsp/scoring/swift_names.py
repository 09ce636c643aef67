"""Lets a plug-in for ms-swift load where that is not installed, by offering the few names that a reward imports."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from types import ModuleType
from typing import Any


class ORM:
    def __init__(self, args: Any = None, **_: Any) -> None:
        self.args = args


class AsyncORM(ORM):
    """Its subclasses have an async `__call__`."""


@contextmanager
def with_swifts_names() -> Iterator[None]:
    if "swift" in sys.modules or find_spec("swift"):
        yield
        return
    of_rewards = {"ORM": ORM, "AsyncORM": AsyncORM, "orms": {}}
    members: dict[str, dict[str, Any]] = {
        "swift": {"__path__": []},
        "swift.rewards": of_rewards,
        "swift.plugin": of_rewards,  # It is the name in ms-swift 3.
        "swift.utils": {"get_logger": lambda: logging.getLogger("swift")},
    }
    for name, of_module in members.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(of_module)
    try:
        yield
    finally:
        for name in members:
            del sys.modules[name]
