"""Holds the memory model to the bytes of live tensors, at real models' shapes, in bf16. One rank of 8.

The real code runs on tensors that have no values. Kernels allocate their results, and attention's also the scratch of
FlashAttention 2. Weights and their gradients are left out on both sides.

usage: python benchmarks/live_tensors.py [MODEL_TYPE ...]
"""

import sys
import tempfile
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from harness.common import HEIGHT, WIDTH, make_dataset, question
from harness.figures import record
from harness.lone_rank import LoneRank, silent
from mmsp.attention import offloading
from mmsp.attention.kernels.base import Kernel
from mmsp.commands import assembly
from mmsp.config.keys import ComputeKeys
from mmsp.data import frames
from mmsp.distributed.world import World, join_world
from mmsp.kernel_choice.choice import Kernels
from mmsp.planning.saved_activations import saved_by_layer, saved_by_tower
from mmsp.sharded_model.scorer import Scorer
from mmsp_models.sizes import Recomputation, SaveLevel
from mmsp_models.tiny import REAL_SHAPES, make_config, make_tokenizer

MODELS = {
    "qwen2_5_vl": ("Qwen2.5-VL-7B", "7B"),
    "qwen3_vl": ("Qwen3-VL-8B", "8B"),
    "qwen3_5": ("Qwen3.5-9B", "9B"),
    "qwen3_vl_moe": ("Qwen3-VL-30B-A3B", "30B-A3B"),
    "qwen4_moe": ("Qwen4-35B-A3B", "Qwen4"),
}
TRAINED = {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}
# Each column's keys, a rank's frame pairs, and what it keeps.
COLUMNS = [
    ({"save_memory": True}, 1024, None),
    ({"full_recomputation": True} | TRAINED, 192, None),
    (TRAINED, 64, Recomputation(0, tower=SaveLevel.MORE)),
    (TRAINED, 32, Recomputation(0, 0, SaveLevel.ALL)),
]
META = torch.device("meta")


class Hollow(Kernel):
    def forward(self, q, k, v, shapes, scale):
        return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)

    def backward(self, grad, q, k, v, out, lse, shapes, scale):
        _scratch = q.new_empty(q.shape, dtype=torch.float32), q.new_empty(2, len(k), *q.shape[1:])
        return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


class HollowSparse:
    def scores(self, queries, keys):
        return queries.new_empty(len(queries), len(keys), dtype=torch.float32)

    def forward(self, q, kv, selected, scale):
        return Hollow().forward(q, kv, kv, None, scale)

    def backward(self, grad, q, kv, out, lse, selected, scale):
        return q.new_empty(q.shape), kv.new_empty(kv.shape, dtype=torch.float32)


def hollow_delta_rule(q, k, v, g, beta, states, lengths):
    return v * (g * beta * (q * k).sum((1, 2))[:, None])[..., None].to(v.dtype), states * 1


class Live(TorchDispatchMode):
    """Counts the storages that operators return, until they are freed."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = self.peak = 0
        self._seen: weakref.WeakSet = weakref.WeakSet()

    def leave_out(self, tensor: torch.Tensor) -> None:
        self._seen.add(tensor.untyped_storage())

    def _free(self, size: int) -> None:
        self.bytes -= size

    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        for tensor in (tensor for tensor in tree_leaves(arguments) if isinstance(tensor, torch.Tensor)):
            self.leave_out(tensor)
        result = operator(*arguments, **keywords or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta and tensor.untyped_storage() not in self._seen:
                self.leave_out(tensor)
                self.bytes += (size := tensor.untyped_storage().nbytes())
                self.peak = max(self.peak, self.bytes)
                weakref.finalize(tensor.untyped_storage(), self._free, size)
        return result


def _outside(like: torch.Tensor) -> torch.Tensor:
    """Stands for host memory, and is not counted."""
    with torch.utils._python_dispatch._disable_current_modes():
        return torch.empty_like(like)


def _no_pixels(frame_pairs, rules, *_) -> torch.Tensor:
    tokens = sum(len(chosen) * media.frame_pair_tokens for media, chosen in frame_pairs)
    return torch.empty(tokens * rules.merge_size**2, rules.patch_values, dtype=torch.uint8, device=META)


def peaks(keys: dict, recomputation: Recomputation | None, world: World) -> tuple[float, float]:
    """Predicted and live. The pixels are there before the micro-batch starts, so neither counts them."""
    rank, world = LoneRank(keys, 8), silent(world, 4, 8)
    family, sizes, work = rank.policy.family, rank.planner.sizes, rank.scoring(world)
    shard = work.shard
    family.to(META)
    for parameter in family.parameters():
        parameter.data = parameter.data.bfloat16()
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
    for layer in family.decoder.layers:
        layer.table = None  # The n-gram table is in the model's files.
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


def main(folder: Path, world: World) -> None:
    torch.meta = torch.cpu  # It stands for a GPU, whose streams do nothing.
    torch.Tensor.pin_memory, torch.Tensor.record_stream = (lambda tensor: tensor), (lambda *_: None)
    offloading._on_host, frames._decode = _outside, _no_pixels
    Image.fromarray(np.zeros((HEIGHT, WIDTH, 3), np.uint8)).save(frame := folder / "frame.png")
    cases = [make_dataset(folder, str(n), [question([str(frame)] * 2 * 8 * n)]) for _, n, _ in COLUMNS]
    for family in sys.argv[1:] or MODELS:
        name, shape = MODELS[family]
        make_config(family, REAL_SHAPES[shape], tokenizer := make_tokenizer()).save_pretrained(folder / family)
        tokenizer.save_pretrained(folder / family)
        model = {"model_name_or_path": folder / family, "bf16": True, "finetuning_type": "full", "cutoff_len": 10**7}
        model |= {"feature_cache_gb": 0, "engine": "replicated"}
        results = [
            peaks(case | model | keys, recomputation, replace(world, device=META))
            for case, (keys, _, recomputation) in zip(cases, COLUMNS, strict=True)
        ]
        record(
            name, " | ".join(f"{predicted / live - 1:+.0%} of {live / 2**30:.0f} GiB" for predicted, live in results)
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, join_world(60) as alone:
        main(Path(scratch), alone)
