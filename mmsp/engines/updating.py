"""The optimiser, and the update of mmsp's own engines: unscaling, clipping, and the state that a checkpoint holds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mmsp.config.keys import OptimizerKeys
from mmsp_models.adapters.dora import MAGNITUDE
from mmsp_models.bitsandbytes import bitsandbytes
from mmsp_models.parts import part_of

WEIGHTS, MOMENTS = ("weights",), ("exp_avg", "exp_avg_sq")
MOMENTS_IN_8_BITS = ("state1", "state2", "absmax1", "absmax2")  # A small tensor's are fp32, and have no scales.
_STEPS_TO_DOUBLE = 2000


def _rate_factor(keys: OptimizerKeys, name: str, is_matrix: bool) -> float:
    own = {"vision tower": keys.vit_lr, "projector": keys.aligner_lr}.get(part_of(name))
    factor = 1.0 if own is None or not keys.learning_rate else own / keys.learning_rate
    return factor * (keys.loraplus_lr_ratio or 1) if ".lora_B." in name or not is_matrix else factor


def make_optimizer(keys: OptimizerKeys, parameters: Mapping[str, Tensor]) -> torch.optim.Optimizer:
    kinds: dict[tuple[bool, float, object], list[Tensor]] = defaultdict(list)
    for name, parameter in parameters.items():
        # Under ZeRO-3 a parameter is an empty vector, and `ds_shape` is its shape. One fused update takes one mesh.
        is_matrix = len(getattr(parameter, "ds_shape", parameter.shape)) > 1
        mesh = getattr(parameter, "device_mesh", None)
        kinds[is_matrix or MAGNITUDE in name, _rate_factor(keys, name, is_matrix), mesh].append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": kinds[kind], "weight_decay": keys.weight_decay * kind[0], "rate_factor": kind[1]}
        for kind in sorted(kinds, key=lambda kind: not kind[0])
    ] or [{"params": [], "rate_factor": 1}]  # A reference model, or a frozen stage.
    if keys.optim == "sgd" or not parameters:
        return torch.optim.SGD(groups, keys.learning_rate)
    arguments = groups, keys.learning_rate, (keys.adam_beta1, keys.adam_beta2), keys.adam_epsilon
    if not keys.is_8_bit:
        return torch.optim.AdamW(*arguments, fused=True)
    optimizer = bitsandbytes().optim.AdamW8bit(*arguments)
    for number, group in enumerate(optimizer.param_groups):
        for place, parameter in enumerate(group["params"]):
            optimizer.init_state(group, parameter, number, place)
    for name, parameter in parameters.items():
        if part_of(name) == "embedding":  # As under the Trainer of `transformers`, its moments stay in fp32.
            moments = {kind: torch.zeros_like(parameter, dtype=torch.float32) for kind in MOMENTS_IN_8_BITS[:2]}
            optimizer.state[parameter] = {"step": 0, **moments}
    return optimizer


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * group["rate_factor"]


def adam_state(optimizer: torch.optim.Optimizer, master: Tensor) -> dict[str, Tensor]:
    """Made here if need be, since the optimiser has none for a parameter that has not had a gradient."""
    if not optimizer.state[master]:
        moments = {name: torch.zeros_like(master) for name in MOMENTS}
        optimizer.state[master] = {"step": torch.zeros((), device=master.device), **moments}
    return optimizer.state[master]


def set_updates(optimizer: torch.optim.Optimizer, updates: int) -> None:
    for state in optimizer.state.values():
        if "step" in state:
            state["step"] = state["step"] * 0 + updates  # A tensor in torch, and a number in bitsandbytes.


class Updater:
    """With a `loss_scale`, as fp16 needs, it follows torch's GradScaler. All ranks see one norm, and so agree."""

    def __init__(self, keys: OptimizerKeys, masters: dict[str, Tensor], loss_scale: float | None) -> None:
        self.optimizer, self._masters, self._max_norm = make_optimizer(keys, masters), masters, keys.max_grad_norm
        self.loss_scale = {"cur_scale": loss_scale, "good_steps": 0} if loss_scale else {}

    def backward(self, loss: Tensor) -> None:
        (loss * self.loss_scale["cur_scale"] if self.loss_scale else loss).backward()

    def step(self, gradients: list[Tensor], norm: Tensor, learning_rate: float) -> float:
        """`gradients` are this rank's plain tensors, and `norm` is that of the whole gradient. Both are scaled."""
        scale, is_finite = self.loss_scale.get("cur_scale", 1), bool(norm.isfinite())
        value = norm.item() / scale
        if is_finite:
            factor = min(1, self._max_norm / (value + 1e-6)) if self._max_norm else 1
            if gradients and factor != scale:
                torch._foreach_mul_(gradients, factor / scale)
            set_learning_rate(self.optimizer, learning_rate)
            self.optimizer.step()
        if self.loss_scale:
            doubles, good = divmod(self.loss_scale["good_steps"] + 1, _STEPS_TO_DOUBLE) if is_finite else (-1, 0)
            self.loss_scale.update(cur_scale=scale * 2**doubles, good_steps=good)
        return value

    def state(self, kinds: Sequence[str]) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for name, master in self._masters.items():
            own = {"weights": master.detach()} | (adam_state(self.optimizer, master) if kinds[1:] else {})
            state |= {f"{kind}/{name}": own[kind] for kind in kinds if kind in own}
        return state

    def restore(self, updates: int, loss_scale: Mapping[str, float]) -> None:
        set_updates(self.optimizer, updates)
        self.loss_scale.update({name: loss_scale[name] for name in self.loss_scale.keys() & loss_scale.keys()})
