"""Stores the rows that a Python program hands over as a dataset's file, which any rank can then read.

The file is named by its content, so the same rows make the same run, and that can be resumed.
"""

import base64
import hashlib
import io
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock
from PIL import Image

from mmsp.errors import UserError, writing
from mmsp_models.weights.digests import cache_home


def as_dataset_names(key: str, value: Any) -> Any:
    """Returns the value of `dataset` or `eval_dataset` with a file's path in the place of each table of rows."""
    if value is None or isinstance(value, str):
        return value
    is_table = isinstance(value, list | tuple) and any(isinstance(row, Mapping) for row in value)
    if isinstance(value, list | tuple) and not is_table:
        return [as_dataset_names(key, item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not is_table and not hasattr(value, "to_parquet"):
        advice = f" Choose one of {', '.join(map(str, value))}." if isinstance(value, Mapping) else ""
        raise UserError(
            f"{key} is a {type(value).__name__}. It must be a dataset's name, a list of rows, a datasets.Dataset or a "
            f"DataFrame.{advice}"
        )
    return str(_store(key, value, is_table))


def _store(key: str, rows: Any, is_list: bool) -> Path:
    folder = cache_home() / "rows"
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with writing(folder), tempfile.TemporaryDirectory(dir=folder) as scratch:
        written = Path(scratch) / ("rows.jsonl" if is_list else "rows.parquet")
        if is_list:
            _write_json_lines(key, rows, written)
        else:
            rows.to_parquet(str(written))
        with written.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        path = folder / f"{digest}{written.suffix}"
        # Under another launcher every rank stores the same rows, and a new file would outdate what was made of the old.
        with FileLock(folder / "rows.lock"):
            if not path.exists():
                written.rename(path)
    return path


def _write_json_lines(key: str, rows: Any, path: Path) -> None:
    with path.open("w") as file:
        for number, row in enumerate(rows):
            try:
                print(json.dumps(row, default=as_json), file=file)
            except (TypeError, ValueError) as error:
                raise UserError(f"Row {number} of {key} cannot be stored: {error}.") from None


def as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # It is one of NumPy's arrays or numbers.
        return value.tolist()
    if isinstance(value, Image.Image):
        picture = io.BytesIO()
        # A photo's orientation stands in its EXIF data.
        value.save(picture, "TIFF" if value.mode == "CMYK" else "PNG", exif=value.getexif())
        value = picture.getvalue()
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    raise TypeError(f"it holds a {type(value).__name__}, and a row takes what JSON does, paths, bytes and PIL images")
