"""Writes the completions of a run's steps to `completions.jsonl`."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from mmsp.errors import writing
from mmsp.files import replacing


class CompletionsLog:
    def __init__(self, find_file: Callable[[], Path], first_step: int) -> None:
        """It drops the lines of the steps after `first_step`, which run again. A first save may move the file."""
        self._find_file = find_file
        path = find_file()
        if not path.exists():
            return
        with replacing(path) as partial, partial.open("wb") as kept, path.open("rb") as earlier:
            if not first_step:
                return
            for line in earlier:
                if line.endswith(b"\n") and json.loads(line)["step"] <= first_step:  # A kill may have cut the last.
                    kept.write(line)

    def add(self, step: int, lines: Iterable[dict[str, Any]]) -> None:
        path = self._find_file()
        with writing(path), path.open("a") as file:
            for line in lines:
                file.write(json.dumps({"step": step} | line) + "\n")
