"""One rank's true work in a larger group, in this process, with the traffic left out."""

from collections.abc import Callable
from dataclasses import replace

from mmsp.assembly import Job, prepare_job
from mmsp.config import load_config
from mmsp.data.shard import Sharder
from mmsp.distributed.world import Transfer, World
from mmsp.model.loading import load_policy
from mmsp.planning.hardware import PROFILES
from mmsp.planning.types import Cluster
from mmsp.selfcheck.choice import Kernels


class _Silent(World):
    def exchange(self, sends, receives) -> Transfer:
        return Transfer((), sends, [(peer, tensor.zero_()) for peer, tensor in receives])


def silent(world: World, rank: int, size: int) -> World:
    return replace(_Silent(**vars(world)), rank=rank, size=size)


def group_job(keys: dict, sp_size: int) -> Job:
    config = load_config(**{key: str(value) for key, value in keys.items()}, sequence_parallel_size=sp_size)
    return prepare_job(config, Cluster(sp_size, sp_size), PROFILES["h100"])


def first_micro_batch(job: Job, kernels: Kernels, world: World) -> Callable[[], None]:
    """Forward and backward of the first row, on a rank in the middle of the group."""
    batch, sp_size = job.batcher.for_loss([job.training[0]]), job.config.sp_size
    sharder = Sharder(job, silent(world, sp_size // 2, sp_size), kernels.decoder, None)
    engine, shard = load_policy(job, kernels, world), sharder.place(sharder.decode(batch.samples, batch.plan[0]), 1)
    return lambda: engine.backward(engine.forward(shard).sum(), last=True)
