"""The table of figures in `docs/performance.md`. A benchmark rewrites its own rows."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/performance.md"


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    cores = f"{os.cpu_count()} cores of {names[0] if names else platform.processor()}"
    return f"{cores}, torch {version('torch')}, transformers {version('transformers')}"


def record(name: str, value: str) -> None:
    print(f"{name}: {value}", flush=True)
    row = rf"(?m)^\| {re.escape(name)} \|" + r"[^|]*\|" * (1 + value.count("|"))  # A value may fill several columns.
    text, found = re.subn(row, lambda _: f"| {name} | {value} |", PAGE.read_text())
    if found != 1:
        raise SystemExit(f"{PAGE} must have one row named {name}")
    PAGE.write_text(re.sub(r"(?m)^Hardware: .*$", f"Hardware: {hardware()}.", text))
