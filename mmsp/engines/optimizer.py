"""The optimiser and the learning-rate schedule."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from transformers import get_scheduler

from mmsp.config.keys import EngineKeys, OptimizerKeys
from mmsp.engines.deepspeed_config import own_schedule
from mmsp.errors import UserError


def make_optimizer(keys: OptimizerKeys, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    kinds: dict[tuple[bool, object], list[torch.Tensor]] = defaultdict(list)
    for parameter in parameters:
        # Under ZeRO-3 a parameter is an empty vector, and `ds_shape` is its shape. One fused update takes one mesh.
        is_matrix = len(getattr(parameter, "ds_shape", parameter.shape)) > 1
        kinds[is_matrix, getattr(parameter, "device_mesh", None)].append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": kinds[kind], "weight_decay": keys.weight_decay * kind[0]}
        for kind in sorted(kinds, key=lambda kind: not kind[0])
    ] or [{"params": []}]  # A reference model trains nothing.
    if keys.optim == "sgd":
        return torch.optim.SGD(groups, keys.learning_rate)
    betas = keys.adam_beta1, keys.adam_beta2
    return torch.optim.AdamW(groups, keys.learning_rate, betas, keys.adam_epsilon, fused=True)


def make_schedule(keys: OptimizerKeys, engine: EngineKeys, total_steps: int) -> Callable[[int], float]:
    """The learning rate after a number of finished steps. It has no state, so there is none to save."""
    fraction = keys.warmup_steps or keys.warmup_ratio
    warmup_steps = int(keys.warmup_steps) if keys.warmup_steps >= 1 else math.ceil(fraction * total_steps)
    if schedule := own_schedule(engine, keys, warmup_steps, total_steps):
        return schedule
    stand_in = torch.optim.SGD([torch.zeros(1)], keys.learning_rate)
    try:
        scheduler = get_scheduler(keys.lr_scheduler_type, stand_in, warmup_steps, total_steps, keys.lr_scheduler_kwargs)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"lr_scheduler_kwargs do not suit {keys.lr_scheduler_type}: {error}") from None
    return lambda done: keys.learning_rate * scheduler.lr_lambdas[0](done)
