"""DeepSpeed's ZeRO."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import get_default_backend_for_device
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from mmsp.distributed.world import World
from mmsp.engines.base import Blueprint
from mmsp.engines.updating import adam_state, make_optimizer, set_learning_rate, set_updates

_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def _input_needs_gradient(_: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """ZeRO-3 frees a layer when its input has its gradient: too early if that needs none, as under LoRA."""
    if torch.is_grad_enabled():
        inputs[0].requires_grad_()


def _reduce_in_one_order(zero: Any, layers: Sequence[torch.nn.Module]) -> None:
    """ZeRO-1 and -2 fill their buckets as gradients arrive, but within a layer that order depends on a rank's tiles.

    So a layer's gradients wait for its last one, and then go in the order of its parameters.
    """
    reduce, finish = zero.reduce_ready_partitions_and_remove_grads, zero.overlapping_partition_gradients_reduce_epilogue
    trained = [[parameter for parameter in layer.parameters() if parameter.requires_grad] for layer in layers]
    model_files = {parameter: parameters for parameters in trained for parameter in parameters}
    waiting: dict[Tensor, int] = {}

    def release(parameters: Iterable[Tensor]) -> None:
        for parameter in filter(waiting.__contains__, parameters):
            reduce(parameter, waiting.pop(parameter))

    def arrive(parameter: torch.nn.Parameter, group: int) -> None:
        waiting[parameter] = group
        if all(map(waiting.__contains__, together := model_files.get(parameter, [parameter]))):
            release(together)

    def end() -> None:
        release(model_files)  # Of layers in which a parameter got no gradient.
        finish()

    zero.reduce_ready_partitions_and_remove_grads, zero.overlapping_partition_gradients_reduce_epilogue = arrive, end


class ZeroEngine:
    has_local_state = False

    def __init__(self, blueprint: Blueprint, world: World, settings: dict[str, Any]) -> None:
        # DeepSpeed reads these even where the process group exists already.
        for name, value in (("RANK", world.rank), ("LOCAL_RANK", world.local_rank), ("WORLD_SIZE", world.size)):
            os.environ.setdefault(name, str(value))
        import deepspeed

        self._deepspeed, self._world = deepspeed, world
        root, dtype = blueprint.root, blueprint.precision.compute
        partitioned = settings["zero_optimization"]["stage"] == 3
        # On the CPU it would compile this for minutes, though only its inference uses it.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(get_default_backend_for_device(world.device), dist_init_required=False)
        for module in (*blueprint.layers, root):
            blueprint.fill(module.parameters(), dtype)
            if partitioned:
                deepspeed.zero.Init(module=module, config_dict_or_path=settings, dtype=dtype)
        if partitioned:
            # A leaf is gathered once for all that happens inside it, such as tiles, whose count differs by rank.
            deepspeed.utils.set_z3_leaf_modules(root, list({type(layer) for layer in blueprint.layers}))
            for layer in blueprint.layers:
                layer.register_forward_pre_hook(_input_needs_gradient)
            for parameter in blueprint.read_directly:
                deepspeed.zero.register_external_parameter(root, parameter)
        self._trained = {name: p for name, p in root.named_parameters() if p.requires_grad}
        self._optimizer = make_optimizer(blueprint.optimizer, self._trained)
        buffers = [(module, *named) for module in root.modules() for named in module.named_buffers(recurse=False)]
        self._engine, *_ = deepspeed.initialize(model=root, optimizer=self._optimizer, config=settings)
        if isinstance(self._engine.optimizer, deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer):
            _reduce_in_one_order(self._engine.optimizer, blueprint.layers)
        for module, name, buffer in buffers:
            setattr(module, name, buffer)  # Rope frequencies must stay in fp32.

    def forward(self, shard: Any, holds_weights: bool = False) -> Any:
        return self._engine(shard)

    def backward(self, loss: Tensor, last: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(last)
        self._engine.backward(loss * self._world.size, scale_wrt_gas=False)  # It averages over ranks.
        if not last:
            self._engine.step()  # Only bookkeeping before the boundary.

    def step(self, learning_rate: float) -> float:
        set_learning_rate(self._optimizer, learning_rate)
        self._engine.step()
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.inf

    @property
    def loss_scale(self) -> dict[str, float]:
        scaler = self._engine.optimizer.loss_scaler
        return {name: getattr(scaler, name) for name in _SCALER_STATE if scaler.dynamic}

    def whole(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            return self._deepspeed.utils.safe_get_full_fp32_param(tensor)
        with self._deepspeed.zero.GatheredParameters([tensor], enabled=hasattr(tensor, "ds_id")), torch.no_grad():
            return tensor.clone()

    def state(self, kinds: Sequence[str]) -> dict[str, Tensor]:
        """Copies on the host, cut by rows as FSDP's are, so that all engines read each other's checkpoints."""
        zero, utils = self._engine.optimizer, self._deepspeed.utils
        if len(kinds) > 1:
            # ZeRO-1 and -2 link parameters to their moments once, after a step, and then only the first group's.
            for flat in getattr(zero, "fp32_partitioned_groups_flat", None) or zero.single_partition_of_fp32_groups:
                adam_state(self._optimizer, flat)
            zero._hp_optimizer_states_linked = False
            getattr(zero, "_lazy_init_hp_params_optimizer_state", lambda: None)()
        mesh, state = DeviceMesh.from_group(self._world.control, "cpu"), {}
        for name, parameter in self._trained.items():
            for kind in kinds:
                moment = utils.safe_get_full_optimizer_state
                whole = self.whole(parameter) if kind == "weights" else moment(parameter, kind)
                state[f"{kind}/{name}"] = distribute_tensor(whole.cpu(), mesh, [Shard(0)], src_data_rank=None).clone()
        return state

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor], updates: int, loss_scale: Mapping[str, float]) -> None:
        for name in loss_scale.keys() & self.loss_scale.keys():
            setattr(self._engine.optimizer.loss_scaler, name, loss_scale[name])
        utils = self._deepspeed.utils
        for key, tensor in state.items():
            kind, _, name = key.partition("/")
            parameter: Any = self._trained[name]
            assert isinstance(tensor, DTensor)
            value, target = tensor.full_tensor().to(self._world.device), parameter
            set_master, set_moment = utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state
            if hasattr(parameter, "ds_id"):
                # ZeRO-3's setters of whole values forget that its partitions are padded.
                size, target = parameter.ds_tensor.ds_numel, parameter.ds_tensor
                padded = torch.nn.functional.pad(value.flatten(), (0, size * self._world.size - value.numel()))
                value = padded.split(size)[self._world.rank]
                set_master, set_moment = utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state
            if kind == "weights":
                set_master(parameter, value)
                target.data.copy_(value)
            else:
                set_moment(parameter, value, kind)
        set_updates(self._optimizer, updates)
