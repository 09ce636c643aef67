"""Makes a config's planner, and the parts that turn its plans into each rank's micro-batches."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from mmsp.commands.assembly.models import make_mode, open_reference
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
from mmsp.planning import reuse
from mmsp.planning.generation_planner import Demand, GenerationPlanner, make_generation_planner
from mmsp.planning.hardware import Profile, nearest_profile, read_profile
from mmsp.planning.inputs import INPUT_STRIDE, Sizes
from mmsp.planning.memory import HOST_USABLE, USABLE
from mmsp.planning.planner import Planner
from mmsp.planning.types import Cluster, Workload
from mmsp.sharded_model.building import Model
from mmsp.sharded_model.feed import Feeder
from mmsp.sharded_model.memory_budget import MemoryBudget
from mmsp_models.loading.quantising import bytes_per_weight
from mmsp_processors.store.reading import Store

_TYPICAL_SAMPLES = 64
_BYTES_OF_8_BIT_MOMENTS = 2.03  # Each of the two takes a byte, and the scales of their blocks add a little.
_ROOM_FOR_QUESTIONS = 0.05  # As a share of the longest row.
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


def beside_reference(config: Config, policy: Model, profile: Profile, ranks: int) -> Profile:
    """Returns the profile with the memory that a reference leaves, which stays loaded and sharded over all ranks."""
    if not config.has_reference:
        return profile
    return beside_frozen(config, open_reference(config, policy).build(policy), profile, ranks)


def sharded_bytes(config: Config, model: Model, ranks: int) -> float:
    """Returns a rank's share of a frozen model's weights, apart from its tower."""
    sizes = measure(config, model)
    layers = sizes.layers * sizes.layer_weights * sizes.layer_bytes
    return (layers + sizes.outer_weights * sizes.value_bytes) / ranks


def beside_frozen(config: Config, model: Model, profile: Profile, ranks: int, on_host: bool = False) -> Profile:
    """Returns the profile with the memory that a frozen model leaves, whose decoder is sharded over all ranks."""
    tower = model.sizes.tower_weights * model.precision.compute.itemsize
    decoder = 0 if on_host else sharded_bytes(config, model, ranks)
    return replace(profile, memory_bytes=profile.memory_bytes - decoder - tower)


def typical_samples(config: Config, policy: Model, sampler: Sampler) -> list[Workload]:
    """Returns the sizes of the run's first few samples, for which a pipeline's stages are balanced."""
    training = (records for records, _ in sampler.training_rows())
    records = chain.from_iterable(chain(training, sampler.evaluation_rows()))
    last_token_only = config.needs.has_value_head
    return [
        workload(build_sample([record], [0], policy.rules, last_token_only, config.shares))
        for record in islice(records, _TYPICAL_SAMPLES)
    ]


def make_planner(
    config: Config, policy: Model, cluster: Cluster, profile: Profile, longest: int, typical: Sequence[Workload] = ()
) -> Planner:
    sizes = measure(config, policy)
    mode = make_mode(config, policy.source, cluster.node_size)
    planner = planning.make_planner(
        sizes, mode, cluster, profile, config.sp_size, config.max_tokens_per_rank, longest, typical
    )
    if config.max_tokens_per_rank or not config.group_by_media:
        return planner
    # A limit that just holds the longest row would have its video computed again for each further question.
    wanted = math.ceil((1 + _ROOM_FOR_QUESTIONS) * longest / planner.largest_group)
    fitting = planner.memory.most_tokens(profile.memory_bytes)
    return replace(planner, max_tokens=max(planner.max_tokens, min(wanted, fitting)))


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


def plan_generation(
    config: Config, model: Model, cluster: Cluster, profile: Profile, demand: Demand
) -> GenerationPlanner:
    """Returns the planner of the prompts. If the model trains, the optimiser's state counts too."""
    sizes = measure(config, model)
    mode = make_mode(config, model.source, cluster.node_size)
    return make_generation_planner(sizes, mode, cluster, profile, config.sp_size, config.max_tokens_per_rank, demand)


def rollout_demand(config: Config, longest: int, longest_name: str) -> Demand:
    """Says what a method that samples its answers generates, for prompts of at most `longest` tokens."""
    return Demand(
        longest, longest_name, config.max_completion_length, config.num_generations, config.generation_batch_size
    )


def kept_batches(config: Config) -> int:
    """Returns how many times over the host may keep the frames of a step's batch."""
    sampled = 1 + config.max_resample_times if config.dynamic_sample else 1
    fetched = 1  # A frame is copied if the update needs it on another rank than the prefill did.
    return sampled + fetched


def plan_reuse(config: Config, policy: Model, planner: Planner, longest: int, host_bytes: float) -> reuse.Reuse:
    """Says what a step's later passes take from its prefill, if frozen models leave a rank this much host memory."""
    if not config.reuse_prefill:
        return reuse.Reuse()
    sizes = planner.sizes
    ranks = planner.cluster.ranks
    most_kept_tokens = kept_batches(config) * config.batch_size(ranks) * longest / ranks
    for_frames = most_kept_tokens * (sizes.pixel_bytes + sizes.feature_width * sizes.value_bytes)
    for_update = planner.memory.on_host(planner.max_tokens)
    spare_bytes = HOST_USABLE * host_bytes - for_frames - for_update
    if planner.profile.name == "cpu":  # There the activations may fill all but the margin.
        spare_bytes = (1 - USABLE) * planner.profile.memory_bytes
    mode = make_mode(config, policy.source, planner.cluster.node_size)
    return reuse.plan_reuse(sizes, mode, planner.profile, spare_bytes)


def with_answering_engine(config: Config, model: Model, cluster: Cluster, profile: Profile, demand: Demand) -> Config:
    """A frozen model is whole on every rank, unless the longest prompt would not fit and FSDP would make room."""
    config = config.with_values({"deepspeed": None})
    with_fsdp = config.with_values({"engine": "fsdp"})
    if config.fsdp_offload or config.engine == "fsdp":
        return with_fsdp
    with_replicas = config.with_values({"engine": "replicated"})
    replicated = plan_generation(with_replicas, model, cluster, profile, demand)
    if config.engine == "replicated" or replicated.fits:
        return with_replicas
    sharded = plan_generation(with_fsdp, model, cluster, profile, demand)
    return with_fsdp if sharded.fitting_tokens > replicated.fitting_tokens else with_replicas


def make_prompt_batcher(config: Config, model: Model, planner: GenerationPlanner) -> Batcher:
    """Only a prompt's last token matters, so all before it can be shared."""
    return Batcher(
        model.rules,
        planner,
        planner.room,
        last_token_only=True,
        share_prefix=config.shares,
        group_by_media=True,
        room_taken=lambda sample: planner.room_taken(workload(sample)),
    )


def make_batcher(config: Config, policy: Model, planner: Planner) -> Batcher:
    return Batcher(
        policy.rules,
        planner,
        planner.room,
        last_token_only=config.needs.has_value_head,
        share_prefix=config.shares,
        group_by_media=config.group_by_media,
    )


def make_feeder(
    config: Config,
    policy: Model,
    stores: Sequence[Store],
    planner: Planner | GenerationPlanner,
    world: World,
    cache: FeatureCache | None,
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
