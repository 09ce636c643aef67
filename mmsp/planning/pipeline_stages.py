"""Finds one rank's share of a model under tensor and pipeline parallelism, and where the stages begin."""

import math
from collections.abc import Sequence
from dataclasses import replace

from mmsp.planning.inputs import Sizes


def tensor_share(sizes: Sizes) -> Sizes:
    """Returns the sizes of one rank's share in its tensor-parallel group. The hidden size and the tower stay whole."""
    tp_size = sizes.tp_size
    if tp_size == 1:
        return sizes

    def divided(count: int) -> int:
        return math.ceil(count * (1 / tp_size))

    trained_in_tower, *trained_elsewhere = sizes.trained_by_part
    return replace(
        sizes,
        heads=divided(sizes.heads),
        kv_heads=divided(sizes.kv_heads),
        delta_heads=sizes.delta_heads.divided(tp_size),
        mlp=divided(sizes.mlp),
        vocabulary=divided(sizes.vocabulary),
        gate_width=divided(sizes.gate_width),
        layer_weights=divided(sizes.layer_weights),
        projection_weights=divided(sizes.projection_weights),
        outer_weights=divided(sizes.outer_weights),
        embedding_weights=divided(sizes.embedding_weights),
        expert_weights=divided(sizes.expert_weights),
        trained_expert_weights=divided(sizes.trained_expert_weights),
        trained_weights=trained_in_tower + (sizes.trained_weights - trained_in_tower) // tp_size,
        trained_by_part=(trained_in_tower, *(count // tp_size for count in trained_elsewhere)),
    )


def stage_share(sizes: Sizes, stages: Sequence[int], stage: int) -> Sizes:
    """Returns the sizes of one pipeline stage. `stages` holds the number of layers in each stage."""
    if len(stages) == 1:
        return sizes
    is_first = stage == 0
    is_last = stage == len(stages) - 1
    first_layer = sum(stages[:stage])
    layers = stages[stage]
    layer_share = layers / sizes.layers

    trained_in_tower, trained_in_embedding, *trained_by_layer, trained_in_head = sizes.trained_by_part
    trained = sum(trained_by_layer[first_layer : first_layer + layers])
    trained_share = trained / max(1, sum(trained_by_layer))
    if is_first:
        trained += trained_in_tower + trained_in_embedding
    if is_last:
        trained += trained_in_head

    return replace(
        sizes,
        layers=layers,
        first_layer=first_layer,
        in_flight=len(stages) - stage,
        delta_layers=math.ceil(sizes.delta_layers * layer_share),
        sparse_layers=math.ceil(sizes.sparse_layers * layer_share),
        expert_layers=math.ceil(sizes.expert_layers * layer_share),
        outer_weights=sizes.embedding_weights if is_first or is_last else 0,
        tower_weights=sizes.tower_weights if is_first else 0,
        tower_trains=sizes.tower_trains and is_first,
        trained_weights=trained,
        trained_expert_weights=math.ceil(sizes.trained_expert_weights * trained_share),
    )


def balance_stages(layers: int, stages: int, seconds: Sequence[float] = (0, 1, 0)) -> tuple[int, ...]:
    """Returns each stage's number of layers. `seconds` are those of the tower, of all layers, and of the head."""
    tower_seconds, decoder_seconds, head_seconds = seconds
    outside_layers = [0.0] * stages
    outside_layers[0] += tower_seconds
    outside_layers[-1] += head_seconds
    layer_counts = [1] * stages

    def load(stage: int) -> float:
        return outside_layers[stage] + layer_counts[stage] * decoder_seconds / layers

    for _ in range(layers - stages):
        # A tie goes to the latest stage, which has the fewest micro-batches waiting.
        lightest = min(reversed(range(stages)), key=load)
        layer_counts[lightest] += 1
    return tuple(layer_counts)
