"""Counts the bytes that a rank sends apart from attention: weights, gradients and hidden states."""

import math
from typing import NamedTuple

from mmsp.planning.inputs import FP32_BYTES, Sizes
from mmsp.planning.pipeline_stages import tensor_share


class SentBytes(NamedTuple):
    each_micro_batch: float
    each_step: float


def _zero_bytes(zero_stage: int, weight_bytes: float, trained_weights: float, ranks: int) -> SentBytes:
    """Returns what one of `ranks` sends to gather weights and reduce gradients by the usual rings."""
    all_gathers = 2 * weight_bytes * (ranks - 1) / ranks  # There is one for each pass.
    reduce_scatter = trained_weights * FP32_BYTES * (ranks - 1) / ranks
    if zero_stage == 3:
        return SentBytes(each_micro_batch=all_gathers + reduce_scatter, each_step=0.0)
    if zero_stage == 2:
        return SentBytes(each_micro_batch=reduce_scatter, each_step=0.0)
    all_reduce = 2 * reduce_scatter
    return SentBytes(each_micro_batch=0.0, each_step=all_reduce)


def dense_weight_bytes(sizes: Sizes, ranks: int) -> SentBytes:
    """Returns the traffic of all weights and gradients but the routed experts'. It goes among all `ranks`."""
    tower_weights = sizes.tower_weights if sizes.tower_trains else 0
    # The embedding and the head count half, since they stay gathered from the forward to the backward pass.
    outer_bytes = (tower_weights + sizes.outer_weights / 2) * sizes.value_bytes
    layer_bytes = sizes.layers * (sizes.layer_weights - sizes.expert_weights) * sizes.layer_bytes
    trained_weights = sizes.trained_weights - sizes.trained_expert_weights
    return _zero_bytes(sizes.zero_stage, outer_bytes + layer_bytes, trained_weights, ranks)


def expert_weight_bytes(sizes: Sizes, ranks: int) -> SentBytes:
    """Returns the traffic of the experts' weights and gradients. It goes among the ranks that have the same experts."""
    local_bytes = sizes.layers * sizes.expert_weights / sizes.ep_size * sizes.layer_bytes
    trained_weights = sizes.trained_expert_weights / sizes.ep_size
    return _zero_bytes(sizes.zero_stage, local_bytes, trained_weights, ranks // sizes.ep_size)


def _ranks_per_token(sizes: Sizes) -> float:
    """Returns the mean number of ranks that hold any of a token's experts, if the router chooses evenly."""
    remote_experts = sizes.experts - sizes.experts // sizes.ep_size
    chance_of_missing_a_rank = math.comb(remote_experts, sizes.top_k) / math.comb(sizes.experts, sizes.top_k)
    return sizes.ep_size * (1 - chance_of_missing_a_rank)


def dispatch_bytes(sizes: Sizes) -> float:
    """Returns the bytes that take one token to its experts' ranks and back, in all layers."""
    remote_copies = _ranks_per_token(sizes) * (sizes.ep_size - 1) / sizes.ep_size
    trips = 4  # The token and its gradient each go there and back.
    if sizes.recompute:
        # The token goes there again. It returns only where a gate of the streams needs the experts' output.
        trips += 2 if sizes.streams > 1 else 1
    return sizes.expert_layers * trips * remote_copies * sizes.hidden * sizes.value_bytes


def tensor_bytes(sizes: Sizes) -> float:
    """Returns the bytes that one token causes in its tensor-parallel group, in all layers."""
    all_reduce = 2  # A ring sends a hidden state twice to sum it.
    per_layer = 4 * all_reduce  # A layer sums twice forward and twice backward.
    if sizes.recompute:
        # Recomputing gathers the layer's input and repeats its first sum, or both where there are several streams.
        repeated_sums = 2 if sizes.streams > 1 else 1
        per_layer += sizes.streams + repeated_sums * all_reduce
    outside_layers = 2 * all_reduce
    hidden_states = sizes.layers * per_layer + outside_layers
    return hidden_states * (1 - 1 / sizes.tp_size) * sizes.hidden * sizes.value_bytes


def pipeline_bytes(sizes: Sizes) -> float:
    """Returns the bytes of one token and its gradient between all pipeline stages."""
    boundaries = sizes.pp_size - 1
    return 2 * boundaries * sizes.streams * sizes.hidden * sizes.value_bytes


def step_bytes(sizes: Sizes, ranks: int, micro_batches: int, tokens: int) -> float:
    """Returns the mean bytes that a rank sends in a step of `tokens`. The `ranks` hold the same part of the model."""
    sizes = tensor_share(sizes)
    weights = 0.0
    for sent in (dense_weight_bytes(sizes, ranks), expert_weight_bytes(sizes, ranks)):
        weights += micro_batches * sent.each_micro_batch + sent.each_step
    per_token = dispatch_bytes(sizes) + tensor_bytes(sizes) + pipeline_bytes(sizes)
    return (weights + per_token * tokens / ranks) / sizes.pp_size
