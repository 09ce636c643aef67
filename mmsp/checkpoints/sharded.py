"""Reads a checkpoint that has only sharded files as a model: its trained tensors lie over those of its base."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from mmsp.checkpoints.format import MANIFEST, Checkpoint
from mmsp.checkpoints.output_dir import read_run
from mmsp.config.keys import EngineKeys
from mmsp.engines.choice import choose_precision
from mmsp.errors import UserError
from mmsp_models.adapters.config import CONFIG_FILE, read_lora_config
from mmsp_models.adapters.files import WEIGHTS_FILE
from mmsp_models.adapters.lora import adapter_name
from mmsp_processors.store.recipe import digest

Reader = Callable[[], torch.Tensor]


def is_sharded(folder: Path) -> bool:
    """Whether the folder is a checkpoint that neither `transformers` nor peft can load."""
    return (folder / MANIFEST).exists() and not any((folder / name).exists() for name in (WEIGHTS_FILE, "config.json"))


def _rounded(read: Reader, dtype: torch.dtype) -> torch.Tensor:
    return read().to(dtype)


@dataclass(frozen=True)
class ShardedWeights:
    folder: Path

    @cached_property
    def lora(self) -> Any:
        """The peft config of a LoRA run. Only its checkpoints of format version 1 are sharded."""
        return read_lora_config(self.folder) if (self.folder / CONFIG_FILE).exists() else None

    @cached_property
    def dtype(self) -> torch.dtype | None:
        """The dtype in which the run saves its finished model. An adapter's run saves none."""
        keys = EngineKeys.model_construct(**read_run(self.folder)["config"])
        return None if self.lora else choose_precision(keys).compute

    @cached_property
    def readers(self) -> dict[str, Reader]:
        """The tensors by their names in a loaded model or an adapter's file, rounded as the finished model's are."""
        readers: dict[str, Reader] = {}
        for name, read in Checkpoint(self.folder, {}).weights().items():
            if self.dtype and not name.startswith("v_head."):
                read = partial(_rounded, read, self.dtype)
            readers[adapter_name(name) or name] = read
        return readers

    @cached_property
    def shapes(self) -> dict[str, list[int]]:
        try:
            stored = Checkpoint(self.folder, {}).stored_weights()
        except Exception as error:  # The list of tensors is a pickle, whose damage may raise anything.
            raise UserError(f"{self.folder} is damaged ({error}).") from None
        return {adapter_name(name) or name: list(tensor.size) for name, (_, tensor) in stored.items()}

    @cached_property
    def digest(self) -> str:
        checksums = json.loads((self.folder / MANIFEST).read_bytes())["files"]
        return digest({name: checksum for name, checksum in checksums.items() if name.endswith(".distcp")})
