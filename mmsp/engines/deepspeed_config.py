"""Reads a user's DeepSpeed JSON, fills in its "auto" values, and adds what exactness needs."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from mmsp.config.keys import EngineKeys, OptimizerKeys
from mmsp.errors import UserError, require_extra

_LOSSY = ("zero_quantized_weights", "zero_quantized_gradients", "zero_quantized_nontrainable_weights", "zenflow")
_UNSUPPORTED = (
    "amp",
    "torch_autocast",
    "compression_training",
    "tensor_parallel",
    "pipeline",
    "sequence_parallel_size",
)


def _name(engine: EngineKeys) -> str:
    """Returns what a message calls the DeepSpeed config: its path, or the key that holds it."""
    return engine.deepspeed if isinstance(engine.deepspeed, str) else "The key deepspeed"


def read_json(path: str | dict[str, Any]) -> dict[str, Any]:
    """Returns a DeepSpeed config that may be changed, from its file or from the values themselves."""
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
    """Returns the config's ZeRO section, after setting its stage in place.

    Stage 0 becomes stage 1, which needs less memory, and has fp32 weights and a gradient norm.
    """
    zero = values.setdefault("zero_optimization", {})
    zero["stage"] = _without_auto(zero).get("stage") or 1
    return zero


def resolve(engine: EngineKeys, keys: OptimizerKeys, hidden_size: int, world_size: int) -> dict[str, Any]:
    """Returns the config for `deepspeed.initialize`, without the optimiser and the schedule, which mmsp supplies."""
    require_extra("deepspeed", "deepspeed", "The key deepspeed")
    values = read_json(engine.deepspeed or "")
    zero = zero_settings(values)
    _refuse_unsupported(engine, values, zero)

    bf16 = values.setdefault("bf16", values.pop("bfloat16", {}))  # DeepSpeed knows both names.
    _set_from_key(engine, bf16, "enabled", engine.bf16 or engine.pure_bf16, key="bf16")
    _set_from_key(engine, values.setdefault("fp16", {}), "enabled", engine.fp16, key="fp16")
    _set_from_key(engine, values, "gradient_clipping", keys.max_grad_norm, key="max_grad_norm")
    optimizer = values.pop("optimizer", None)
    if optimizer:
        _check_optimizer(engine, keys, optimizer)
    values.pop("scheduler", None)

    auto_sizes = {
        "reduce_bucket_size": hidden_size**2,
        "stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
        "stage3_param_persistence_threshold": 10 * hidden_size,
    }
    zero |= {name: size for name, size in auto_sizes.items() if zero.get(name) == "auto"}
    values.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
    values.setdefault("communication_data_type", "fp32")
    bf16["check_grad_overflow"] = True
    # A step has as many micro-batches as its plan needs, so DeepSpeed must not count them.
    values |= {"train_batch_size": world_size, "train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}
    values |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False, "steps_per_print": 2**62}

    values = _without_auto(values)
    _check_with_deepspeed(engine, values)
    return values


def _is_turned_on(feature: Any) -> bool:
    """Returns whether a feature is on. It is either one value, or a section that may have the field `enabled`."""
    if feature and isinstance(feature, dict):
        return feature.get("enabled", True) not in (False, "auto")
    return bool(feature)


def _refuse_unsupported(engine: EngineKeys, values: dict[str, Any], zero: dict[str, Any]) -> None:
    """Raises a `UserError` for a feature that is turned on, and removes the sections of those that are off."""
    features = {name: values.get(name) for name in _UNSUPPORTED} | {name: zero.get(name) for name in _LOSSY}
    for name, feature in features.items():
        if _is_turned_on(feature):
            raise UserError(f"{_name(engine)} turns on {name}, which mmsp does not support.")
        values.pop(name, None)
    if (zero.get("offload_optimizer") or {}).get("ratio", 1) != 1:
        raise UserError(f"{_name(engine)} has an offload_optimizer ratio, and mmsp offloads all of it or none.")


def _set_from_key(engine: EngineKeys, section: dict[str, Any], name: str, value: Any, key: str) -> None:
    """Sets a field to the `value` of mmsp's `key`. The JSON may say "auto" or the same, and nothing else."""
    if section.get(name, "auto") not in ("auto", value):
        raise UserError(f'{_name(engine)} has {name} {section[name]}, and {key} is {value}. Write "auto" there.')
    section[name] = value


def _check_optimizer(engine: EngineKeys, keys: OptimizerKeys, optimizer: dict[str, Any]) -> None:
    """Raises a `UserError` unless the JSON's optimiser is the one that mmsp's keys describe."""
    kind = optimizer.get("type")
    if str(kind).lower() not in ("adam", "adamw") or keys.optim == "sgd":
        raise UserError(f"{_name(engine)} asks for the optimizer {kind}, and optim is {keys.optim}.")
    params = optimizer.get("params", {})
    _set_from_key(engine, params, "lr", keys.learning_rate, key="learning_rate")
    _set_from_key(engine, params, "betas", [keys.adam_beta1, keys.adam_beta2], key="adam_beta1 and adam_beta2")
    _set_from_key(engine, params, "eps", keys.adam_epsilon, key="adam_epsilon")
    _set_from_key(engine, params, "weight_decay", keys.weight_decay, key="weight_decay")


def _check_with_deepspeed(engine: EngineKeys, values: dict[str, Any]) -> None:
    """Turns what DeepSpeed itself would refuse into a `UserError`."""
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    if engine.fp16 and not get_accelerator().is_fp16_supported():
        raise UserError("DeepSpeed does not support fp16 on this device. Use bf16.")
    try:
        DeepSpeedZeroConfig(**values["zero_optimization"])
    except (ValueError, AssertionError) as error:
        raise UserError(f"{_name(engine)}, zero_optimization: {' '.join(str(error).split())}") from None


def _without_auto(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the config without the fields that still say "auto", which so take DeepSpeed's defaults."""
    stated = {key: value for key, value in values.items() if value != "auto"}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in stated.items()}


def stated_schedule(engine: EngineKeys) -> Any:
    return read_json(engine.deepspeed).get("scheduler") if engine.deepspeed else None


def own_schedule(
    engine: EngineKeys, keys: OptimizerKeys, warmup_steps: int, total_steps: int
) -> Callable[[int], float] | None:
    """Returns the JSON's schedule, if it has one. As under `transformers`' Trainer, it replaces `lr_scheduler_type`."""
    stated = stated_schedule(engine)
    if not stated:
        return None
    from deepspeed.runtime import lr_schedules

    auto = {
        "warmup_min_lr": 0,
        "warmup_max_lr": keys.learning_rate,
        "warmup_num_steps": max(1, warmup_steps),
        "total_num_steps": total_steps,
    }
    stand_in = torch.optim.SGD([torch.zeros(1)], keys.learning_rate)
    try:
        arguments = {name: auto[name] if value == "auto" else value for name, value in stated.get("params", {}).items()}
        scheduler = getattr(lr_schedules, stated["type"])(stand_in, **arguments)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{_name(engine)}, scheduler: {error}") from None

    def schedule(finished_steps: int) -> float:
        scheduler.step(max(0, finished_steps - 1))  # DeepSpeed moves its schedule only after a step.
        return stand_in.param_groups[0]["lr"]

    return schedule
