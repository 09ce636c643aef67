"""Says where a loaded tensor lies in a model's files. Experts lie there stacked, transposed too, or one by one.

A file whose name ends in `.bin` has PyTorch's own format, and any other is safetensors.
"""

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
# In the loaded model, this axis of stacked experts has the hidden size.
_HIDDEN_AXIS = {".experts.gate_up_proj": 2, ".experts.down_proj": 1}


def take_rows(tensor: Tensor, rows: slice | None) -> Tensor:
    """Returns a view of some rows of a tensor, or with None of all of it."""
    return tensor[... if rows is None else rows]


def _unpickled(file: Path) -> dict[str, Tensor]:
    return torch.load(file, "cpu", mmap=True, weights_only=True)


def stored_shapes(file: Path) -> dict[str, list[int]]:
    """Returns the shape of each tensor in a file, by its name there, without reading any values."""
    if file.suffix == ".bin":
        return {name: list(tensor.shape) for name, tensor in _unpickled(file).items()}
    with safe_open(file, "pt") as opened:
        return {name: opened.get_slice(name).get_shape() for name in opened.offset_keys()}


def write_weights(tensors: dict[str, Tensor], file: Path) -> None:
    """Writes one file. It raises `OSError` if that fails, which neither library does by itself."""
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
        match = re.search(r"os error (\d+)", str(error))
        if match:
            number = int(match[1])
            raise OSError(number, os.strerror(number), str(file)) from None
        raise OSError(errno.EIO, str(error), str(file)) from None


@dataclass(frozen=True)
class Stored:
    """Names one tensor in one file."""

    file: Path
    name: str
    stored_shape: list[int]
    is_transposed: bool = False  # Whether it holds stacked experts with their two last axes swapped.

    @property
    def shape(self) -> list[int]:
        """Returns the tensor's shape in the loaded model."""
        if not self.is_transposed:
            return self.stored_shape
        experts, inputs, outputs = self.stored_shape
        return [experts, outputs, inputs]

    def read(self, rows: slice | None = None) -> Tensor:
        (whole,) = read_together([self])
        tensor = take_rows(whole, rows)
        return tensor.mT.contiguous() if self.is_transposed else tensor

    def as_stored(self, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yields what to write, under which names, to put a loaded tensor in this one's place."""
        yield self.name, tensor.mT if self.is_transposed else tensor


def read_together(parts: list[Stored]) -> list[Tensor]:
    """Returns the tensors as they are stored. Each file is mapped once, and nothing is read until it is used."""
    with ExitStack() as stack:
        readers: dict[Path, Callable[[str], Tensor]] = {}
        for file in {part.file for part in parts}:
            if file.suffix == ".bin":
                readers[file] = _unpickled(file).__getitem__
            else:
                readers[file] = stack.enter_context(safe_open(file, "pt")).get_tensor
        return [readers[part.file](part.name) for part in parts]


@dataclass(frozen=True)
class StoredByExpert:
    """Names a tensor of stacked experts that the files hold one matrix at a time."""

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
    """Stands for a tensor that is worked out when it is read, and is written in the place of `original`."""

    original: "AnyStored"
    shape: list[int]
    compute: Callable[[slice | None], Tensor]

    def read(self, rows: slice | None = None) -> Tensor:
        return self.compute(rows)

    def as_stored(self, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        return self.original.as_stored(tensor)


AnyStored = Stored | StoredByExpert | Changed


def stack_experts(tensors: dict[str, Stored], hidden_size: int, model: str) -> dict[str, AnyStored]:
    """Returns the tensors, which are by loaded name, with all experts stacked as the loaded model has them."""
    stacked: dict[str, AnyStored] = {}
    expert_counts: dict[str, int] = defaultdict(int)  # For the modules whose experts are stored one by one.
    for name, stored in tensors.items():
        match = _ONE_EXPERT.fullmatch(name)
        if match:
            module, expert, _ = match.groups()
            expert_counts[module] = max(expert_counts[module], int(expert) + 1)
        else:
            is_transposed = _is_transposed(name, stored.shape, hidden_size)
            stacked[name] = Stored(stored.file, stored.name, stored.shape, is_transposed)

    def matrix(module: str, expert: int, kind: str) -> Stored:
        name = f"{module}.{expert}.{kind}_proj.weight"
        if name not in tensors:
            raise ModelError(f"The weights of {model} lack the tensor {name}.")
        return tensors[name]

    for module, count in expert_counts.items():
        gates_and_ups = [[matrix(module, expert, "gate"), matrix(module, expert, "up")] for expert in range(count)]
        downs = [[matrix(module, expert, "down")] for expert in range(count)]
        stacked[f"{module}.gate_up_proj"] = StoredByExpert(gates_and_ups)
        stacked[f"{module}.down_proj"] = StoredByExpert(downs)
    return stacked


def _is_transposed(name: str, shape: list[int], hidden_size: int) -> bool:
    """Returns whether stacked experts are stored transposed. As in `transformers`, square ones count as not."""
    for ending, axis in _HIDDEN_AXIS.items():
        if name.endswith(ending):
            return len(shape) == 3 and shape[axis] != hidden_size
    return False
