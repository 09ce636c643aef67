"""The engine that a config's keys ask for."""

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
        return Precision(torch.bfloat16, torch.bfloat16)
    if keys.fp16:
        return Precision(torch.float16, torch.float32, keys.initial_loss_scale)
    return Precision(torch.bfloat16 if keys.bf16 else torch.float32, torch.float32)


def describe_sharding(name: str, keys: EngineKeys) -> dict[str, Any]:
    """What the engine shards and offloads, as fields of `Sizes`."""
    zero: Any = zero_settings(read_json(keys.deepspeed)) if keys.deepspeed else {"stage": 3 if name == "fsdp" else 0}

    def offloads(part: str) -> bool:
        return keys.fsdp_offload or (zero.get(f"offload_{part}") or {}).get("device", "none") not in ("none", "auto")

    offloading = {"offload_optimizer": offloads("optimizer"), "offload_weights": offloads("param")}
    return {"zero_stage": zero["stage"], **offloading}


def make_engine(name: str, keys: EngineKeys, blueprint: Blueprint, hidden_size: int, world: World) -> Engine:
    if name == "deepspeed":
        return ZeroEngine(blueprint, world, resolve(keys, blueprint.optimizer, hidden_size, world.size))
    if name == "replicated":
        return ReplicatedEngine(blueprint, world)
    return FsdpEngine(blueprint, world, keys.fsdp_offload)
