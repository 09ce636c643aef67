"""What tensor and pipeline parallelism leave one rank of a model, and where the stages begin."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mmsp.planning.inputs import Sizes


def _scaled(sizes: Sizes, names: str, share: float) -> dict[str, Any]:
    return {name: math.ceil(getattr(sizes, name) * share) for name in names.split()}


def tensor_share(sizes: Sizes) -> Sizes:
    """The hidden size and the tower stay whole."""
    if (size := sizes.tp_size) == 1:
        return sizes
    names = "heads kv_heads mlp vocabulary gate_width layer_weights projection_weights outer_weights expert_weights"
    tower, *others = sizes.trained_by_part
    return replace(
        sizes,
        **_scaled(sizes, f"{names} trained_expert_weights embedding_weights", 1 / size),
        trained_weights=tower + (sizes.trained_weights - tower) // size,
        trained_by_part=(tower, *(count // size for count in others)),
        delta_heads=sizes.delta_heads.divided(size),
    )


def stage_share(sizes: Sizes, stages: Sequence[int], stage: int) -> Sizes:
    """`stages` are their numbers of layers."""
    if len(stages) == 1:
        return sizes
    (tower, embedding, *layers, head), first = sizes.trained_by_part, sum(stages[:stage])
    trained, is_first, is_last = sum(layers[first : first + stages[stage]]), stage == 0, stage == len(stages) - 1
    return replace(
        sizes,
        **_scaled(sizes, "delta_layers sparse_layers expert_layers", stages[stage] / sizes.layers),
        **_scaled(sizes, "trained_expert_weights", trained / max(1, sum(layers))),
        layers=stages[stage],
        first_layer=first,
        in_flight=len(stages) - stage,
        outer_weights=sizes.embedding_weights * (is_first or is_last),
        tower_weights=sizes.tower_weights * is_first,
        tower_trains=sizes.tower_trains and is_first,
        trained_weights=trained + (tower + embedding) * is_first + head * is_last,
    )


def balance_stages(layers: int, stages: int, seconds: Sequence[float] = (0, 1, 0)) -> tuple[int, ...]:
    """Each stage's number of layers. `seconds` are those of the tower, of all layers, and of the head."""
    tower, decoder, head = seconds
    beside, counts = [tower * (stage == 0) + head * (stage == stages - 1) for stage in range(stages)], [1] * stages
    for _ in range(layers - stages):
        # Of equals the latest, which has the fewest micro-batches waiting.
        counts[min(reversed(range(stages)), key=lambda stage: beside[stage] + counts[stage] * decoder / layers)] += 1
    return tuple(counts)
