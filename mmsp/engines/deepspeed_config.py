"""A user's DeepSpeed JSON, with its "auto" values filled in and with what exactness needs."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from mmsp.config.keys import EngineKeys, OptimizerKeys
from mmsp.errors import UserError, require_extra

_LOSSY = ("zero_quantized_weights", "zero_quantized_gradients", "zero_quantized_nontrainable_weights", "zenflow")
_UNSUPPORTED = "amp torch_autocast compression_training tensor_parallel pipeline sequence_parallel_size"


def _name(engine: EngineKeys) -> str:
    return engine.deepspeed if isinstance(engine.deepspeed, str) else "The key deepspeed"


def read_json(path: str | dict[str, Any]) -> dict[str, Any]:
    if isinstance(path, dict):
        return copy.deepcopy(path)
    try:
        values = json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the DeepSpeed config {path}: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"The DeepSpeed config {path} must hold a JSON object.")
    return values


def zero_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Stage 0 becomes stage 1, which needs less memory, and has fp32 weights and a gradient norm."""
    zero = values.setdefault("zero_optimization", {})
    zero["stage"] = _without_auto(zero).get("stage") or 1
    return zero


def resolve(engine: EngineKeys, keys: OptimizerKeys, hidden_size: int, world_size: int) -> dict[str, Any]:
    """What `deepspeed.initialize` gets. The optimiser and the schedule are taken out: mmsp supplies both."""
    require_extra("deepspeed", "deepspeed", "The key deepspeed")
    values = read_json(engine.deepspeed or "")
    zero = zero_settings(values)

    def settle(section: dict[str, Any], name: str, value: Any, key: str) -> None:
        if section.get(name, "auto") not in ("auto", value):
            raise UserError(f'{_name(engine)} has {name} {section[name]}, and {key} is {value}. Write "auto" there.')
        section[name] = value

    features = {name: values.get(name) for name in _UNSUPPORTED.split()} | {name: zero.get(name) for name in _LOSSY}
    for name, stated in features.items():
        if stated and (not isinstance(stated, dict) or stated.get("enabled", True) not in (False, "auto")):
            raise UserError(f"{_name(engine)} turns on {name}, which mmsp does not support.")
        values.pop(name, None)
    if (zero.get("offload_optimizer") or {}).get("ratio", 1) != 1:
        raise UserError(f"{_name(engine)} has an offload_optimizer ratio, and mmsp offloads all of it or none.")
    settle(values.setdefault("bf16", values.pop("bfloat16", {})), "enabled", engine.bf16 or engine.pure_bf16, "bf16")
    settle(values.setdefault("fp16", {}), "enabled", engine.fp16, "fp16")
    settle(values, "gradient_clipping", keys.max_grad_norm, "max_grad_norm")
    if optimizer := values.pop("optimizer", None):
        if str(optimizer.get("type")).lower() not in ("adam", "adamw") or keys.optim == "sgd":
            asked = optimizer.get("type")
            raise UserError(f"{_name(engine)} asks for the optimizer {asked}, and optim is {keys.optim}.")
        stated = optimizer.get("params", {})
        settle(stated, "lr", keys.learning_rate, "learning_rate")
        settle(stated, "betas", [keys.adam_beta1, keys.adam_beta2], "adam_beta1 and adam_beta2")
        settle(stated, "eps", keys.adam_epsilon, "adam_epsilon")
        settle(stated, "weight_decay", keys.weight_decay, "weight_decay")
    values.pop("scheduler", None)
    sizes = {
        "reduce_bucket_size": hidden_size**2,
        "stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
        "stage3_param_persistence_threshold": 10 * hidden_size,
    }
    zero |= {name: size for name, size in sizes.items() if zero.get(name) == "auto"}
    values.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
    values.setdefault("communication_data_type", "fp32")
    values["bf16"]["check_grad_overflow"] = True
    # A step has as many micro-batches as its plan needs, so DeepSpeed must not count them.
    values |= {"train_batch_size": world_size, "train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}
    values |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False, "steps_per_print": 2**62}
    values = _without_auto(values)
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    if engine.fp16 and not get_accelerator().is_fp16_supported():
        raise UserError("DeepSpeed does not support fp16 on this device. Use bf16.")
    try:
        DeepSpeedZeroConfig(**values["zero_optimization"])
    except (ValueError, AssertionError) as error:
        raise UserError(f"{_name(engine)}, zero_optimization: {' '.join(str(error).split())}") from None
    return values


def _without_auto(values: dict[str, Any]) -> dict[str, Any]:
    """The rest take DeepSpeed's defaults."""
    stated = {key: value for key, value in values.items() if value != "auto"}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in stated.items()}


def stated_schedule(engine: EngineKeys) -> Any:
    return read_json(engine.deepspeed).get("scheduler") if engine.deepspeed else None


def own_schedule(
    engine: EngineKeys, keys: OptimizerKeys, warmup_steps: int, total_steps: int
) -> Callable[[int], float] | None:
    """The JSON's scheduler, which replaces `lr_scheduler_type` as it does under `transformers`' Trainer."""
    if not (stated := stated_schedule(engine)):
        return None
    from deepspeed.runtime import lr_schedules

    auto = {"warmup_min_lr": 0, "warmup_max_lr": keys.learning_rate}
    auto |= {"warmup_num_steps": max(1, warmup_steps), "total_num_steps": total_steps}
    stand_in = torch.optim.SGD([torch.zeros(1)], keys.learning_rate)
    try:
        arguments = {name: auto[name] if value == "auto" else value for name, value in stated.get("params", {}).items()}
        scheduler = getattr(lr_schedules, stated["type"])(stand_in, **arguments)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{_name(engine)}, scheduler: {error}") from None

    def schedule(done: int) -> float:
        scheduler.step(max(0, done - 1))  # DeepSpeed moves its schedule only after a step.
        return stand_in.param_groups[0]["lr"]

    return schedule
