"""The optional package bitsandbytes."""

import logging
import sys
from functools import cache
from importlib.util import find_spec
from typing import Any


@cache
def bitsandbytes() -> Any:
    """None if it is not installed. Call this before peft adds a layer, which would import it too.

    On some CPUs its import downloads and runs a kernel from the Hub, for a matmul that mmsp never calls.
    """
    if find_spec("bitsandbytes") is None:
        return None
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    hidden, modules["kernels"] = modules.get("kernels"), None
    try:
        import bitsandbytes
    finally:
        modules["kernels"] = hidden
        if hidden is None:
            del modules["kernels"]
    return bitsandbytes
