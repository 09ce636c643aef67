"""Stores a teacher's head, and its last hidden state at each token of the dataset's answers.

Those give its logits again, and take a thirtieth of their space or less.
"""

import hashlib
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from mmsp.checkpoints.output_dir import TEACHER_FOLDER
from mmsp.errors import UserError, writing
from mmsp.files import replacing

FORMAT_VERSION = 1
HEAD = "head"


class StoredStates:
    """Each answer's states have the name of its stream's content, so they hold for any order, split or world size."""

    def __init__(self, output_dir: Path, identity: str) -> None:
        """`identity` names the teacher, the precision and the media. What is stored under another one is removed."""
        self.folder = output_dir / TEACHER_FOLDER / f"{FORMAT_VERSION}-{identity}"
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            for other in self.folder.parent.glob(f"{FORMAT_VERSION}-{'?' * len(identity)}"):
                if other != self.folder:
                    shutil.rmtree(other)
        self._files: dict[str, Path] = {}
        for path in self.folder.glob("*.safetensors"):
            try:
                with safe_open(path, "pt") as file:
                    self._files |= dict.fromkeys(file.keys(), path)
            except SafetensorError:  # Its states are simply computed again.
                path.unlink()

    @property
    def names(self) -> set[str]:
        return set(self._files)

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        path = self.folder / f"{hashlib.sha256(' '.join(tensors).encode()).hexdigest()[:32]}.safetensors"
        with replacing(path) as partial:
            partial.write_bytes(save({name: tensor.clone() for name, tensor in tensors.items()}))
        self._files |= dict.fromkeys(tensors, path)

    def read(self, names: Sequence[str]) -> Tensor:
        """Returns the named tensors end to end."""
        parts = []
        for name in names:
            try:
                with safe_open(self._files[name], "pt") as file:
                    parts.append(file.get_tensor(name))
            except (OSError, SafetensorError):
                raise UserError(f"{self._files[name]} is missing or damaged. A new start computes it again.") from None
        return torch.cat(parts)
