"""From the config to a model inside an engine, and back to a folder."""

from functools import partial
from pathlib import Path

import torch

from mmsp.config import Config
from mmsp.engines.base import Blueprint, Engine, Precision
from mmsp.engines.fsdp import FsdpEngine
from mmsp.errors import UserError
from mmsp.parallel.kernels import Kernel
from mmsp.parallel.world import World
from mmsp.trainer.optimizer import make_optimizer
from mmsp.trainer.scorer import Scorer
from mmsp_models.adapters import TextAdapter
from mmsp_models.loading import Filler, build_empty, freeze, set_frozen_tower_aside
from mmsp_models.saving import save_model
from mmsp_models.source import Source
from mmsp_processors.vision import VisionRules


def choose_precision(config: Config) -> Precision:
    if config.pure_bf16:
        return Precision(torch.bfloat16, torch.bfloat16)
    return Precision(torch.bfloat16 if config.bf16 else torch.float32, torch.float32)


def load_model(
    config: Config, source: Source, rules: VisionRules | None, kernel: Kernel, world: World
) -> tuple[TextAdapter, Engine]:
    precision = choose_precision(config)
    with world.agreeing():
        adapter = build_empty(source, config.gradient_checkpointing and not config.disable_gradient_checkpointing)
        freeze(
            adapter,
            tower=config.freeze_vision_tower,
            projector=config.freeze_multi_modal_projector,
            language_model=config.freeze_language_model,
        )
        if not any(parameter.requires_grad for parameter in adapter.parameters()):
            raise UserError("The freeze_* keys leave nothing to train.")
        filler = Filler(adapter, source, world.device)
        set_frozen_tower_aside(adapter, filler, precision.compute)
    for module in adapter.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(world.device))
    blocks = adapter.tower.blocks if adapter.tower is not None else []
    layers = [layer for layer in (*blocks, *adapter.decoder.layers) if list(layer.parameters())]
    root = Scorer(adapter, rules, kernel, precision.compute)
    blueprint = Blueprint(root, layers, filler.fill, partial(make_optimizer, config), precision, config.max_grad_norm)
    return adapter, FsdpEngine(blueprint, world)


def save_final(config: Config, source: Source, adapter: TextAdapter, engine: Engine, world: World) -> None:
    """Tensors are gathered one at a time, and the first rank writes them."""
    tensors = ((name, engine.whole(tensor)) for name, tensor in adapter.model.state_dict(keep_vars=True).items())
    with torch.no_grad():
        if world.rank == 0:
            save_model(source, tensors, Path(config.output_dir), choose_precision(config).compute)
        for _ in tensors:
            pass
    world.largest(0)  # No rank leaves before the folder is whole.
