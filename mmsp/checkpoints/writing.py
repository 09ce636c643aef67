"""Writes and removes checkpoints, so that a kill at any moment leaves only whole ones."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.futures import Future

from mmsp.checkpoints.format import (
    FORMAT_VERSION,
    MANIFEST,
    Checkpoint,
    file_checksum,
    manifest_checksum,
    with_stored_names,
)
from mmsp.checkpoints.output_dir import checkpoints_in, remove_folder
from mmsp.checkpoints.run_record import abandon
from mmsp.distributed.world import World
from mmsp.errors import UserError
from mmsp.files import write_json
from mmsp.progress import counting

FILE_BYTES = 2**30


def _in_files(items: Sequence[dcp.WriteItem]) -> Iterator[list[dcp.WriteItem]]:
    file: list[dcp.WriteItem] = []
    size = 0
    for item in items:
        assert item.tensor_data
        item_bytes = item.tensor_data.chunk.sizes.numel() * item.tensor_data.properties.dtype.itemsize
        if file and size + item_bytes > FILE_BYTES:
            yield file
            file = []
            size = 0
        file.append(item)
        size += item_bytes
    if file:
        yield file


class _FileByFileWriter(dcp.FileSystemWriter):
    """Writes a rank's tensors into files of limited size.

    torch holds the host copies of all tensors of a file until it has written the last, and its two choices are one
    file for a whole rank, or one for each tensor.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, per_thread_copy_ahead=0)  # Copying ahead would pin those copies.

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[Any]]:
        results = []
        files = list(_in_files(plan.items))
        for number, items in enumerate(counting(files, "Writing the weights and the optimiser", "files")):
            prefix = plan.storage_data.prefix + (f"{number}_" if number else "")
            part = replace(plan, items=items, storage_data=replace(plan.storage_data, prefix=prefix))
            try:
                results += super().write_data(part, planner).wait()
            except RuntimeError as error:  # torch hides the system's reason behind one of its own.
                raise error.__context__ or error from None
        written: Future[list[Any]] = Future()
        written.set_result(results)
        return written


def write_tensors(scratch: Path, state: dict[str, torch.Tensor], world: World) -> None:
    """Writes each rank's part of an engine's state. All ranks call it, and it uses only their `control` group."""
    with world.raising_on_all_ranks():
        try:
            dcp.save(with_stored_names(state), storage_writer=_FileByFileWriter(scratch), process_group=world.control)
        except dcp.CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            raise UserError(str(cause).partition("\n")[0] or type(cause).__name__) from None


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    write_json(folder / MANIFEST, manifest | {"checksum": manifest_checksum(manifest)})
    _flush(folder / MANIFEST)
    _flush(folder)


def seal(scratch: Path, manifest: dict[str, Any], world: World) -> None:
    """Adds the manifest, with a checksum of each file. All ranks call it, and each reads back what it wrote."""
    with world.raising_on_all_ranks():
        written = list(scratch.glob(f"__{world.rank}_*"))
        if world.rank == 0:
            written += [path for path in scratch.iterdir() if not path.name.startswith("__")]
        checksums = {}
        for path in counting(written, "Checking what was written", "files"):
            _flush(path)
            checksums[path.name] = file_checksum(path)
    files = {name: checksum for part in world.all_gather(checksums) for name, checksum in part.items()}
    with world.raising_on_all_ranks():
        if world.rank == 0:
            _write_manifest(scratch, {"version": FORMAT_VERSION, **manifest, "files": files})


def give_name(scratch: Path, folder: Path) -> None:
    """Turns a sealed scratch folder into the checkpoint `folder`."""
    replaced = folder.with_name("removed.tmp")
    if (folder / MANIFEST).exists():  # It may be the only one, so it is deleted only afterwards.
        folder.rename(replaced)
    elif folder.exists():
        abandon(folder)
    scratch.rename(folder)
    _flush(folder.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def rewrite_files(folder: Path, names: Sequence[str], write: Callable[[Path], None]) -> None:
    """Lets `write` replace some files of a checkpoint, each whole or not at all. The checkpoint stays valid."""
    manifest = json.loads((folder / MANIFEST).read_bytes())
    others = {name: checksum for name, checksum in manifest["files"].items() if name not in names}
    _write_manifest(folder, manifest | {"files": others})
    write(folder)
    for name in names:
        _flush(folder / name)
    _write_manifest(folder, manifest | {"files": others | {name: file_checksum(folder / name) for name in names}})


def listed_checkpoints(output_dir: Path) -> dict[int, Checkpoint]:
    """Returns the checkpoints whose manifest can be read, by step and oldest first. Their files are not checked."""
    found = {}
    for step, path in checkpoints_in(output_dir).items():
        with suppress(OSError, ValueError):
            found[step] = Checkpoint(path, json.loads((path / MANIFEST).read_bytes()))
    return found


def prune(output_dir: Path, newest: int, protected: Sequence[int | None], named: int | None, limit: int | None) -> None:
    """Removes the temporary checkpoints before `newest`, and then the oldest others until `limit` are left.

    The `protected` steps stay as the newest does, and count towards the limit. The checkpoint that the user has
    `named` to resume from does not count as temporary.
    """
    saved = {step: checkpoint for step, checkpoint in listed_checkpoints(output_dir).items() if step <= newest}
    removable = [step for step in saved if step != newest and step not in protected]
    removed = [step for step in removable if saved[step].is_temporary and step != named]
    if limit:
        excess = max(0, len(saved) - len(removed) - limit)
        removed += [step for step in removable if step not in removed][:excess]
    for step in removed:
        remove_folder(saved[step].folder)


def drop_lent_optimizers(output_dir: Path, before: int) -> None:
    """Makes plain models of the earlier checkpoints that held the optimiser only so that no work would be lost."""
    for step, checkpoint in listed_checkpoints(output_dir).items():
        if step < before and checkpoint.manifest.get("lent_optimizer"):
            files = checkpoint.manifest["files"]
            sharded = [name for name in files if name.endswith((".distcp", ".metadata"))]
            plain = {name: checksum for name, checksum in files.items() if name not in sharded}
            _write_manifest(
                checkpoint.folder, checkpoint.manifest | {"kinds": [], "lent_optimizer": False, "files": plain}
            )
            for name in sharded:
                (checkpoint.folder / name).unlink()
