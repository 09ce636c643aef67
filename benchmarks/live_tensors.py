"""Holds the memory model to the bytes of live tensors, at real models' shapes, in bf16. One rank of 8.

The real code runs on tensors that have no values. Kernels allocate their results, and attention's also the scratch of
FlashAttention 2. Weights and their gradients are left out on both sides.

usage: python benchmarks/live_tensors.py [MODEL_TYPE ...]
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from harness.figures import record
from harness.hollow import (
    META,
    MODELS,
    Hollow,
    HollowSparse,
    blank_video,
    hollow_delta_rule,
    hollow_out,
    real_model,
    stand_for_a_gpu,
)
from harness.live import Live
from harness.lone_owner import LoneOwner
from harness.lone_rank import LoneRank, silent
from mmsp.commands import assembly
from mmsp.config.keys import ComputeKeys
from mmsp.data.batch import workload
from mmsp.distributed.world import World, join_world
from mmsp.kernel_choice.choice import Kernels
from mmsp.planning.saved_activations import saved_by_layer, saved_by_tower
from mmsp.sharded_model.scorer import Scorer
from mmsp_models.sizes import Recomputation, SaveLevel

MODEL_TYPES = ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_vl_moe", "qwen4_moe")
TRAINED = {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}
# Each column's keys, a rank's frame pairs, and what it keeps.
COLUMNS = [
    ({"save_memory": True}, 1024, None),
    ({"full_recomputation": True} | TRAINED, 192, None),
    (TRAINED, 64, Recomputation(0, tower=SaveLevel.MORE)),
    (TRAINED, 32, Recomputation(0, 0, SaveLevel.ALL)),
]


def peaks(keys: dict, recomputation: Recomputation | None, world: World) -> tuple[float, float]:
    """Predicted and live. The pixels are there before the micro-batch starts, so neither counts them."""
    rank, world = LoneRank(keys, 8), silent(world, 4, 8)
    family, sizes, work = rank.policy.family, rank.planner.sizes, rank.scoring(world)
    shard = work.shard
    hollow_out(family)
    for parameter in family.parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
    kernels = Kernels(Hollow(), Hollow(), [], hollow_delta_rule, HollowSparse())
    mode = assembly.make_mode(rank.config, rank.policy.source, 8)
    scorer = Scorer(rank.policy, mode, kernels, world, rank.config.part(ComputeKeys), None)
    memory, tokens = rank.planner.memory, shard.tokens
    predicted = memory.total(tokens) - sum(memory.fixed.values()) - tokens * memory.per_token["media"]
    predicted += memory.fixed.get("returning activations", 0)
    if recomputation:
        work.recomputation, kept = recomputation, recomputation.of_layer(0)
        predicted += tokens * sizes.layers * (saved_by_layer(sizes, kept) - saved_by_layer(sizes, SaveLevel.LEAST))
        predicted += len(shard.patches) // 4 * saved_by_tower(sizes, recomputation.tower)
    with Live() as live:
        scorer(work).values.sum().backward()
    return predicted, live.peak


def prefill_peaks(keys: dict, world: World) -> tuple[float, float]:
    """Predicted and live, for the rank that owns the prompt. Both count the prompt's cache, and neither the pixels."""
    rank = LoneOwner(keys, silent(world, 0, 8))
    generator = rank.hollow_generator(Kernels(Hollow(), Hollow(), [], hollow_delta_rule, HollowSparse()))
    work = rank.work()
    memory = rank.planner.memory
    parts = memory.parts(memory.cache.fullest_share([workload(rank.batch.samples[0])], ranks=8), slots=0)
    with Live() as live:
        generator.read(work)
    return parts["working set"] + parts["prompts' cache"], live.peak


def main(folder: Path, world: World) -> None:
    stand_for_a_gpu()
    world = replace(world, device=META)
    cases = [blank_video(folder, 8 * frame_pairs) for _, frame_pairs, _ in COLUMNS]
    for model_type in sys.argv[1:] or MODEL_TYPES:
        model = real_model(folder, model_type)
        results = [
            peaks(case | model | keys, recomputation, world)
            for case, (keys, _, recomputation) in zip(cases, COLUMNS, strict=True)
        ]
        results.append(prefill_peaks(cases[0] | model, world))
        name, _ = MODELS[model_type]
        record(
            name, " | ".join(f"{predicted / live - 1:+.0%} of {live / 2**30:.0f} GiB" for predicted, live in results)
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, join_world(60) as alone:
        main(Path(scratch), alone)
