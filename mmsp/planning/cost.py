"""Derives the seconds of a token, a query-key pair, a micro-batch and a step from a model's sizes and a profile."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mmsp.planning.hardware import HOST_BYTES, HOST_UPDATES, Profile
from mmsp.planning.inputs import FP32_BYTES, PATCHES_PER_TOKEN, ModeCosts, Sizes
from mmsp.planning.types import Cluster
from mmsp.planning.weight_traffic import (
    dense_weight_bytes,
    dispatch_bytes,
    expert_weight_bytes,
    pipeline_bytes,
    tensor_bytes,
)

FORWARD_LAUNCH_SHARE = 1 / 4  # The forward pass has this share of the launches of a layer that is recomputed.
_FORWARD_TRAFFIC_SHARE = 1 / 3  # It has about this share of what a token sends.
_FORWARD_PAIR_SHARE = 2 / 7  # It has two of attention's seven matmuls.
# In a counted step, the work around the experts' matmuls reads or writes each copy of a token this many times.
_ROUTED_PASSES = 28
# This is an estimate of the standard deviation of the experts' loads, as a share of their mean.
_ROUTING_SPREAD = 0.5


@dataclass(frozen=True)
class CostModel:
    """Holds seconds on one rank for the forward and backward pass through all layers, if all are recomputed."""

    pair: float  # For a query-key pair of dense attention.
    token: float  # For a token's work and traffic outside attention.
    # Takes the group's size and whether it spans nodes. It gives the seconds of all of a token's attention traffic,
    # which are then divided among the ranks as its compute is.
    traffic: Callable[[int, bool], float]
    # Takes the same, and gives the seconds of passing one sample's linear attention states from rank to rank.
    relay: Callable[[int, bool], float] = lambda sp_size, spans_nodes: 0.0
    # Takes the samples' tokens and pairs, and gives their seconds in the layers with a window or an indexer.
    sparse: Callable[[np.ndarray, np.ndarray], np.ndarray] = lambda tokens, pairs: 0 * tokens
    scored: float = 0.0  # For a token that reaches the head.
    media: float = 0.0  # For a token that comes from the tower.
    media_pair: float = 0.0  # For two media tokens in the same frame pair.
    micro_batch: float = 0.0  # For a micro-batch, whatever it holds.
    step: float = 0.0  # For a step, whatever it holds.
    overlapped: bool = False  # Whether traffic hides behind attention.
    whole_below: int = 0  # Samples this short stay on one rank of their group, and send nothing.
    imbalance: Callable[[int], float] = lambda sp_size: 1.0  # The busiest rank's attention against the mean.
    waits: bool = False  # Sharded weights or experts make ranks wait for each other in tower, decoder and head.
    stages: tuple[int, ...] = (1,)  # The layers in each stage of a pipeline.


def cost_model(sizes: Sizes, profile: Profile, whole: Cluster, mode: ModeCosts, max_tokens: int) -> CostModel:
    """Returns the cost model of a run on the `whole` cluster. `sizes` are a rank's share in its tensor group."""
    cluster = whole.of_one_part(sizes.tp_size, sizes.pp_size)
    weights_each_micro_batch, weights_each_step = _weight_traffic_seconds(sizes, profile, cluster)
    offloading = _offloading_seconds(sizes, cluster)

    # The last layer's attention and MLP run only at scored tokens.
    dense_layers = max(1, sizes.dense_layers - 1) if sizes.dense_layers else 0
    before_mixer, after_mixer = sizes.linear_flops
    token_flops = sizes.layers * (before_mixer + after_mixer) - after_mixer
    token_seconds = token_flops / profile.linear_flops + sizes.expert_layers * _routing_seconds(sizes, profile)
    # The head's logits are computed twice and give the hidden states' gradient, and its own gradient if it trains.
    head_matmuls = 4 if sizes.decoder_trains else 3
    scored_flops = after_mixer + 2 * sizes.hidden * sizes.vocabulary * head_matmuls

    # The ranks of a tensor group divide the frames.
    tower_passes = sizes.tower_passes(sizes.default_save_level) / sizes.tp_size
    patch_pair_flops = 4 * sizes.tower_width * sizes.tower_full_blocks  # Attention has two matmuls.
    media_pair_flops = tower_passes * PATCHES_PER_TOKEN**2 * patch_pair_flops

    return CostModel(
        pair=dense_layers * sizes.pair_flops / profile.attention_flops,
        token=token_seconds + _model_parallel_seconds(sizes, profile, whole, cluster),
        traffic=partial(_attention_traffic_seconds, sizes, profile, cluster, mode),
        relay=partial(_relay_seconds, sizes, profile),
        sparse=partial(_sparse_attention_seconds, sizes, profile),
        scored=scored_flops / profile.linear_flops,
        media=tower_passes * sizes.tower_forward_flops / profile.tower_flops,
        media_pair=media_pair_flops / profile.attention_flops,
        micro_batch=sizes.layers * profile.layer_seconds + (weights_each_micro_batch + offloading),
        step=(_update_seconds(sizes, profile, cluster) + weights_each_step) / sizes.pp_size,
        overlapped=mode.overlaps and not sizes.index.heads,
        whole_below=max_tokens // 8 if mode.keeps_short_samples_whole else 0,
        imbalance=partial(mode.imbalance, sizes.heads),
        waits=sizes.zero_stage == 3 or sizes.ep_size > 1,
    )


def prefill_cost_model(
    sizes: Sizes, profile: Profile, whole: Cluster, mode: ModeCosts, max_tokens: int, holds_weights: bool
) -> CostModel:
    """Returns the cost model of the forward pass alone, over prompts."""
    cluster = whole.of_one_part(sizes.tp_size, sizes.pp_size)
    both_passes = cost_model(replace(sizes, tower_trains=False), profile, whole, mode, max_tokens)
    token_traffic = _FORWARD_TRAFFIC_SHARE * _model_parallel_seconds(sizes, profile, whole, cluster)
    routing = _FORWARD_TRAFFIC_SHARE * sizes.expert_layers * _routing_seconds(sizes, profile)
    launches = FORWARD_LAUNCH_SHARE * sizes.layers * profile.layer_seconds
    gathering = 0.0 if holds_weights else gathering_seconds(sizes, profile, cluster)
    return replace(
        both_passes,
        pair=_FORWARD_PAIR_SHARE * both_passes.pair,
        token=sizes.forward_flops / profile.linear_flops + routing + token_traffic,
        traffic=lambda sp_size, spans_nodes: _FORWARD_TRAFFIC_SHARE * both_passes.traffic(sp_size, spans_nodes),
        relay=lambda sp_size, spans_nodes: both_passes.relay(sp_size, spans_nodes) / 2,
        sparse=partial(_sparse_attention_seconds, sizes, profile, pair_share=_FORWARD_PAIR_SHARE),
        scored=0.0,
        micro_batch=launches + gathering,
        step=0.0,
    )


def gathering_seconds(sizes: Sizes, profile: Profile, cluster: Cluster) -> float:
    """Returns the seconds in which a rank gets all its weights once, from the other ranks and from the host."""
    frozen = replace(sizes, trained_weights=0, trained_expert_weights=0)
    in_both_passes, _ = _weight_traffic_seconds(frozen, profile, cluster)
    return (in_both_passes + _offloading_seconds(frozen, cluster)) / 2


def copying_seconds(sizes: Sizes, profile: Profile) -> float:
    """Returns the seconds in which a layer moves one token's copies for its experts through the device's memory."""
    return _ROUTED_PASSES * sizes.top_k * sizes.hidden * sizes.value_bytes / profile.memory_bandwidth


def _busiest_share(sizes: Sizes) -> float:
    """Returns the tokens that come to the busiest rank's experts, as a multiple of the mean."""
    if sizes.ep_size == 1 or not sizes.experts:
        return 1
    spread_of_a_rank = _ROUTING_SPREAD / math.sqrt(sizes.experts / sizes.ep_size)
    return 1 + spread_of_a_rank * math.sqrt(2 * math.log(sizes.ep_size))  # That is about the largest of so many draws.


def _routing_seconds(sizes: Sizes, profile: Profile) -> float:
    """Returns what a token costs in a layer of experts beyond its matmuls: copies, and the busiest rank's excess."""
    passes = 3 if sizes.decoder_trains else 2
    expert_flops = passes * 2 * 3 * sizes.hidden * sizes.routed_width  # An expert has three matrices.
    matmuls = expert_flops / profile.linear_flops
    return _busiest_share(sizes) * (matmuls + copying_seconds(sizes, profile)) - matmuls


def _bandwidth(profile: Profile, spans_nodes: bool) -> float:
    return profile.bytes_between_nodes if spans_nodes else profile.bytes_in_node


def _attention_traffic_seconds(
    sizes: Sizes, profile: Profile, cluster: Cluster, mode: ModeCosts, sp_size: int, spans_nodes: bool
) -> float:
    ulysses_values, ring_values = mode.traffic(sizes, sp_size)
    ulysses_size = mode.ulysses_size(sp_size)
    ring_bandwidth = _bandwidth(profile, spans_nodes)
    ulysses_stays_in_node = ulysses_size < sp_size and cluster.node_size % ulysses_size == 0
    ulysses_bandwidth = profile.bytes_in_node if ulysses_stays_in_node else ring_bandwidth
    # A layer with an indexer fetches all earlier keys, but one with a window sends next to nothing.
    layers = sizes.attention_layers if sizes.index.heads else sizes.dense_layers
    return layers * sizes.value_bytes * (ulysses_values / ulysses_bandwidth + ring_values / ring_bandwidth)


def _relay_seconds(sizes: Sizes, profile: Profile, sp_size: int, spans_nodes: bool) -> float:
    hops = 2 * (sp_size - 1)  # A state goes out along the zigzag and back.
    states = 2 * hops * sizes.delta_layers  # Its gradient takes the same way in reverse.
    return states * FP32_BYTES * sizes.delta_heads.state_values / _bandwidth(profile, spans_nodes)


def _sparse_attention_seconds(
    sizes: Sizes, profile: Profile, tokens: np.ndarray, pairs: np.ndarray, pair_share: float = 1
) -> np.ndarray:
    slowness = sizes.index.token_cost / sizes.window if sizes.index.heads else 1
    attention_flops = slowness * pair_share * sizes.pair_flops * sizes.sparse_pairs(tokens, pairs)
    indexer_flops = sizes.index.pair_flops * pairs
    # The last layer runs only at scored tokens. It is counted among the dense layers, if there are any.
    layers = sizes.sparse_layers if sizes.dense_layers else sizes.sparse_layers - 1
    return layers * (attention_flops + indexer_flops) / profile.attention_flops


def _model_parallel_seconds(sizes: Sizes, profile: Profile, whole: Cluster, cluster: Cluster) -> float:
    """Returns the seconds of one token's traffic for expert, tensor and pipeline parallelism."""
    experts = dispatch_bytes(sizes) / _bandwidth(profile, spans_nodes=cluster.node_size % sizes.ep_size != 0)
    tensor = tensor_bytes(sizes) / _bandwidth(profile, spans_nodes=whole.node_size % sizes.tp_size != 0)
    pipeline = pipeline_bytes(sizes) / _bandwidth(profile, spans_nodes=whole.ranks > whole.node_size)
    return _busiest_share(sizes) * experts + tensor + pipeline


def _weight_traffic_seconds(sizes: Sizes, profile: Profile, cluster: Cluster) -> tuple[float, float]:
    """Returns the seconds of gathering weights and reducing gradients, in each micro-batch and once in each step."""

    def ring_bandwidth(ranks_in_node: float) -> float:
        if cluster.ranks <= cluster.node_size:
            return profile.bytes_in_node
        # The ring leaves a node through one network card for each of its ranks there.
        return min(profile.bytes_between_nodes * ranks_in_node, profile.bytes_in_node)

    dense = dense_weight_bytes(sizes, cluster.ranks)
    dense_bandwidth = ring_bandwidth(cluster.node_size)
    experts = expert_weight_bytes(sizes, cluster.ranks)
    expert_bandwidth = ring_bandwidth(max(1, cluster.node_size / sizes.ep_size))

    each_micro_batch = dense.each_micro_batch / dense_bandwidth + experts.each_micro_batch / expert_bandwidth
    each_step = dense.each_step / dense_bandwidth + experts.each_step / expert_bandwidth
    return each_micro_batch, each_step


def _optimizer_shards(sizes: Sizes, cluster: Cluster) -> int:
    return cluster.ranks if sizes.zero_stage else 1


def _update_seconds(sizes: Sizes, profile: Profile, cluster: Cluster) -> float:
    updates_per_second = min(profile.updates, HOST_UPDATES) if sizes.offload_optimizer else profile.updates
    return sizes.trained_weights / _optimizer_shards(sizes, cluster) / updates_per_second


def _offloading_seconds(sizes: Sizes, cluster: Cluster) -> float:
    """Returns the seconds that offloaded gradients and weights spend between device and host in each micro-batch."""
    trained_bytes = sizes.trained_weights * sizes.master_bytes
    frozen_bytes = (sizes.weights - sizes.trained_weights) * sizes.layer_bytes
    moved_bytes = 0.0
    if sizes.offload_optimizer:
        moved_bytes += trained_bytes  # The gradients leave.
    if sizes.offload_weights:
        moved_bytes += 2 * (trained_bytes + frozen_bytes)  # The weights come for both passes, each in its own type.
    return moved_bytes / _optimizer_shards(sizes, cluster) / HOST_BYTES
