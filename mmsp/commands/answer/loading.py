"""Loads a frozen model onto the ranks, to answer with."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from mmsp.checkpoints.format import read_on_all_ranks, require_whole
from mmsp.checkpoints.identity import identify_source
from mmsp.commands import assembly
from mmsp.commands.results.finding import Found
from mmsp.config import Config
from mmsp.config.keys import ComputeKeys, EngineKeys, MethodKeys
from mmsp.console import say
from mmsp.distributed.device import is_gpu
from mmsp.distributed.world import World
from mmsp.engines.base import Engine
from mmsp.engines.choice import choose_precision
from mmsp.kernel_choice.choice import choose_kernels
from mmsp.planning.planner import Planner
from mmsp.planning.types import Cluster
from mmsp.sharded_model.building import Model, build_policy
from mmsp_models.adapters.lora import identify_adapter

_MOST_FOR_WEIGHTS = 0.6  # Each rank holds all the weights if they take at most this share of its memory.


@dataclass(frozen=True)
class AnsweringModel:
    """A frozen model that has no weights yet. All ranks make it together."""

    config: Config
    model: Model
    planner: Planner
    identity: dict[str, Any]  # It covers all that the logits depend on.
    world: World

    @classmethod
    def of(cls, found: Found, world: World, longest: int) -> "AnsweringModel":
        config = found.config
        require_whole(found.folder, partial(read_on_all_ranks, world=world))
        profile = assembly.local_profile(config.cost_profile, world)
        with world.raising_on_all_ranks():
            source = assembly.open_source(config)
            adapter = assembly.find_adapter(config)
            assembly.check_experts(config, source)
            precision = choose_precision(config.part(EngineKeys))
            keys = MethodKeys(finetuning_type="full")
            model = build_policy(source, keys, adapter, precision, recompute=False).frozen()
            config = config.with_values({"deepspeed": None})
            config = config.with_values({"engine": _engine(config, model, profile.memory_bytes)})
            planner = assembly.make_planner(config, model, Cluster(world.size, world.node_size), profile, longest)
            identity = identify_source(source) | {
                "the adapter": adapter and identify_adapter(adapter),
                "rope_scaling": source.config.get_text_config().rope_parameters,
                "sliding_window": source.window_keys,
                "quantization_bit": source.quantisation,
                "the precision": str(model.precision.compute),
            }
        return cls(config, model, planner, identity, world)

    def load(self) -> Engine:
        config = self.config
        model = self.model
        world = self.world
        kernels = choose_kernels(
            config.part(ComputeKeys), model.source, model.precision.compute, world, gradients=False
        )
        if config.engine == "fsdp" and world.size > 1:
            say("The weights are sharded by FSDP, so the ranks gather them for every new token, which is slow.")
        if is_gpu(world.device):
            world.connect()
        loader = assembly.make_model_loader(config, model.source, world, kernels)
        return loader.load(model, config.engine_name, None).engine


def _engine(config: Config, model: Model, memory_bytes: float) -> str:
    if config.fsdp_offload or config.engine in ("fsdp", "replicated"):
        return config.engine or "fsdp"
    sizes = assembly.measure(config, model)
    outside = (sizes.outer_weights + sizes.tower_weights) * sizes.value_bytes
    weights = outside + sizes.layers * sizes.local_layer_weights * sizes.layer_bytes
    return "replicated" if weights <= _MOST_FOR_WEIGHTS * memory_bytes else "fsdp"
