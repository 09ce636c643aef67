"""Makes the learning-rate schedule."""

import math
from collections.abc import Callable

import torch
from transformers import get_scheduler

from mmsp.config.keys import EngineKeys, OptimizerKeys
from mmsp.engines.deepspeed_config import own_schedule
from mmsp.errors import UserError


def make_schedule(keys: OptimizerKeys, engine: EngineKeys, total_steps: int) -> Callable[[int], float]:
    """Returns the learning rate as a function of the finished steps. It has no state, so there is none to save."""
    if keys.warmup_steps >= 1:
        warmup_steps = int(keys.warmup_steps)
    else:
        warmup_share = keys.warmup_steps or keys.warmup_ratio
        warmup_steps = math.ceil(warmup_share * total_steps)
    deepspeed_schedule = own_schedule(engine, keys, warmup_steps, total_steps)
    if deepspeed_schedule:
        return deepspeed_schedule
    stand_in = torch.optim.SGD([torch.zeros(1)], keys.learning_rate)
    try:
        scheduler = get_scheduler(keys.lr_scheduler_type, stand_in, warmup_steps, total_steps, keys.lr_scheduler_kwargs)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"lr_scheduler_kwargs do not suit {keys.lr_scheduler_type}: {error}") from None
    return lambda finished_steps: keys.learning_rate * scheduler.lr_lambdas[0](finished_steps)
