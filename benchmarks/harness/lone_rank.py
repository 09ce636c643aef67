"""One rank's true work in a larger group, in this process, with the traffic left out."""

from collections.abc import Callable
from dataclasses import replace

from mmsp.commands import assembly
from mmsp.config import load_config
from mmsp.data.shard import Shard
from mmsp.distributed.world import Transfer, World
from mmsp.kernel_choice.choice import Kernels
from mmsp.planning.hardware import PROFILES
from mmsp.planning.types import Cluster
from mmsp.sharded_model.inputs import Scoring


class _Silent(World):
    def exchange(self, sends, receives) -> Transfer:
        return Transfer((), sends, [(peer, tensor.zero_()) for peer, tensor in receives])


def silent(world: World, rank: int, size: int) -> World:
    return replace(_Silent(**vars(world)), rank=rank, size=size)


class LoneRank:
    """The rank in the middle of a group of `sp_size`, with the first row."""

    def __init__(self, keys: dict, sp_size: int) -> None:
        self.config = load_config(**{key: str(value) for key, value in keys.items()}, sequence_parallel_size=sp_size)
        self.policy = assembly.make_policy(self.config)
        self._sampler = assembly.make_sampler(self.config, self.policy.source, sp_size)
        self.tokens, cluster = self._sampler.longest(share=True)[0], Cluster(sp_size, sp_size)
        self.planner = assembly.make_planner(self.config, self.policy, cluster, PROFILES["h100"], self.tokens)
        self.batch = assembly.make_batcher(self.config, self.policy, self.planner).batch([self._sampler.training[0]])

    def scoring(self, world: World) -> Scoring:
        feeder = assembly.make_feeder(self.config, self.policy, self._sampler.stores, self.planner, world, None)
        host = feeder.sharder.decode(self.batch.samples, self.batch.plan[0])
        recomputation = self.planner.recomputation_policy.choose(len(host.selection.places), host.fresh_tokens)
        return Scoring(Shard(host, 1, world.device), recomputation)

    def micro_batch(self, kernels: Kernels, world: World) -> Callable[[], None]:
        """Its forward and backward pass."""
        config, world = self.config, silent(world, self.config.sp_size // 2, self.config.sp_size)
        loader = assembly.make_model_loader(config, self.policy.source, world, kernels)
        work = self.scoring(world)
        engine = loader.load(self.policy, config.engine_name, None).engine
        return lambda: engine.backward(engine.forward(work).values.sum(), last=True)
