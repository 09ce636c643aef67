"""Where a loaded tensor lies in a model's files. Experts lie there stacked, stacked and transposed, or one by one."""

import errno
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mmsp_models.errors import ModelError

_ONE_EXPERT = re.compile(r"(model\..*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_HIDDEN_AXIS = {".experts.gate_up_proj": 2, ".experts.down_proj": 1}  # In the loaded model.


def _unpickled(file: Path) -> dict[str, Tensor]:
    return torch.load(file, "cpu", mmap=True, weights_only=True)


def stored_shapes(file: Path) -> dict[str, list[int]]:
    """Here and below, a file whose name ends in `.bin` has PyTorch's own format, and any other is safetensors."""
    if file.suffix == ".bin":
        return {name: list(tensor.shape) for name, tensor in _unpickled(file).items()}
    with safe_open(file, "pt") as opened:
        return {name: opened.get_slice(name).get_shape() for name in opened.offset_keys()}


def write_weights(tensors: dict[str, Tensor], file: Path) -> None:
    """Raises `OSError` if the file cannot be written, which neither library does by itself."""
    if file.suffix == ".bin":
        _write_pickled(tensors, file)
    else:
        _write_safetensors(tensors, file)


def _write_pickled(tensors: dict[str, Tensor], file: Path) -> None:
    try:
        with file.open("wb") as opened:
            torch.save(tensors, opened)
    except RuntimeError as error:
        # After a write has failed or was interrupted, torch fails again as it closes its archive.
        if isinstance(error.__context__, OSError | KeyboardInterrupt):
            raise error.__context__ from None
        raise


def _write_safetensors(tensors: dict[str, Tensor], file: Path) -> None:
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:
        if found := re.search(r"os error (\d+)", str(error)):
            number = int(found[1])
            raise OSError(number, os.strerror(number), str(file)) from None
        raise OSError(errno.EIO, str(error), str(file)) from None


@dataclass(frozen=True)
class Stored:
    file: Path
    name: str
    stored_shape: list[int]
    is_transposed: bool = False

    @property
    def shape(self) -> list[int]:
        return [self.stored_shape[axis] for axis in (0, 2, 1)] if self.is_transposed else self.stored_shape

    def read(self, rows: slice | None = None) -> Tensor:
        tensor = read_together([self])[0][rows or ...]
        return tensor.mT.contiguous() if self.is_transposed else tensor

    def as_stored(self, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        yield self.name, tensor.mT if self.is_transposed else tensor


def read_together(parts: list[Stored]) -> list[Tensor]:
    """As they are stored. Each file is mapped once, and nothing is read until it is used."""
    with ExitStack() as stack:
        opened = {
            file: _unpickled(file).__getitem__
            if file.suffix == ".bin"
            else stack.enter_context(safe_open(file, "pt")).get_tensor
            for file in {part.file for part in parts}
        }
        return [opened[part.file](part.name) for part in parts]


@dataclass(frozen=True)
class StoredByExpert:
    experts: list[list[Stored]]  # Each one's matrices, which the loaded tensor joins: gate and up, or down alone.

    @property
    def shape(self) -> list[int]:
        rows, columns = self.experts[0][0].shape
        return [len(self.experts), len(self.experts[0]) * rows, columns]

    def read(self, rows: slice | None = None) -> Tensor:
        parts = [part for expert in self.experts[rows or slice(None)] for part in expert]
        return torch.cat(read_together(parts)).view(-1, *self.shape[1:])

    def as_stored(self, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        names = [part.name for expert in self.experts for part in expert]
        return zip(names, tensor.flatten(0, 1).chunk(len(names)), strict=True)


@dataclass(frozen=True)
class Changed:
    """A tensor that is worked out when it is read, and is written in the place of `original`."""

    original: "AnyStored"
    shape: list[int]
    compute: Callable[[slice | None], Tensor]

    def read(self, rows: slice | None = None) -> Tensor:
        return self.compute(rows)

    def as_stored(self, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        return self.original.as_stored(tensor)


AnyStored = Stored | StoredByExpert | Changed


def stack_experts(tensors: dict[str, Stored], hidden_size: int, model: str) -> dict[str, AnyStored]:
    """`tensors` are by loaded name. As in `transformers`, a square matrix counts as not transposed."""
    stacked: dict[str, AnyStored] = {}
    counts: dict[str, int] = defaultdict(int)
    for name, stored in tensors.items():
        if found := _ONE_EXPERT.fullmatch(name):
            counts[found[1]] = max(counts[found[1]], int(found[2]) + 1)
            continue
        axis = next((axis for end, axis in _HIDDEN_AXIS.items() if name.endswith(end)), None)
        is_transposed = bool(axis and len(stored.shape) == 3 and stored.shape[axis] != hidden_size)
        stacked[name] = Stored(stored.file, stored.name, stored.shape, is_transposed)
    for module, count in counts.items():
        for whole, kinds in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
            names = [[f"{module}.{number}.{kind}_proj.weight" for kind in kinds] for number in range(count)]
            if missing := [name for expert in names for name in expert if name not in tensors]:
                raise ModelError(f"The weights of {model} lack the tensor {missing[0]}.")
            stacked[f"{module}.{whole}"] = StoredByExpert([[tensors[name] for name in expert] for expert in names])
    return stacked
