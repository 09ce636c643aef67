"""The bytes that a rank sends apart from attention: weights, gradients, and hidden states."""

import math
from typing import NamedTuple

from mmsp.planning.inputs import Sizes
from mmsp.planning.pipeline_stages import tensor_share


class Sent(NamedTuple):
    each_micro_batch: float
    each_step: float


def _sent(sizes: Sizes, held_bytes: float, trained: float, ranks: int) -> Sent:
    gathered, reduced = (count * (ranks - 1) / ranks for count in (2 * held_bytes, trained * 4))
    stage = sizes.zero_stage
    return Sent(gathered * (stage == 3) + reduced * (stage >= 2), 2 * reduced * (stage < 2))


def weight_bytes(sizes: Sizes, ranks: int) -> tuple[Sent, Sent]:
    """Among all ranks, and for the experts among the ranks that have the same ones."""
    experts, trained, size = sizes.layers * sizes.expert_weights, sizes.trained_expert_weights, sizes.ep_size
    # Half of the root's stay gathered from the forward to the backward pass.
    others = (sizes.tower_weights * sizes.tower_trains + sizes.outer_weights / 2) * sizes.value_bytes
    others += (sizes.layers * sizes.layer_weights - experts) * sizes.layer_bytes
    shared = _sent(sizes, others, sizes.trained_weights - trained, ranks)
    return shared, _sent(sizes, experts / size * sizes.layer_bytes, trained / size, ranks // size)


def token_copies(sizes: Sizes) -> float:
    """The ranks that hold any of a token's experts, if the router chooses evenly."""
    elsewhere = sizes.experts - sizes.experts // sizes.ep_size
    return sizes.ep_size * (1 - math.comb(elsewhere, sizes.top_k) / math.comb(sizes.experts, sizes.top_k))


def token_bytes(sizes: Sizes) -> float:
    """Of one token in all layers: there and back, the same for its gradient, and there again to be recomputed."""
    leaving = token_copies(sizes) * (sizes.ep_size - 1) / sizes.ep_size
    trips = 4 + sizes.recompute * (1 + (sizes.streams > 1))  # A gate of the streams needs the experts' output again.
    return sizes.expert_layers * trips * leaving * sizes.hidden * sizes.value_bytes


def tensor_bytes(sizes: Sizes) -> float:
    """Of one token in all layers. Each adds up twice forward and twice backward, and a ring sends a sum twice.

    Recomputing gathers a layer's input and repeats its first sum, or both where there are several streams.
    """
    again = (2 + sizes.streams + 2 * (sizes.streams > 1)) * sizes.recompute
    return (sizes.layers * (8 + again) + 4) * (1 - 1 / sizes.tp_size) * sizes.hidden * sizes.value_bytes


def pipeline_bytes(sizes: Sizes) -> float:
    """Of one token and its gradient, between all stages."""
    return 2 * (sizes.pp_size - 1) * sizes.streams * sizes.hidden * sizes.value_bytes


def step_bytes(sizes: Sizes, ranks: int, micro_batches: int, tokens: int) -> float:
    """The mean over the ranks, for a step of that many tokens. `ranks` hold the same part of the model."""
    sizes = tensor_share(sizes)
    weights = sum(micro_batches * sent.each_micro_batch + sent.each_step for sent in weight_bytes(sizes, ranks))
    per_token = token_bytes(sizes) + tensor_bytes(sizes) + pipeline_bytes(sizes)
    return (weights + per_token * tokens / ranks) / sizes.pp_size
