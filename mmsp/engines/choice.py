"""Makes the engine that a config's keys ask for."""

from typing import Any

import torch

from mmsp.config.keys import EngineKeys
from mmsp.distributed.world import World
from mmsp.engines.base import Blueprint, Engine, Precision
from mmsp.engines.deepspeed_config import read_json, resolve, zero_settings
from mmsp.engines.fsdp import FsdpEngine
from mmsp.engines.replicated import ReplicatedEngine
from mmsp.engines.zero import ZeroEngine


def choose_precision(keys: EngineKeys) -> Precision:
    if keys.pure_bf16:
        return Precision(compute=torch.bfloat16, master=torch.bfloat16)
    if keys.fp16:
        return Precision(compute=torch.float16, master=torch.float32, loss_scale=keys.initial_loss_scale)
    return Precision(compute=torch.bfloat16 if keys.bf16 else torch.float32, master=torch.float32)


def describe_sharding(name: str, keys: EngineKeys) -> dict[str, Any]:
    """Returns what the engine of that name shards and offloads, as fields of the planner's `Sizes`."""
    if keys.deepspeed:
        zero = zero_settings(read_json(keys.deepspeed))
    else:
        zero = {"stage": 3 if name == "fsdp" else 0}

    def offloads(section: str) -> bool:
        device = (zero.get(section) or {}).get("device", "none")
        return keys.fsdp_offload or device not in ("none", "auto")

    return {
        "zero_stage": zero["stage"],
        "offload_optimizer": offloads("offload_optimizer"),
        "offload_weights": offloads("offload_param"),
    }


def make_engine(name: str, keys: EngineKeys, blueprint: Blueprint, hidden_size: int, world: World) -> Engine:
    if name == "deepspeed":
        return ZeroEngine(blueprint, world, resolve(keys, blueprint.optimizer, hidden_size, world.size))
    if name == "replicated":
        return ReplicatedEngine(blueprint, world)
    return FsdpEngine(blueprint, world, keys.fsdp_offload)
