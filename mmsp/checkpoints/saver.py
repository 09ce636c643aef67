"""Writes a running model's checkpoints, and the finished model."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from mmsp.checkpoints.format import WEIGHTS, save_checkpoint
from mmsp.checkpoints.output_dir import RUN_FILE, publish
from mmsp.checkpoints.reference_sums import REFERENCE_FILE
from mmsp.config.keys import OutputKeys
from mmsp.distributed.world import World
from mmsp.engines.base import Engine
from mmsp.errors import UserError
from mmsp.model.building import Model
from mmsp.serving.companions import Companions
from mmsp_models.weights.lora import save_lora
from mmsp_models.weights.model_config import write_config
from mmsp_models.weights.saving import BASE_CONFIG_FILE, VALUE_HEAD_FILE, save_model


@dataclass(frozen=True)
class Saver:
    keys: OutputKeys
    model: Model
    engine: Engine
    world: World
    identity: dict[str, Any]
    kinds: tuple[str, ...]  # Of the tensors that resuming needs.
    companions: Companions | None  # On the first rank.

    def save_checkpoint(self, step: int, updates: int, add_log: Callable[[Path], None], only_weights: bool) -> None:
        output = Path(self.keys.output_dir)

        def add_files(folder: Path) -> None:
            add_log(folder)
            for name in (RUN_FILE, *[REFERENCE_FILE] * (output / REFERENCE_FILE).exists()):
                shutil.copyfile(output / name, folder / name)
            if self.model.lora:
                self.model.lora.config.save_pretrained(folder)

        kinds = WEIGHTS if only_weights else self.kinds
        manifest = {"step": step, "updates": updates, "kinds": kinds, "identity": self.identity}
        save_checkpoint(output, manifest, add_files, self.engine, self.world, self.keys.save_total_limit)

    @torch.no_grad()
    def save_final(self, step: int) -> None:
        """Tensors are gathered one at a time, and the first rank writes them."""
        folder, whole = Path(self.keys.output_dir) / "final.tmp", self.engine.whole
        family, lora, source = self.model.family, self.model.lora, self.model.source
        value_head = {name: whole(p).cpu() for name, p in family.named_parameters() if name.startswith("v_head.")}
        state = family.model.state_dict(keep_vars=True)
        tensors = ((name, whole(tensor)) for name, tensor in state.items() if tensor.requires_grad or not lora)
        with self.world.raising_on_all_ranks():
            try:
                if self.companions:
                    folder.mkdir()
                    if lora:
                        save_lora(lora, tensors, source, folder)
                    else:
                        save_model(source, tensors, folder, self.model.precision.compute)
                    if lora and (source.is_scaled or source.window):
                        write_config(source, folder / BASE_CONFIG_FILE)
                    if value_head:
                        save_file(value_head, folder / VALUE_HEAD_FILE, metadata={"format": "pt"})
                    self.companions.write(folder)
                    publish(folder, step)
            except SafetensorError as error:
                raise UserError(f"Cannot save the model to {folder.parent}: {error}. Is the disk full?") from None
            finally:
                for _ in tensors:  # The others take part in every gather, also if writing fails.
                    pass
