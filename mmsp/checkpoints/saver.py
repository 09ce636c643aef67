"""Writes a running model's checkpoints, and the finished model."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mmsp.checkpoints.format import Checkpoint, read_on_all_ranks
from mmsp.checkpoints.model_files.editing import ModelFiles
from mmsp.checkpoints.output_dir import (
    FINAL_SCRATCH,
    LOG_STATE_FILE,
    REFERENCE_FILE,
    ROLLOUTS_FILE,
    RUN_FILE,
    STATE_FILE,
)
from mmsp.checkpoints.run_record import RunRecord
from mmsp.checkpoints.writing import give_name, seal, write_tensors
from mmsp.config.keys import OutputKeys
from mmsp.console import say
from mmsp.data.feature_cache import FeatureCache
from mmsp.distributed.world import World
from mmsp.engines.base import Engine
from mmsp.engines.state_kinds import WEIGHTS
from mmsp.errors import UserError
from mmsp.progress import counting, working
from mmsp.sharded_model.building import Model
from mmsp_models.adapters.lora import save_lora
from mmsp_models.weights.saving import VALUE_HEAD_FILE, save_model
from mmsp_models.weights.stored import write_weights

_NOT_THE_MODEL = (RUN_FILE, STATE_FILE, LOG_STATE_FILE, REFERENCE_FILE, ROLLOUTS_FILE)
_VALUE_HEAD = "v_head."
NamedTensors = Iterable[tuple[str, torch.Tensor]]


class SaveFailed(UserError):
    """All ranks raise it, and nothing of the failed save is left on the disk."""


class CheckpointKind(NamedTuple):
    resumable: bool  # Whether it holds the optimiser.
    temporary: bool  # Whether the next resumable checkpoint replaces it.


@dataclass(frozen=True)
class Saver:
    keys: OutputKeys
    model: Model
    engine: Engine
    world: World
    identity: dict[str, Any]
    kinds: tuple[str, ...]  # Resuming needs the tensors of these kinds.
    save_method: Callable[[Path], None]  # It adds the training method's own files to a checkpoint.
    cache: FeatureCache | None
    model_files: ModelFiles | None  # Only the first rank has these files and the record.
    record: RunRecord | None
    # Whether tensors may be gathered across devices. They may not once a rank has failed in the middle of a step.
    gathers: bool = True

    @property
    def output_dir(self) -> Path:
        return Path(self.keys.output_dir)

    @property
    def always_resumable(self) -> bool:
        """Whether a checkpoint can be resumed even under `save_only_model`, as with plain SGD."""
        return self.kinds == WEIGHTS or not self.keys.save_only_model

    def folder(self, step: int) -> Path:
        return self.output_dir / f"checkpoint-{step}"

    def save_checkpoint(self, step: int, updates: int, kind: CheckpointKind, add_log: Callable[[Path], None]) -> None:
        """A checkpoint gets its name only when every rank has finished. All ranks call it."""
        folder = self.folder(step)
        scratch = folder.with_name(f"{folder.name}.tmp")
        manifest = {
            "step": step,
            "updates": updates,
            "kinds": self.kinds if kind.resumable else (),
            "identity": self.identity,
            "loss_scale": self.engine.loss_scale,
            "temporary": kind.temporary,
            "lent_optimizer": kind.resumable and not kind.temporary and not self.always_resumable,
        }
        with working(f"Saving {folder.name}"):
            self._fill(scratch, str(folder), partial(self._write_checkpoint, scratch, manifest, add_log))
            with self.world.raising_on_all_ranks():
                if self.record:
                    with self.record.taking_over():
                        give_name(scratch, folder)

    def _write_checkpoint(self, scratch: Path, manifest: dict[str, Any], add_log: Callable[[Path], None]) -> None:
        if manifest["kinds"]:
            write_tensors(scratch, self.engine.state(manifest["kinds"]), self.world)
        # It is also a folder that loads as it is, unless that would store a whole model twice.
        is_plain_model = self.keys.save_only_model and not manifest["temporary"]
        is_loadable = self.model.lora or is_plain_model
        with self.world.raising_on_all_ranks():
            if is_loadable and self.gathers:
                self._write_engine_model(scratch)
            elif is_loadable:
                self._write_stored_model(scratch)
            if self.record:
                add_log(scratch)
                self.save_method(scratch)
                self.record.copy_into(scratch)
        seal(scratch, manifest, self.world)

    def save_final(self, ending: dict[str, Any], best: Path | None, write_summaries: Callable[[], None]) -> None:
        """Saves the engine's model, or that of the checkpoint `best`. `ending` goes into the run's record."""
        scratch = self.output_dir / FINAL_SCRATCH
        with working("Saving the model"):
            copied = self._restore_best(best) if best else []
            self._fill(scratch, f"the model to {self.output_dir}", partial(self._write_final, scratch, copied))
            with self.world.raising_on_all_ranks():
                if self.record:
                    self.record.publish(ending, write_summaries)

    def _restore_best(self, best: Path) -> list[Path]:
        """Loads a checkpoint into the engine. If it is a plain model, returns the files to copy instead."""
        checkpoint = read_on_all_ranks(best, self.world)
        if not isinstance(checkpoint, Checkpoint):
            raise UserError(f"The best checkpoint, {best}, is damaged ({checkpoint}). Export another one.")
        if checkpoint.manifest["kinds"]:
            checkpoint.restore(self.engine, self.world, only_weights=True)
            return []
        return [best / name for name in checkpoint.manifest["files"] if name not in _NOT_THE_MODEL]

    def _write_final(self, scratch: Path, copied: list[Path]) -> None:
        with self.world.raising_on_all_ranks():
            if not copied:
                self._write_engine_model(scratch)
            elif self.world.rank == 0:
                for path in copied:
                    shutil.copyfile(path, scratch / path.name)

    def _fill(self, scratch: Path, what: str, write: Callable[[], None]) -> None:
        """Lets `write` fill a new folder. If that fails, the feature cache gives up its space for a second try."""
        while True:
            try:
                with self.world.raising_on_all_ranks():
                    if self.world.rank == 0:
                        shutil.rmtree(scratch, ignore_errors=True)
                        scratch.mkdir()
                return write()
            except UserError as error:
                if self.world.rank == 0:
                    shutil.rmtree(scratch, ignore_errors=True)
                freed = self.cache is not None and self.cache.give_way()
                if not any(self.world.all_gather(freed)):
                    reason = str(error).rstrip(".")
                    raise SaveFailed(f"Cannot save {what}: {reason}. If the disk is full, make room.") from None
                say(f"Saving {what} failed. Trying again without the cache of the tower's features.")

    def _whole(self, local: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        """Gathers tensors one at a time. The first rank gets those of all pipeline stages."""
        world = self.world
        seen: set[str] = set()
        stage_size = world.size // world.stages
        names_by_stage = world.all_gather(list(local))[::stage_size] if world.stages > 1 else [list(local)]
        for stage, names in enumerate(names_by_stage):
            unseen = [name for name in names if name not in seen]  # Two stages may hold a tied embedding.
            for name in counting(unseen, "Writing the model", "tensors"):
                seen.add(name)
                whole = self.engine.whole(local[name]) if stage == world.stage else None
                whole = world.to_first_rank(stage * stage_size, whole)
                if whole is not None:
                    yield name, whole
                if world.stages > 1:  # Or a later stage would wait for all the earlier ones within one timeout.
                    world.barrier()

    @torch.no_grad()
    def _write_engine_model(self, folder: Path) -> None:
        family = self.model.family
        local_head = {name: weight for name, weight in family.named_parameters() if name.startswith(_VALUE_HEAD)}
        value_head = {name: tensor.cpu() for name, tensor in self._whole(local_head)}
        state = family.model.state_dict(keep_vars=True)
        if self.model.lora:
            state = {name: tensor for name, tensor in state.items() if tensor.requires_grad}
        tensors = self._whole(state)
        try:
            self._write_model(folder, tensors, value_head)
        finally:
            for _ in tensors:  # The others take part in every gather, also if writing fails.
                pass

    def _write_stored_model(self, folder: Path) -> None:
        """Makes the model's files from the sharded ones in the same folder, which needs no other rank."""
        if self.world.rank == 0:
            readers = Checkpoint(folder, {}).weights()
            value_head = {name: read() for name, read in readers.items() if name.startswith(_VALUE_HEAD)}
            tensors = ((name, read()) for name, read in readers.items() if name not in value_head)
            self._write_model(folder, tensors, value_head)

    def _write_model(self, folder: Path, tensors: NamedTensors, value_head: dict[str, torch.Tensor]) -> None:
        if not self.model_files:
            return
        pickled = not self.keys.save_safetensors
        if self.model.lora:
            save_lora(self.model.lora, tensors, self.model.source, folder, pickled)
        else:
            save_model(self.model.source, tensors, folder, self.model.precision.compute, pickled=pickled)
        if value_head:
            write_weights(value_head, folder / VALUE_HEAD_FILE)
        self.model_files.write(folder)
