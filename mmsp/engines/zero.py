"""Shards the optimiser, and by its stage the gradients and the weights, through DeepSpeed's ZeRO."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed import get_default_backend_for_device
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from mmsp.distributed.world import World
from mmsp.engines.base import Blueprint
from mmsp.engines.hooks import without_forward_hooks
from mmsp.engines.updating import adam_state, make_optimizer, set_learning_rate, set_updates, trained_parameters

_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def _input_needs_gradient(_: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Makes a layer's input need a gradient, which under LoRA it may not.

    ZeRO-3 frees a layer when its input has its gradient, and so would free it too early.
    """
    if torch.is_grad_enabled():
        inputs[0].requires_grad_()


def _reduce_in_one_order(zero: Any, layers: Sequence[torch.nn.Module]) -> None:
    """Makes a layer's gradients wait for its last one, and then be reduced in the order of its parameters.

    ZeRO-1 and -2 fill their buckets as gradients arrive, but within a layer that order depends on a rank's tiles.
    """
    stock_reduce = zero.reduce_ready_partitions_and_remove_grads
    stock_epilogue = zero.overlapping_partition_gradients_reduce_epilogue
    layer_parameters: dict[Tensor, list[Tensor]] = {}  # For each trained parameter, all that train in its layer.
    for layer in layers:
        trained = list(trained_parameters(layer).values())
        layer_parameters |= dict.fromkeys(trained, trained)
    waiting: dict[Tensor, int] = {}  # The optimiser's group of each parameter whose gradient waits.

    def release(parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if parameter in waiting:
                stock_reduce(parameter, waiting.pop(parameter))

    def on_gradient(parameter: torch.nn.Parameter, group: int) -> None:
        waiting[parameter] = group
        same_layer = layer_parameters.get(parameter, [parameter])
        if all(other in waiting for other in same_layer):
            release(same_layer)

    def epilogue() -> None:
        release(layer_parameters)  # Gradients still wait in layers where some parameter got none.
        stock_epilogue()

    zero.reduce_ready_partitions_and_remove_grads = on_gradient
    zero.overlapping_partition_gradients_reduce_epilogue = epilogue


class ZeroEngine:
    has_local_state = False

    def __init__(self, blueprint: Blueprint, world: World, settings: dict[str, Any]) -> None:
        # DeepSpeed reads these even where the process group exists already.
        for name, value in (("RANK", world.rank), ("LOCAL_RANK", world.local_rank), ("WORLD_SIZE", world.size)):
            os.environ.setdefault(name, str(value))
        import deepspeed

        self._deepspeed = deepspeed
        self._world = world
        # On the CPU it would compile this for minutes, though only its inference uses it.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(get_default_backend_for_device(world.device), dist_init_required=False)
        self._fill_and_partition(blueprint, settings)
        root = blueprint.root
        self._trained = trained_parameters(root)
        self._optimizer = make_optimizer(blueprint.optimizer, self._trained)

        # DeepSpeed casts all buffers, but rope frequencies must stay in fp32. So they are put back afterwards.
        buffers = []
        for module in root.modules():
            buffers += [(module, name, buffer) for name, buffer in module.named_buffers(recurse=False)]
        self._engine, *_ = deepspeed.initialize(model=root, optimizer=self._optimizer, config=settings)
        if isinstance(self._engine.optimizer, deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer):
            _reduce_in_one_order(self._engine.optimizer, blueprint.layers)
        for module, name, buffer in buffers:
            setattr(module, name, buffer)

    def _fill_and_partition(self, blueprint: Blueprint, settings: dict[str, Any]) -> None:
        """Loads one layer at a time. Under ZeRO-3 each is partitioned before the next is read."""
        deepspeed = self._deepspeed
        dtype = blueprint.precision.compute
        is_stage_3 = settings["zero_optimization"]["stage"] == 3
        for module in (*blueprint.layers, blueprint.root):
            blueprint.fill(module.parameters(), dtype)
            if is_stage_3:
                deepspeed.zero.Init(module=module, config_dict_or_path=settings, dtype=dtype)
        if not is_stage_3:
            return
        # A leaf is gathered once for all that happens inside it, such as tiles, whose count differs by rank.
        deepspeed.utils.set_z3_leaf_modules(blueprint.root, list({type(layer) for layer in blueprint.layers}))
        for layer in blueprint.layers:
            layer.register_forward_pre_hook(_input_needs_gradient)
        for parameter in blueprint.read_directly:
            deepspeed.zero.register_external_parameter(blueprint.root, parameter)

    def forward(self, shard: Any, holds_weights: bool = False) -> Any:
        return self._engine(shard)

    @contextmanager
    def holding_weights(self) -> Iterator[None]:
        root = self._engine.module
        partitioned = [parameter for parameter in root.parameters() if hasattr(parameter, "ds_id")]
        if not partitioned:
            yield
            return
        self._engine.empty_partition_cache()  # An earlier pass may have left some gathered, or on their way.
        with self._deepspeed.zero.GatheredParameters(partitioned), without_forward_hooks(root.modules()):
            yield

    def backward(self, loss: Tensor, last: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(last)
        self._engine.backward(loss * self._world.size, scale_wrt_gas=False)  # DeepSpeed averages over ranks.
        if not last:
            self._engine.step()  # Before the boundary this only does bookkeeping.

    def step(self, learning_rate: float) -> float:
        set_learning_rate(self._optimizer, learning_rate)
        self._engine.step()
        if not self._engine.was_step_applied():
            return math.inf
        return float(self._engine.get_global_grad_norm())

    @property
    def loss_scale(self) -> dict[str, float]:
        scaler = self._engine.optimizer.loss_scaler
        if not scaler.dynamic:
            return {}
        return {name: getattr(scaler, name) for name in _SCALER_STATE}

    def whole(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            return self._deepspeed.utils.safe_get_full_fp32_param(tensor)
        with self._deepspeed.zero.GatheredParameters([tensor], enabled=hasattr(tensor, "ds_id")), torch.no_grad():
            return tensor.clone()

    def state(self, kinds: Sequence[str]) -> dict[str, Tensor]:
        """Returns copies on the host, cut by rows as FSDP's are, so that all engines read each other's checkpoints."""
        if len(kinds) > 1:
            self._make_moments()
        mesh = DeviceMesh.from_group(self._world.control, "cpu")
        state: dict[str, Tensor] = {}
        for name, parameter in self._trained.items():
            for kind in kinds:
                if kind == "weights":
                    whole = self.whole(parameter)
                else:
                    whole = self._deepspeed.utils.safe_get_full_optimizer_state(parameter, kind)
                state[f"{kind}/{name}"] = distribute_tensor(whole.cpu(), mesh, [Shard(0)], src_data_rank=None).clone()
        return state

    def _make_moments(self) -> None:
        """Makes Adam's moments exist, and be found through each parameter, even before the first step."""
        zero = self._engine.optimizer
        flat_masters = getattr(zero, "fp32_partitioned_groups_flat", None) or zero.single_partition_of_fp32_groups
        for flat_master in flat_masters:
            adam_state(self._optimizer, flat_master)
        # ZeRO-1 and -2 link parameters to their moments once, after a step, and then only the first group's.
        zero._hp_optimizer_states_linked = False
        if hasattr(zero, "_lazy_init_hp_params_optimizer_state"):
            zero._lazy_init_hp_params_optimizer_state()

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor], updates: int, loss_scale: Mapping[str, float]) -> None:
        for name in loss_scale.keys() & self.loss_scale.keys():
            setattr(self._engine.optimizer.loss_scaler, name, loss_scale[name])
        for key, tensor in state.items():
            assert isinstance(tensor, DTensor)
            kind, _, name = key.partition("/")
            parameter = self._trained[name]
            whole = tensor.full_tensor().to(self._world.device)
            if hasattr(parameter, "ds_id"):
                self._restore_partition(parameter, kind, whole)
            else:
                self._restore_whole(parameter, kind, whole)
        set_updates(self._optimizer, updates)

    def _restore_whole(self, parameter: Tensor, kind: str, whole: Tensor) -> None:
        utils = self._deepspeed.utils
        if kind == "weights":
            utils.safe_set_full_fp32_param(parameter, whole)
            parameter.data.copy_(whole)
        else:
            utils.safe_set_full_optimizer_state(parameter, whole, kind)

    def _restore_partition(self, parameter: Any, kind: str, whole: Tensor) -> None:
        """Sets this rank's part under ZeRO-3, whose setters of whole values forget that its partitions are padded."""
        utils = self._deepspeed.utils
        partition_size = parameter.ds_tensor.ds_numel
        padding = partition_size * self._world.size - whole.numel()
        partition = torch.nn.functional.pad(whole.flatten(), (0, padding)).split(partition_size)[self._world.rank]
        if kind == "weights":
            utils.safe_set_local_fp32_param(parameter, partition)
            parameter.ds_tensor.data.copy_(partition)
        else:
            utils.safe_set_local_optimizer_state(parameter, partition, kind)
