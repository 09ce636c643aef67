"""Finds the preset of a published dataset, by its name or by a file's columns. A preset holds options of an entry."""

import difflib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from mmsp_processors.errors import DataError, RowError
from mmsp_processors.formats.dataset import USUAL_COLUMNS
from mmsp_processors.formats.layouts import unfolded
from mmsp_processors.formats.readers import data_files, read_file, realise

FOLDER = Path(__file__).parents[1] / "presets"
_OPENING_ROWS = 4  # A file is recognised by any of this many rows, since its first may be a bad one.
# A file that has one of these beside a preset's columns has been converted already, and is read as it is.
_SIGNS_OF_CONVERSION = {
    name for column in ("messages", "prompt", "response", "images", "videos") for name in USUAL_COLUMNS[column]
} - {"answer"}


@dataclass(frozen=True)
class Preset:
    path: Path
    title: str
    recognised_by: frozenset[str]  # The columns that a file must have, in lower case.
    options: dict[str, Any]

    def fits(self, rows: Sequence[Any]) -> bool:
        """Whether one of these rows, as a reader yields them, has the preset's columns and no rival ones."""
        layout = self.options.get("layout")
        own_columns = self.recognised_by.union(self.options.get("ignored_columns", ()))
        for row in islice(unfolded(rows, layout) if layout else rows, _OPENING_ROWS):
            columns = {name.lower() for name in row} if isinstance(row, dict) else set()
            if self.recognised_by <= columns:
                return not (columns - own_columns) & _SIGNS_OF_CONVERSION
        return False


@cache
def built_in() -> dict[str, Preset]:
    return {path.stem: _read_preset(path) for path in sorted(FOLDER.glob("*.yaml"))}


def find_preset(name: str, dataset_dir: Path, where: str) -> Preset:
    """Returns the built-in preset with this name, or else the one in that file. `where` names the entry in an error."""
    presets = built_in()
    plain_name = name.lower().replace("-", "_")
    if plain_name in presets:
        return presets[plain_name]
    for path in (dataset_dir / Path(name).expanduser(), Path(name)):
        if path.is_file():
            return _read_preset(path)
    problem = f"{where}: the preset {name} is neither a file nor one of {', '.join(presets)}."
    if close := difflib.get_close_matches(plain_name, presets, n=1):
        problem += f" Did you mean {close[0]}?"
    raise DataError(problem)


def _read_preset(path: Path) -> Preset:
    try:
        options = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise DataError(f"Cannot read the preset {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        problem = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise DataError(f"The preset {path} is not valid YAML: {problem}") from None
    if not isinstance(options, dict) or not all(isinstance(key, str) for key in options):
        raise DataError(f"The preset {path} must map options to their values, as a dataset's entry does.")
    title = options.pop("title", path.stem)
    columns = options.pop("recognised_by", None) or ()
    return Preset(path, title, frozenset(str(column).lower() for column in columns), options)


def recognise(path: Path) -> Preset | None:
    """Returns the built-in preset whose columns a file has, or the first file of a folder."""
    columns = {column for preset in built_in().values() for column in preset.recognised_by} | _SIGNS_OF_CONVERSION
    rows = []
    with suppress(DataError):  # Preprocessing reports a file or a row that cannot be read.
        for row in islice(read_file(data_files(path)[0], columns), _OPENING_ROWS):
            with suppress(RowError):
                rows.append(realise(row))
    return preset_of(rows)


def preset_of(rows: Sequence[Any]) -> Preset | None:
    return next((preset for preset in built_in().values() if preset.fits(rows)), None)
