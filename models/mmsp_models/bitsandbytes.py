"""Imports the optional package bitsandbytes safely."""

import logging
import sys
from functools import cache
from importlib.util import find_spec
from typing import Any


@cache
def bitsandbytes() -> Any:
    """Returns the package, or None if it is not installed. Call this before peft adds a layer, which imports it too.

    On some CPUs its import downloads and runs a kernel from the Hub, for a matmul that mmsp never calls. So the package
    `kernels` is hidden meanwhile.
    """
    if find_spec("bitsandbytes") is None:
        return None
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    hidden_module = modules.get("kernels")
    modules["kernels"] = None
    try:
        import bitsandbytes
    finally:
        modules["kernels"] = hidden_module
        if hidden_module is None:
            del modules["kernels"]
    return bitsandbytes
