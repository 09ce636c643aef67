"""DeepSpeed's ZeRO."""

import math
import os
from typing import Any

import torch
from torch import Tensor

from mmsp.engines.base import Blueprint
from mmsp.parallel.world import World


def _input_needs_gradient(_: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """ZeRO-3 frees a layer when its input has its gradient: too early if that needs none, as under LoRA."""
    if torch.is_grad_enabled():
        inputs[0].requires_grad_()


class ZeroEngine:
    def __init__(self, blueprint: Blueprint, world: World, settings: dict[str, Any]) -> None:
        # DeepSpeed reads these even where the process group exists already.
        for name, value in (("RANK", world.rank), ("LOCAL_RANK", world.local_rank), ("WORLD_SIZE", world.size)):
            os.environ.setdefault(name, str(value))
        import deepspeed

        self._deepspeed, self._world_size = deepspeed, world.size
        root, dtype = blueprint.root, blueprint.precision.compute
        partitioned = settings["zero_optimization"]["stage"] == 3
        deepspeed.init_distributed("nccl" if world.device.type == "cuda" else "gloo", dist_init_required=False)
        for module in (*blueprint.layers, root):
            blueprint.fill(module.parameters(), dtype, dtype)
            if partitioned:
                deepspeed.zero.Init(module=module, config_dict_or_path=settings, dtype=dtype)
        if partitioned:
            # A leaf is gathered once for all that happens inside it, such as tiles, whose count differs by rank.
            deepspeed.utils.set_z3_leaf_modules(root, list({type(layer) for layer in blueprint.layers}))
            for layer in blueprint.layers:
                layer.register_forward_pre_hook(_input_needs_gradient)
            for parameter in blueprint.read_directly:
                deepspeed.zero.register_external_parameter(root, parameter)
        self._optimizer = blueprint.make_optimizer([p for p in root.parameters() if p.requires_grad])
        buffers = [
            (module, name, buffer) for module in root.modules() for name, buffer in module.named_buffers(recurse=False)
        ]
        self._engine, *_ = deepspeed.initialize(model=root, optimizer=self._optimizer, config=settings)
        for module, name, buffer in buffers:
            setattr(module, name, buffer)  # Rope frequencies must stay in fp32.

    def forward(self, shard: Any) -> Tensor:
        return self._engine(shard)

    def backward(self, loss: Tensor, last: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(last)
        self._engine.backward(loss * self._world_size, scale_wrt_gas=False)  # It averages over ranks.
        if not last:
            self._engine.step()  # Only bookkeeping before the boundary.

    def step(self, learning_rate: float) -> float:
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._engine.step()
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.inf

    def whole(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            return self._deepspeed.utils.safe_get_full_fp32_param(tensor)
        with self._deepspeed.zero.GatheredParameters([tensor], enabled=hasattr(tensor, "ds_id")), torch.no_grad():
            return tensor.clone()
