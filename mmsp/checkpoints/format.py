"""`checkpoint-N`: the trained weights and the optimiser in one format for every engine and world size."""

import json
import os
import re
import shlex
import shutil
import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from mmsp.checkpoints.output_dir import checkpoints_in, remove_folder
from mmsp.console import say
from mmsp.distributed.world import World
from mmsp.engines.base import Engine
from mmsp.engines.updating import MOMENTS, WEIGHTS
from mmsp.errors import UserError
from mmsp_models.adapters.config import CONFIG_FILE
from mmsp_models.adapters.lora import WEIGHTS_FILE

FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"
_ROOT = "adapter."  # The stored name of the root module's `family`.


def _stored(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {key.replace("/family.", f"/{_ROOT}", 1): tensor for key, tensor in state.items()}


@dataclass(frozen=True)
class Checkpoint:
    """Its tensors are named `KIND/PARAMETER`, and `manifest["kinds"]` lists the kinds. A plain model has none."""

    folder: Path
    manifest: dict[str, Any]

    def restore(self, engine: Engine, world: World, only_weights: bool = False) -> None:
        state = engine.state(WEIGHTS if only_weights else self.manifest["kinds"])
        dcp.load(_stored(state), checkpoint_id=self.folder, process_group=world.control)
        engine.restore(state, self.manifest["updates"], self.manifest.get("loss_scale", {}))

    def weights(self) -> dict[str, Callable[[], torch.Tensor]]:
        """For one process: a reader of each trained parameter, by its name in the stock model."""

        def reader(key: str, stored: Any) -> Callable[[], torch.Tensor]:
            def read() -> torch.Tensor:
                state = {key: torch.empty(stored.size, dtype=stored.properties.dtype)}
                with warnings.catch_warnings(action="ignore"):  # That it runs in one process.
                    dcp.load(state, checkpoint_id=self.folder, no_dist=True)
                return state[key]

            return read

        listed = dcp.FileSystemReader(self.folder).read_metadata().state_dict_metadata
        prefix = f"weights/{_ROOT}"
        keys = [key for key in listed if key.startswith(prefix)]
        return {key.removeprefix(prefix).removeprefix("model."): reader(key, listed[key]) for key in keys}


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while part := file.read(2**24):
            value = zlib.crc32(part, value)
    return value


def _manifest_checksum(manifest: dict[str, Any]) -> int:
    covered = {key: value for key, value in manifest.items() if key != "checksum"}
    return zlib.crc32(json.dumps(covered, sort_keys=True).encode())


def _is_intact(manifest: dict[str, Any], folder: Path) -> bool:
    if "checksum" in manifest or manifest["version"] == 2:
        return manifest["checksum"] == _manifest_checksum(manifest)
    if manifest["version"] != 1:
        return manifest["version"] > FORMAT_VERSION
    # Format version 1 has no checksum of its own, so it is held against what else the folder says.
    named = re.fullmatch(r"checkpoint-(\d+)", folder.name)
    return (
        manifest["step"] == (int(named[1]) if named else manifest["step"])
        and 0 <= manifest["updates"] <= manifest["step"]
        and tuple(manifest["kinds"]) in (WEIGHTS, WEIGHTS + MOMENTS)
        and isinstance(manifest["identity"], dict)
    )


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_checkpoint(folder: Path, part: int = 0, parts: int = 1) -> Checkpoint | str:
    """The checkpoint, or what is damaged. Each of `parts` readers checks its share of the files."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if not _is_intact(manifest, folder):
            return f"{MANIFEST} has changed since it was written"
        if (version := manifest["version"]) > FORMAT_VERSION:
            raise UserError(f"{folder} has format version {version}, and this mmsp reads up to {FORMAT_VERSION}.")
        for name, checksum in sorted(manifest["files"].items())[part::parts]:
            if _checksum(folder / name) != checksum:
                return f"{name} has changed since it was written"
    except OSError as error:
        return str(error)
    except (ValueError, KeyError, TypeError, AttributeError):
        return f"{MANIFEST} has changed since it was written"
    return Checkpoint(folder, manifest)


def read_on_all_ranks(folder: Path, world: World) -> Checkpoint | str:
    with world.raising_on_all_ranks():
        found = read_checkpoint(folder, world.rank, world.size)
    return next((damage for damage in world.all_gather(found) if isinstance(damage, str)), found)


def require_loadable(name: str, key: str, needed: str) -> None:
    """`name` is the value of `key`, and must hold the file `needed` if it is a checkpoint."""
    if not name or not (Path(name) / MANIFEST).exists() or (Path(name) / needed).exists():
        return
    if (Path(name) / WEIGHTS_FILE).exists():
        problem = "holds a LoRA adapter. Give it as adapter_name_or_path, or merge it"
    elif (Path(name) / "config.json").exists():
        raise UserError(f"{key} {name} holds a whole model. Give it as model_name_or_path.")
    else:
        problem = "is a sharded checkpoint. Export it"
    is_adapter = needed == WEIGHTS_FILE and (Path(name) / CONFIG_FILE).exists()
    command = (
        f"mmsp export resume_from_checkpoint={shlex.quote(name)} export_dir=FOLDER"
        + " export_adapter=true" * is_adapter
    )
    raise UserError(f"{key} {name} {problem} first: {command}")


def newest_whole(folders: Sequence[Path], read: Callable[[Path], Checkpoint | str] = read_checkpoint) -> Checkpoint:
    """`folders` are oldest first, and there is at least one."""
    *earlier, newest = folders
    if isinstance(found := read(newest), Checkpoint):
        return found
    if not earlier:
        raise UserError(f"{newest} is damaged ({found}), and there is no earlier one to use.")
    say(f"{newest} is damaged ({found}). Trying the one before it.")
    return newest_whole(earlier, read)


def _prune(folder: Path, newest: int, keep: int | None, best: int | None) -> None:
    """The best counts towards `keep`, and stays as the newest does."""
    own = {step: path for step, path in checkpoints_in(folder).items() if step <= newest and (path / MANIFEST).exists()}
    for step in [step for step in own if step not in (newest, best)][: max(0, len(own) - keep)] if keep else ():
        remove_folder(own[step])


def save_checkpoint(
    folder: Path,
    manifest: dict[str, Any],
    add_files: Callable[[Path], None],
    engine: Engine,
    world: World,
    keep: int | None,
    best_step: int | None,
) -> None:
    """It gets its name only when every rank has finished, and older ones beyond `keep` go only after that.

    All ranks call `add_files`.
    """
    final = folder / f"checkpoint-{manifest['step']}"
    scratch = final.with_name(f"{final.name}.tmp")
    try:
        with world.raising_on_all_ranks():
            try:
                if kinds := manifest["kinds"]:
                    dcp.save(_stored(engine.state(kinds)), checkpoint_id=scratch, process_group=world.control)
                elif world.rank == 0:
                    scratch.mkdir()
            except dcp.CheckpointException as error:
                cause = next(iter(error.failures.values()))[0]
                raise UserError(str(cause.__context__ or cause).partition("\n")[0]) from None
        with world.raising_on_all_ranks():
            add_files(scratch)
        # Each sums what it wrote, which is still in its own cache.
        with world.raising_on_all_ranks():
            own = list(scratch.glob(f"__{world.rank}_*"))
            own += [path for path in scratch.iterdir() if world.rank == 0 and not path.name.startswith("__")]
            checksums = {path.name: _checksum(path) for path in own}
        files = {name: checksum for part in world.all_gather(checksums) for name, checksum in part.items()}
        with world.raising_on_all_ranks():
            if world.rank == 0:
                manifest = {"version": FORMAT_VERSION, **manifest, "files": files, "loss_scale": engine.loss_scale}
                manifest["checksum"] = _manifest_checksum(manifest)
                (scratch / MANIFEST).write_text(json.dumps(manifest, indent=1))
                for path in (*own, scratch / MANIFEST, scratch):
                    _flush(path)
                if final.exists():
                    remove_folder(final)
                scratch.rename(final)
                _flush(folder)
                _prune(folder, manifest["step"], keep, best_step)
    except UserError as error:
        if world.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)
        raise UserError(f"Cannot save {final}: {error}. Is the disk full? The earlier checkpoints are kept.") from None
