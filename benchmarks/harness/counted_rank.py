"""Counts one rank's forward and backward pass in a group of 8, with the kernels that it would have on an H100."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

from harness.counting import Count, bytes_in
from harness.hollow import META, Hollow, HollowSparse, hollow_out
from harness.lone_rank import LoneRank
from mmsp.attention import running
from mmsp.attention.kernels.base import Shapes
from mmsp.attention.kernels.cudnn import FixedShapes
from mmsp.attention.kernels.tiling import TILES
from mmsp.attention.linear.kernels import DeltaKernel, fla_delta_rule
from mmsp.commands import assembly
from mmsp.config.keys import ComputeKeys
from mmsp.distributed.world import Transfer, World
from mmsp.experts import dispatch
from mmsp.experts.routing import Routing
from mmsp.kernel_choice.choice import Kernels
from mmsp.kernel_choice.fused import all_operators
from mmsp.sharded_model.scorer import Scorer
from mmsp_models.families.text import Family
from mmsp_models.layers.compiling import Compiled
from mmsp_models.layers.fusing import fuse

RANKS = 8
FRAME_PAIRS = 1600  # These make about 128k tokens.
FRAME_SIDE = 256
FORWARD_MATMULS = 2
BACKWARD_MATMULS = 5


def attention_flops(matmuls: int, pairs: float, q: Tensor) -> dict[str, float]:
    """`q` is [tokens, heads, head size]."""
    return {"attention FLOPs": 2 * matmuls * pairs * q.size(1) * q.size(2)}


class _Attention(Hollow):
    def __init__(self, count: Count, name: str) -> None:
        self._count = count
        self._name = name

    def _add(self, matmuls: int, q: Tensor, shapes: Shapes) -> None:
        pairs = sum(blocks * queries * keys for blocks, queries, keys in shapes.repeats)
        self._count.add(self._name, attention_flops(matmuls, pairs / 2 if shapes.causal else pairs, q))

    def forward(self, q, k, v, shapes, scale):
        self._add(FORWARD_MATMULS, q, shapes)
        return super().forward(q, k, v, shapes, scale)

    def backward(self, grad, q, k, v, out, lse, shapes, scale):
        self._add(BACKWARD_MATMULS, q, shapes)
        return super().backward(grad, q, k, v, out, lse, shapes, scale)


class _SparseAttention(HollowSparse):
    """Counts each selected key as the cost model does, since every query reads its own."""

    def __init__(self, count: Count, slowness: float) -> None:
        self._count = count
        self._slowness = slowness

    def scores(self, queries, keys):
        scores = super().scores(queries, keys)
        flops = attention_flops(1, scores.numel(), queries)
        self._count.add("the indexer's scores", flops | {"bytes": bytes_in(scores)})
        return scores

    def _add(self, matmuls: int, q: Tensor, selected: Any) -> None:
        self._count.add("sparse attention", attention_flops(matmuls, self._slowness * len(q), q))

    def forward(self, q, kv, selected, scale):
        self._add(FORWARD_MATMULS, q, selected)
        return super().forward(q, kv, selected, scale)

    def backward(self, grad, q, kv, out, lse, selected, scale):
        self._add(BACKWARD_MATMULS, q, selected)
        return super().backward(grad, q, kv, out, lse, selected, scale)


class _Unheard(World):
    """Its messages cost nothing."""

    def exchange(self, sends, receives) -> Transfer:
        return Transfer((), sends, receives)


def _spread_experts(family: Family, ranks: int) -> None:
    """Leaves each layer a rank's share of its experts, as the engine does."""
    for experts in family.experts():
        for module in experts.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                module.register_parameter(name, nn.Parameter(weight[: len(weight) // ranks], weight.requires_grad))


def _even_sizes(top_k: int, picks: Tensor, group: Any) -> tuple[list[int], list[int], int]:
    """Stands for `dispatch.message_sizes` under a router that chooses evenly."""
    tokens, ranks = picks.shape
    to_each = round(tokens * (1 - (1 - 1 / ranks) ** top_k))
    return [to_each] * ranks, [to_each] * ranks, tokens * top_k


def _no_all_to_all(group: Any, send_counts: list[int], receive_counts: list[int], rows: Tensor) -> Tensor:
    return rows.new_empty(sum(receive_counts), *rows.shape[1:])


def count_rank(rank: LoneRank, alone: World, delta_rule: DeltaKernel = fla_delta_rule) -> Count:
    """It leaves out the engine's work on the weights, and all traffic."""
    config = rank.config
    world = replace(_Unheard(**vars(alone)), rank=config.sp_size // 2, size=config.sp_size, device=META)
    family = rank.policy.family
    sizes = rank.planner.sizes
    work = rank.scoring(world)
    operators = all_operators(family)
    fuse(family, operators)
    hollow_out(family)
    group = None
    if config.expert_parallel_size > 1:
        _spread_experts(family, config.expert_parallel_size)
        group = SimpleNamespace(size=lambda: config.expert_parallel_size, rank=lambda: 0)
    for parameter in family.parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))

    count = Count()
    decoder = FixedShapes(_Attention(count, "cuDNN's attention"), _Attention(count, "FlashAttention"), TILES)
    sparse = _SparseAttention(count, sizes.index.token_cost)
    kernels = Kernels(decoder, _Attention(count, "the tower's attention"), operators, delta_rule, sparse)
    mode = assembly.make_mode(config, rank.policy.source, world.size)
    scorer = Scorer(rank.policy, mode, kernels, world, config.part(ComputeKeys), None)
    with (
        patch.object(Compiled, "__call__", lambda fused, *arguments: count.as_one_kernel(fused.plain, *arguments)),
        patch.object(running._Fold, "__call__", lambda fold, *tensors: count.as_one_kernel(fold.plain, *tensors)),
        patch.object(Routing, "agreed", lambda counts, _, *most: Routing(counts, group, *most)),
        patch.object(dispatch, "message_sizes", lambda *arguments: _even_sizes(sizes.top_k, *arguments)),
        patch.object(dispatch, "_all_to_all", _no_all_to_all),
        count.with_triton(),
        count,
    ):
        scorer(work).values.sum().backward()
    return count
