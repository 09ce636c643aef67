"""Reads the files of an adapter's weights. Each is safetensors, or has PyTorch's own format."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from mmsp_models.errors import ModelError
from mmsp_models.weights.saving import VALUE_HEAD_FILE
from mmsp_models.weights.stored import Stored, read_together, stored_shapes

WEIGHTS_FILE = "adapter_model.safetensors"
PICKLED_FILE = "adapter_model.bin"
PICKLED_VALUE_HEAD_FILE = "value_head.bin"
PREFIX = "base_model.model."


def weights_file(folder: Path) -> Path:
    for name in (WEIGHTS_FILE, PICKLED_FILE):
        if (folder / name).is_file():
            return folder / name
    problem = f"{folder} holds neither {WEIGHTS_FILE} nor {PICKLED_FILE}."
    in_subfolders = [*folder.rglob(WEIGHTS_FILE), *folder.rglob(PICKLED_FILE)]
    if in_subfolders:
        newest = max(in_subfolders, key=lambda file: file.stat().st_mtime)
        raise ModelError(f"{problem} Name a folder that does, such as {newest.parent}.")
    raise ModelError(f"{problem} Copy or download the adapter again.")


def value_head_file(folder: Path) -> Path | None:
    """Returns the file of a reward model's value head, if the folder has one."""
    for name in (VALUE_HEAD_FILE, PICKLED_VALUE_HEAD_FILE):
        if (folder / name).is_file():
            return folder / name
    return None


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError:
        raise ModelError(f"Cannot read the weights {file}: it is damaged, or holds more than tensors.") from None
    except (OSError, SafetensorError, RuntimeError) as error:
        raise ModelError(f"Cannot read the weights {file}: {error}") from None


def listed_tensors(folder: Path) -> dict[str, list[int]]:
    """Returns the shape of each of an adapter's tensors, by its name in the file."""
    file = weights_file(folder)
    with _reading(file):
        return stored_shapes(file)


def read_tensors(file: Path) -> dict[str, Tensor]:
    with _reading(file):
        shapes = stored_shapes(file)
        tensors = read_together([Stored(file, name, shape) for name, shape in shapes.items()])
        return dict(zip(shapes, tensors, strict=True))


def read_value_head(folder: Path) -> dict[str, Tensor]:
    """Returns the tensors of the folder's value head, or none."""
    file = value_head_file(folder)
    return read_tensors(file) if file else {}
