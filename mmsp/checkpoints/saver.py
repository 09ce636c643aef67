"""Writes a running model's checkpoints, and the finished model."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from mmsp.checkpoints.format import Checkpoint, read_on_all_ranks, save_checkpoint
from mmsp.checkpoints.output_dir import LOG_STATE_FILE, RUN_FILE, STATE_FILE, publish
from mmsp.checkpoints.reference_sums import REFERENCE_FILE
from mmsp.config.keys import OutputKeys
from mmsp.distributed.world import World
from mmsp.engines.base import Engine
from mmsp.engines.updating import WEIGHTS
from mmsp.errors import UserError
from mmsp.model.building import Model
from mmsp.serving.companions import Companions
from mmsp_models.adapters.lora import save_lora
from mmsp_models.weights.saving import VALUE_HEAD_FILE, save_model

_NOT_THE_MODEL = (RUN_FILE, STATE_FILE, LOG_STATE_FILE, REFERENCE_FILE)


@dataclass(frozen=True)
class Saver:
    keys: OutputKeys
    model: Model
    engine: Engine
    world: World
    identity: dict[str, Any]
    kinds: tuple[str, ...]  # Of the tensors that resuming needs.
    companions: Companions | None  # On the first rank.

    def save_checkpoint(
        self, step: int, updates: int, add_log: Callable[[Path], None], only_weights: bool, best_step: int | None
    ) -> None:
        """It is also a folder that loads as it is, unless that would store a whole model twice."""
        output = Path(self.keys.output_dir)

        def add_files(folder: Path) -> None:
            if self.model.lora or only_weights:
                self._write_model(folder)
            if self.world.rank == 0:
                add_log(folder)
                for name in (RUN_FILE, *[REFERENCE_FILE] * (output / REFERENCE_FILE).exists()):
                    shutil.copyfile(output / name, folder / name)

        kinds = () if only_weights and self.kinds != WEIGHTS else self.kinds  # Plain SGD can always resume.
        manifest = {"step": step, "updates": updates, "kinds": kinds, "identity": self.identity}
        save_checkpoint(output, manifest, add_files, self.engine, self.world, self.keys.save_total_limit, best_step)

    def save_final(self, ending: dict[str, Any], best: Path | None = None) -> None:
        """The engine's model, or that of the checkpoint `best`. `ending` goes into the run's record."""
        folder, copied = Path(self.keys.output_dir) / "final.tmp", []
        if best:
            if not isinstance(checkpoint := read_on_all_ranks(best, self.world), Checkpoint):
                raise UserError(f"The best checkpoint, {best}, is damaged ({checkpoint}). Export another one.")
            if checkpoint.manifest["kinds"]:
                checkpoint.restore(self.engine, self.world, only_weights=True)
            else:
                copied = [best / name for name in checkpoint.manifest["files"] if name not in _NOT_THE_MODEL]
        with self.world.raising_on_all_ranks():
            if self.world.rank == 0:
                folder.mkdir()
                for path in copied:
                    shutil.copyfile(path, folder / path.name)
        with self.world.raising_on_all_ranks():
            try:
                if not copied:
                    self._write_model(folder)
            except UserError as error:
                raise UserError(f"Cannot save the model to {folder.parent}: {error}. Is the disk full?") from None
            if self.world.rank == 0:
                publish(folder, ending)

    def _whole(self, own: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        """On the first rank, those of all stages."""
        world, seen = self.world, set()
        each = world.size // world.stages
        for stage, names in enumerate(world.all_gather(list(own))[::each] if world.stages > 1 else [list(own)]):
            for name in (name for name in names if name not in seen):
                seen.add(name)
                whole = self.engine.whole(own[name]) if stage == world.stage else None
                if (whole := world.to_first_rank(stage * each, whole)) is not None:
                    yield name, whole
                if world.stages > 1:  # Or a later stage would wait for all the earlier ones within one timeout.
                    world.barrier()

    @torch.no_grad()
    def _write_model(self, folder: Path) -> None:
        """Tensors are gathered one at a time, and the first rank writes them."""
        family, lora, source = self.model.family, self.model.lora, self.model.source
        own_head = {name: weight for name, weight in family.named_parameters() if name.startswith("v_head.")}
        value_head = {name: tensor.cpu() for name, tensor in self._whole(own_head)}
        state, pickled = family.model.state_dict(keep_vars=True), not self.keys.save_safetensors
        tensors = self._whole({name: tensor for name, tensor in state.items() if tensor.requires_grad or not lora})
        try:
            if self.companions:
                if lora:
                    save_lora(lora, tensors, source, folder, pickled)
                else:
                    save_model(source, tensors, folder, self.model.precision.compute, pickled=pickled)
                if value_head:
                    save_file(value_head, folder / VALUE_HEAD_FILE, metadata={"format": "pt"})
                self.companions.write(folder)
        except SafetensorError as error:
            raise UserError(str(error)) from None
        finally:
            for _ in tensors:  # The others take part in every gather, also if writing fails.
                pass
