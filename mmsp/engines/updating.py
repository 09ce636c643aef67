"""Makes the optimiser, and runs the update of mmsp's own engines: unscaling, clipping, and the saved state."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmsp.config.keys import OptimizerKeys
from mmsp.engines.state_kinds import MOMENTS, MOMENTS_IN_8_BITS
from mmsp_models.adapters.dora import MAGNITUDE
from mmsp_models.bitsandbytes import bitsandbytes
from mmsp_models.parts import part_of

_STEPS_TO_DOUBLE = 2000  # fp16's loss scale doubles after this many steps without an overflow.


class _GroupKey(NamedTuple):
    """Holds what the parameters in one of the optimiser's groups have in common."""

    decays: bool
    rate_factor: float
    mesh: object  # One fused update takes only DTensors of one mesh.


def trained_parameters(root: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in root.named_parameters() if parameter.requires_grad}


def _rate_factor(keys: OptimizerKeys, name: str, is_matrix: bool) -> float:
    """Returns a parameter's learning rate as a multiple of `learning_rate`."""
    factor = 1.0
    part_rate = {"vision tower": keys.vit_lr, "projector": keys.aligner_lr}.get(part_of(name))
    if part_rate is not None and keys.learning_rate:
        factor = part_rate / keys.learning_rate
    if keys.loraplus_lr_ratio and (".lora_B." in name or not is_matrix):
        factor *= keys.loraplus_lr_ratio
    return factor


def _parameter_groups(keys: OptimizerKeys, parameters: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    """Returns the optimiser's groups, those with weight decay first."""
    members: dict[_GroupKey, list[Tensor]] = defaultdict(list)
    for name, parameter in parameters.items():
        # Under ZeRO-3 a parameter is an empty vector, and `ds_shape` is its shape.
        is_matrix = len(getattr(parameter, "ds_shape", parameter.shape)) > 1
        key = _GroupKey(
            decays=is_matrix or MAGNITUDE in name,
            rate_factor=_rate_factor(keys, name, is_matrix),
            mesh=getattr(parameter, "device_mesh", None),
        )
        members[key].append(parameter)
    groups = []
    for key in sorted(members, key=lambda key: not key.decays):
        weight_decay = keys.weight_decay if key.decays else 0.0
        groups.append({"params": members[key], "weight_decay": weight_decay, "rate_factor": key.rate_factor})
    return groups


def make_optimizer(keys: OptimizerKeys, parameters: Mapping[str, Tensor]) -> torch.optim.Optimizer:
    if not parameters:  # This is a reference model, or a frozen stage.
        return torch.optim.SGD([{"params": [], "rate_factor": 1}], lr=keys.learning_rate)
    groups = _parameter_groups(keys, parameters)
    if keys.optim == "sgd":
        return torch.optim.SGD(groups, lr=keys.learning_rate)
    betas = keys.adam_beta1, keys.adam_beta2
    if not keys.is_8_bit:
        return torch.optim.AdamW(groups, lr=keys.learning_rate, betas=betas, eps=keys.adam_epsilon, fused=True)
    optimizer = bitsandbytes().optim.AdamW8bit(groups, lr=keys.learning_rate, betas=betas, eps=keys.adam_epsilon)
    _make_8_bit_state(optimizer, parameters)
    return optimizer


def _make_8_bit_state(optimizer: Any, parameters: Mapping[str, Tensor]) -> None:
    for group_index, group in enumerate(optimizer.param_groups):
        for parameter_index, parameter in enumerate(group["params"]):
            optimizer.init_state(group, parameter, group_index, parameter_index)
    for name, parameter in parameters.items():
        if part_of(name) == "embedding":  # As under the Trainer of `transformers`, its moments stay in fp32.
            moments = {kind: torch.zeros_like(parameter, dtype=torch.float32) for kind in MOMENTS_IN_8_BITS[:2]}
            optimizer.state[parameter] = {"step": 0, **moments}


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * group["rate_factor"]


def adam_state(optimizer: torch.optim.Optimizer, master: Tensor) -> dict[str, Tensor]:
    """Returns a parameter's state in Adam, and makes it if the parameter has not had a gradient yet."""
    if not optimizer.state[master]:
        moments = {name: torch.zeros_like(master) for name in MOMENTS}
        optimizer.state[master] = {"step": torch.zeros((), device=master.device), **moments}
    return optimizer.state[master]


def set_updates(optimizer: torch.optim.Optimizer, updates: int) -> None:
    """Tells the optimiser how many updates it has made, for Adam's bias correction."""
    for state in optimizer.state.values():
        if "step" in state:
            state["step"] = state["step"] * 0 + updates  # It is a tensor in torch, and a number in bitsandbytes.


class Updater:
    """Updates the master weights. With a `loss_scale`, as fp16 needs, it follows torch's GradScaler.

    All ranks see one norm, and so agree on whether to skip an update.
    """

    def __init__(self, keys: OptimizerKeys, masters: dict[str, Tensor], loss_scale: float | None) -> None:
        self.optimizer = make_optimizer(keys, masters)
        self._masters = masters
        self._max_norm = keys.max_grad_norm
        self.loss_scale = {"cur_scale": loss_scale, "good_steps": 0} if loss_scale else {}

    def backward(self, loss: Tensor) -> None:
        if self.loss_scale:
            loss = loss * self.loss_scale["cur_scale"]
        loss.backward()

    def step(self, gradients: list[Tensor], norm: Tensor, learning_rate: float) -> float:
        """Updates the weights unless the gradient is not finite, and returns its unscaled norm.

        `gradients` are this rank's plain tensors, and `norm` is that of the whole gradient. Both are still scaled.
        """
        scale = self.loss_scale.get("cur_scale", 1)
        is_finite = bool(norm.isfinite())
        unscaled_norm = norm.item() / scale
        if is_finite:
            clip_factor = min(1, self._max_norm / (unscaled_norm + 1e-6)) if self._max_norm else 1
            if gradients and clip_factor != scale:
                torch._foreach_mul_(gradients, clip_factor / scale)
            set_learning_rate(self.optimizer, learning_rate)
            self.optimizer.step()
        if self.loss_scale:
            self._adjust_loss_scale(is_finite)
        return unscaled_norm

    def _adjust_loss_scale(self, is_finite: bool) -> None:
        if not is_finite:
            self.loss_scale["cur_scale"] /= 2
            self.loss_scale["good_steps"] = 0
            return
        self.loss_scale["good_steps"] += 1
        if self.loss_scale["good_steps"] >= _STEPS_TO_DOUBLE:
            self.loss_scale["cur_scale"] *= 2
            self.loss_scale["good_steps"] = 0

    def state(self, kinds: Sequence[str]) -> dict[str, Tensor]:
        """Returns what `Engine.state` describes, for the masters as this rank holds them."""
        wants_moments = len(kinds) > 1
        state: dict[str, Tensor] = {}
        for name, master in self._masters.items():
            tensors = {"weights": master.detach()}
            if wants_moments:
                tensors |= adam_state(self.optimizer, master)
            state |= {f"{kind}/{name}": tensors[kind] for kind in kinds if kind in tensors}
        return state

    def restore(self, updates: int, loss_scale: Mapping[str, float]) -> None:
        set_updates(self.optimizer, updates)
        for name in self.loss_scale.keys() & loss_scale.keys():
            self.loss_scale[name] = loss_scale[name]
