"""Reads `checkpoint-N`, which holds the weights and the optimiser in one format for every engine and world size."""

import json
import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from mmsp.checkpoints.migrations import is_sound_format_1
from mmsp.console import say
from mmsp.distributed.world import World
from mmsp.engines.base import Engine
from mmsp.engines.state_kinds import WEIGHTS
from mmsp.errors import UserError
from mmsp.progress import counting, working

FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"
_ROOT = "adapter."  # The root module's `family` is stored under this name.


def _read_newer_torchs_metadata() -> None:
    """Lets torch 2.14 and earlier open the checkpoints of later releases, which users need after changing drivers.

    Those add a tensor's strides to the end of its pickled properties, and loading does not need them.
    """
    known_fields = len(dcp.metadata.TensorProperties().__getstate__())
    set_state = dcp.metadata.TensorProperties.__setstate__
    dcp.metadata.TensorProperties.__setstate__ = lambda self, state: set_state(self, state[:known_fields])  # type: ignore


_read_newer_torchs_metadata()


def with_stored_names(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {key.replace("/family.", f"/{_ROOT}", 1): tensor for key, tensor in state.items()}


@dataclass(frozen=True)
class Checkpoint:
    """Its tensors are named `KIND/PARAMETER`, and `manifest["kinds"]` lists the kinds. A plain model has none."""

    folder: Path
    manifest: dict[str, Any]

    @property
    def step(self) -> int:
        return self.manifest["step"]

    @property
    def is_temporary(self) -> bool:
        """Whether it was saved only so that no work is lost. The next checkpoint that can be resumed replaces it."""
        return self.manifest.get("temporary", False)

    def restore(self, engine: Engine, world: World, only_weights: bool = False) -> None:
        state = engine.state(WEIGHTS if only_weights else self.manifest["kinds"])
        with working(f"Loading {self.folder.name}"):
            dcp.load(with_stored_names(state), checkpoint_id=self.folder, process_group=world.control)
            engine.restore(state, self.manifest["updates"], self.manifest.get("loss_scale", {}))

    def stored_weights(self) -> dict[str, tuple[str, Any]]:
        """Returns each trained parameter's key in the files and its metadata, by its name in the stock model."""
        listed = dcp.FileSystemReader(self.folder).read_metadata().state_dict_metadata
        prefix = f"weights/{_ROOT}"
        keys = [key for key in listed if key.startswith(prefix)]
        return {key.removeprefix(prefix).removeprefix("model."): (key, listed[key]) for key in keys}

    def weights(self) -> dict[str, Callable[[], torch.Tensor]]:
        """Returns a function that reads each trained parameter in one process, by its name in the stock model."""
        return {name: partial(self._read, key, stored) for name, (key, stored) in self.stored_weights().items()}

    def _read(self, key: str, stored: Any) -> torch.Tensor:
        state = {key: torch.empty(stored.size, dtype=stored.properties.dtype)}
        with warnings.catch_warnings(action="ignore"):  # torch warns that it runs in one process.
            dcp.load(state, checkpoint_id=self.folder, no_dist=True)
        return state[key]


def file_checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while part := file.read(2**24):
            value = zlib.crc32(part, value)
    return value


def manifest_checksum(manifest: dict[str, Any]) -> int:
    covered = {key: value for key, value in manifest.items() if key != "checksum"}
    return zlib.crc32(json.dumps(covered, sort_keys=True).encode())


def _is_intact(manifest: dict[str, Any], folder: Path) -> bool:
    if "checksum" in manifest or manifest["version"] == 2:
        return manifest["checksum"] == manifest_checksum(manifest)
    if manifest["version"] == 1:
        return is_sound_format_1(manifest, folder)
    return manifest["version"] > FORMAT_VERSION  # The caller refuses it by its version.


def read_checkpoint(folder: Path, part: int = 0, parts: int = 1) -> Checkpoint | str:
    """Returns the checkpoint, or says what is damaged. Each of `parts` readers checks its share of the files."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if not _is_intact(manifest, folder):
            return f"{MANIFEST} has changed since it was written"
        version = manifest["version"]
        if version > FORMAT_VERSION:
            raise UserError(f"{folder} has format version {version}, and this mmsp reads up to {FORMAT_VERSION}.")
        share = sorted(manifest["files"].items())[part::parts]
        for name, checksum in counting(share, f"Checking {folder.name}", "files"):
            if file_checksum(folder / name) != checksum:
                return f"{name} has changed since it was written"
    except OSError as error:
        return str(error)
    except (ValueError, KeyError, TypeError, AttributeError):
        return f"{MANIFEST} has changed since it was written"
    return Checkpoint(folder, manifest)


def read_on_all_ranks(folder: Path, world: World) -> Checkpoint | str:
    with world.raising_on_all_ranks():
        found = read_checkpoint(folder, world.rank, world.size)
    damages = [outcome for outcome in world.all_gather(found) if isinstance(outcome, str)]
    return damages[0] if damages else found


def require_whole(folder: Path, read: Callable[[Path], Checkpoint | str] = read_checkpoint) -> None:
    """Refuses a damaged checkpoint. Any other folder passes."""
    if not (folder / MANIFEST).exists():
        return
    found = read(folder)
    if isinstance(found, str):
        raise UserError(f"{folder} is damaged ({found}).")


def newest_whole(folders: Sequence[Path], read: Callable[[Path], Checkpoint | str] = read_checkpoint) -> Checkpoint:
    """Returns the newest checkpoint that is not damaged. `folders` are oldest first, and there is at least one."""
    *earlier, newest = folders
    found = read(newest)
    if isinstance(found, Checkpoint):
        return found
    if not earlier and not newest.exists():
        raise UserError(f"The checkpoint {newest} does not exist.")
    if not earlier:
        raise UserError(f"{newest} is damaged ({found}), and there is no earlier one to use.")
    say(f"{newest} is damaged ({found}). Trying the one before it.")
    return newest_whole(earlier, read)
