"""From the config to a model inside an engine, and back to a folder."""

from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from mmsp.assembly import Job
from mmsp.checkpoints.output_dir import publish
from mmsp.distributed.world import World
from mmsp.engines.base import Blueprint, Engine
from mmsp.engines.fsdp import FsdpEngine
from mmsp.engines.optimizer import make_optimizer
from mmsp.engines.replicated import ReplicatedEngine
from mmsp.engines.zero import ZeroEngine
from mmsp.errors import UserError
from mmsp.model.building import Policy
from mmsp.model.scorer import Scorer
from mmsp.selfcheck.choice import Kernels
from mmsp.serving.companions import edit_companions
from mmsp_models.layers.fusing import fuse
from mmsp_models.weights.loading import Filler, build_empty, set_frozen_tower_aside
from mmsp_models.weights.lora import save_lora
from mmsp_models.weights.model_config import write_config
from mmsp_models.weights.saving import BASE_CONFIG_FILE, VALUE_HEAD_FILE, save_model
from mmsp_models.weights.source import Source


def load_policy(job: Job, kernels: Kernels, world: World) -> Engine:
    with world.raising_on_all_ranks():
        if job.config.do_train and world.rank == 0:
            edit_companions(job.config, job.source)  # A damaged file is named now, and not after the last step.
    return _load(job, job.source, job.policy, job.config.engine_name, kernels, world)


def load_reference(job: Job, kernels: Kernels, world: World) -> Engine:
    adapter = build_empty(job.reference, recompute=False).requires_grad_(False)
    engine = "replicated" if job.config.engine_name == "replicated" else "fsdp"
    return _load(job, job.reference, Policy(adapter, None, {}), engine, kernels, world)


def _load(job: Job, source: Source, policy: Policy, engine: str, kernels: Kernels, world: World) -> Engine:
    config, adapter = job.config, policy.adapter
    fuse(adapter, kernels.fused)
    with world.raising_on_all_ranks():
        filler = Filler(adapter, source, world.device, policy.given, config.seed)
        set_frozen_tower_aside(adapter, filler, job.precision.compute)
    for module in adapter.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(world.device))
    layers = [layer for layer in (adapter.tower, *adapter.decoder.layers) if layer and list(layer.parameters())]
    root = Scorer(job, adapter, kernels, world.device)
    head = [] if adapter.v_head else [adapter.head_weight]
    blueprint = Blueprint(
        root, layers, head, filler.fill, partial(make_optimizer, config), job.precision, config.max_grad_norm
    )
    if engine == "deepspeed":
        return ZeroEngine(blueprint, world, job.deepspeed or {})
    return (
        ReplicatedEngine(blueprint, world)
        if engine == "replicated"
        else FsdpEngine(blueprint, world, config.fsdp_offload)
    )


@torch.no_grad()
def save_final(job: Job, engine: Engine, world: World) -> None:
    """Tensors are gathered one at a time, and the first rank writes them."""
    folder, policy, adapter = Path(job.config.output_dir) / "final.tmp", job.policy, job.policy.adapter
    value_head = {name: engine.whole(p).cpu() for name, p in adapter.named_parameters() if name.startswith("v_head.")}
    state = adapter.model.state_dict(keep_vars=True)
    tensors = (
        (name, engine.whole(tensor)) for name, tensor in state.items() if tensor.requires_grad or not policy.lora
    )
    with world.raising_on_all_ranks():
        try:
            if world.rank == 0:
                folder.mkdir()
                if policy.lora:
                    save_lora(policy.lora, tensors, job.source, folder)
                else:
                    save_model(job.source, tensors, folder, job.precision.compute)
                if policy.lora and job.source.is_scaled:
                    write_config(job.source, folder / BASE_CONFIG_FILE)
                if value_head:
                    save_file(value_head, folder / VALUE_HEAD_FILE, metadata={"format": "pt"})
                edit_companions(job.config, job.source).write(folder)
                publish(folder, job.steps)
        except SafetensorError as error:
            raise UserError(f"Cannot save the model to {folder.parent}: {error}. Is the disk full?") from None
        finally:
            for _ in tensors:  # The others take part in every gather, also if writing fails.
                pass
