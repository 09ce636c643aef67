"""The tables of figures in `docs/performance.md`. A benchmark rewrites its own rows."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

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


def draw_speeds() -> None:
    """From the page's first table, whose cells are a median and its range."""
    header, _, *rows = re.search(r"(?m)(?:^\|.*\n)+", PAGE.read_text())[0].splitlines()
    rivals, cells = header.strip("| ").split(" | ")[1:], [row.strip("| ").split(" | ") for row in rows]
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes, places, height = figure.subplots(), np.arange(len(cells)), 0.8 / len(rivals)
    for number, rival in enumerate(rivals):
        middle, low, high = np.array([re.findall(r"[\d.]+", row[1 + number]) for row in cells], dtype=float).T
        axes.barh(
            places + number * height, middle, height, xerr=(middle - low, high - middle), label=rival.replace("`", "")
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(places + 0.4 - height / 2, [row[0] for row in cells])
    axes.set(xlabel="the other's step time divided by mmsp's, on two CPU cores", ylim=(len(cells) - 0.2, -0.3))
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(PAGE.parent / "images/speed.png", dpi=110)
