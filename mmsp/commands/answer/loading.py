"""Loads a frozen model onto the ranks, to answer with."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from mmsp.checkpoints.format import read_on_all_ranks, require_whole
from mmsp.checkpoints.identity import identify_frozen
from mmsp.commands import assembly
from mmsp.commands.results.finding import Found
from mmsp.config import Config
from mmsp.config.keys import ComputeKeys, EngineKeys, MethodKeys
from mmsp.console import counted, say
from mmsp.distributed.device import is_gpu
from mmsp.distributed.rendezvous import launched_ranks
from mmsp.distributed.sizes import ParallelSizes
from mmsp.distributed.world import World
from mmsp.engines.base import Engine
from mmsp.engines.choice import choose_precision
from mmsp.kernel_choice.choice import choose_kernels
from mmsp.planning.generation_planner import Demand, GenerationPlanner
from mmsp.planning.types import Cluster
from mmsp.sharded_model.building import Model, build_policy
from mmsp.sharded_model.passes import ShardedModel


def answering_sizes(config: Config) -> ParallelSizes:
    """Returns the sizes in which the ranks that were started join, to answer."""
    ranks = launched_ranks()
    sizes = config.answering_sizes(ranks)
    if sizes.tensor != config.tensor_parallel_size:
        say(f"tensor_parallel_size is left out, since it does not suit {counted(ranks, 'rank')} with the other sizes.")
    return sizes


@dataclass(frozen=True)
class AnsweringModel:
    """A frozen model that has no weights yet. All ranks make it together."""

    config: Config
    model: Model
    planner: GenerationPlanner
    identity: dict[str, Any]  # It covers all that the logits depend on.
    world: World

    @classmethod
    def of(cls, found: Found, world: World, demand: Demand) -> "AnsweringModel":
        config = found.config.with_values({"tensor_parallel_size": world.tensor_group.size})
        require_whole(found.folder, partial(read_on_all_ranks, world=world))
        profile = assembly.local_profile(config.profile_name, world)
        with world.raising_on_all_ranks():
            model = build_frozen(config)
            cluster = Cluster(world.size, world.node_size)
            config = assembly.with_answering_engine(config, model, cluster, profile, demand)
            planner = assembly.plan_generation(config, model, cluster, profile, demand)
            planner.require_room()
            identity = identify_frozen(model, assembly.find_adapter(config))
        return cls(config, model, planner, identity, world)

    def load(self) -> Engine:
        if self.config.engine == "fsdp" and len(self.world.ranks) > 1 and not self.planner.holds_weights:
            say("The whole weights do not fit a rank, so FSDP gathers them for every new token, which is slow.")
        return self.load_sharded().engine

    def load_sharded(self) -> ShardedModel:
        config = self.config
        model = self.model
        world = self.world
        kernels = choose_kernels(
            config.part(ComputeKeys), model.source, model.precision.compute, world, gradients=False
        )
        if is_gpu(world.device):
            world.connect()
        loader = assembly.make_model_loader(config, model.source, world, kernels)
        return loader.load(model, config.engine_name, None)


def build_frozen(config: Config) -> Model:
    """Returns the config's model with its adapter, without weights, and with nothing to train."""
    source = assembly.open_source(config)
    assembly.check_experts(config, source)
    precision = choose_precision(config.part(EngineKeys))
    keys = MethodKeys(finetuning_type="full")
    adapter = assembly.find_adapter(config)
    has_value_head = config.needs.has_value_head
    model = build_policy(source, keys, adapter, precision, recompute=False, has_value_head=has_value_head).frozen()
    assembly.check_model_parallelism(config, model)
    return model
