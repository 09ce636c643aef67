"""Makes a config's planner, and the parts that turn its plans into each rank's micro-batches."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from mmsp.commands.assembly.models import make_method, make_mode
from mmsp.config import Config, keys
from mmsp.data.batch import Batcher, build_sample, workload
from mmsp.data.feature_cache import FeatureCache
from mmsp.data.frames import load_frames
from mmsp.data.sampler import Sampler
from mmsp.data.shard import Sharder
from mmsp.data.stores import decoding
from mmsp.distributed.device import compute_capability, device_name, is_gpu
from mmsp.distributed.memory import device_capacity
from mmsp.distributed.world import World
from mmsp.engines.choice import describe_sharding
from mmsp.planning import planner as planning
from mmsp.planning.hardware import Profile, nearest_profile, read_profile
from mmsp.planning.inputs import INPUT_STRIDE, Sizes
from mmsp.planning.planner import Planner
from mmsp.planning.types import Cluster, Workload
from mmsp.sharded_model.building import Model
from mmsp.sharded_model.feed import Feeder
from mmsp.sharded_model.memory_budget import MemoryBudget
from mmsp_models.loading.quantising import bytes_per_weight
from mmsp_processors.store.reading import Store

_TYPICAL_SAMPLES = 64
_BYTES_OF_8_BIT_MOMENTS = 2.03  # Each of the two takes a byte, and the scales of their blocks add a little.
_MOST_MEMORY_UNDER_FSDP = 0.95  # A smaller saving than this is not worth gathering the weights.


def _optimizer_states(config: Config, master_bytes: int) -> float:
    """Returns the size of the optimiser's state, as a multiple of the master weights."""
    if config.is_8_bit:
        return _BYTES_OF_8_BIT_MOMENTS / master_bytes
    return 0 if config.optim == "sgd" else 2


def measure(config: Config, policy: Model) -> Sizes:
    """Returns all the sizes from which a run's memory and time are predicted."""
    model = policy.sizes
    rules = policy.rules
    quantisation = policy.source.quantisation
    value_bytes = policy.precision.compute.itemsize
    master_bytes = policy.precision.master.itemsize
    caches_features = config.feature_cache_gb and not model.tower_trains
    # Experts and n-grams would repeat their traffic if a layer's input had to be computed again.
    drops_inputs = config.save_memory and not (model.experts or model.ngram_width)
    return Sizes(
        **vars(model),
        **describe_sharding(config.engine_name, config.part(keys.EngineKeys)),
        pixel_bytes=rules.patch_values * rules.merge_size**2 if rules else 0,
        cached_bytes=model.feature_width * value_bytes if caches_features else 0,
        value_bytes=value_bytes,
        master_bytes=master_bytes,
        packed_bytes=bytes_per_weight(quantisation) if quantisation else 0,
        optimizer_states=_optimizer_states(config, master_bytes),
        recompute=config.recomputes,
        keeps_more=config.keeps_more and model.trained_weights > 0,
        input_stride=INPUT_STRIDE if drops_inputs else 1,
        offload_activations=config.offloads,
        saves_memory=config.save_memory,
        ep_size=config.expert_parallel_size if model.experts else 1,
        tp_size=config.tensor_parallel_size,
        pp_size=config.pipeline_parallel_size,
    )


def local_profile(stated: str | None, world: World) -> Profile:
    """Returns the stated profile or the nearest built-in one, with the memory that the fullest device has left.

    All ranks call it.
    """
    name = "cpu"
    if is_gpu(world.device):
        name = nearest_profile(device_name(world.device), compute_capability(world.device))
    memory = device_capacity(world.device, world.node_size)
    with world.raising_on_all_ranks():
        profile = read_profile(stated or name)
    least_memory = -world.max_over_ranks(-memory)
    return replace(world.all_gather(profile)[0], memory_bytes=least_memory)


def typical_samples(config: Config, policy: Model, sampler: Sampler) -> list[Workload]:
    """Returns the sizes of the run's first few samples, for which a pipeline's stages are balanced."""
    training = (records for records, _ in sampler.training_rows())
    records = chain.from_iterable(chain(training, sampler.evaluation_rows()))
    last_token_only = make_method(config).has_value_head
    return [
        workload(build_sample([record], [0], policy.rules, last_token_only, config.shares))
        for record in islice(records, _TYPICAL_SAMPLES)
    ]


def make_planner(
    config: Config, policy: Model, cluster: Cluster, profile: Profile, longest: int, typical: Sequence[Workload] = ()
) -> Planner:
    sizes = measure(config, policy)
    mode = make_mode(config, policy.source, cluster.node_size)
    return planning.make_planner(
        sizes, mode, cluster, profile, config.sp_size, config.max_tokens_per_rank, longest, typical
    )


def with_fitting_engine(config: Config, policy: Model, cluster: Cluster, profile: Profile, longest: int) -> Config:
    """By default LoRA replicates the model, but not if that leaves no room for `longest` and FSDP would make some."""
    if config.engine or config.engine_name != "replicated" or config.is_8_bit:
        return config
    replicated = make_planner(config, policy, cluster, profile, longest)
    tokens = config.max_tokens_per_rank or math.ceil(longest / replicated.largest_group)
    if tokens <= replicated.memory.most_tokens(profile.memory_bytes):
        return config
    with_fsdp = config.with_values({"engine": "fsdp"})
    sharded = make_planner(with_fsdp, policy, cluster, profile, longest)
    saves_enough = sharded.memory.total(tokens) <= _MOST_MEMORY_UNDER_FSDP * replicated.memory.total(tokens)
    return with_fsdp if saves_enough else config


def make_batcher(config: Config, policy: Model, planner: Planner) -> Batcher:
    return Batcher(
        policy.rules,
        planner,
        planner.room,
        last_token_only=make_method(config).has_value_head,
        share_prefix=config.shares,
        group_by_media=config.group_by_media,
    )


def make_feeder(
    config: Config, policy: Model, stores: Sequence[Store], planner: Planner, world: World, cache: FeatureCache | None
) -> Feeder:
    token_cost = policy.family.token_cost(policy.family.decoder.config)
    mode = make_mode(config, policy.source, world.node_size)
    deal = partial(mode.deal, token_cost=token_cost, limit=planner.max_tokens)
    frames = partial(
        load_frames,
        rules=policy.rules,
        cache=cache,
        how=decoding(config.part(keys.MediaKeys)),
        threads=config.dataloader_num_workers or world.cores,
        pinned=is_gpu(world.device),
    )
    sharder = Sharder(world, deal, frames, stores, all_media=config.vision_scope == "replicated")
    return Feeder(sharder, MemoryBudget(planner.recomputation_policy_of(world.stage), world))
