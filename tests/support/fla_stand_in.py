"""Stands in for flash-linear-attention on the simulated GPU, with its preconditions and transformers' arithmetic."""

import sys
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import ModuleType
from typing import NamedTuple

import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from simulated.tensor import values


class Call(NamedTuple):
    tokens: int
    sequences: int
    heads: int
    width: int
    has_gradients: bool


def install(error=0.0):
    """Returns a list that gets a `Call` for each call. `error` is the share of a first state that gets lost."""
    calls = []

    def chunk_gated_delta_rule(
        q, k, v, g, beta, *, initial_state, cu_seqlens=None, cu_seqlens_cpu=None, chunk_indices=None, **options
    ):
        assert len(q) == 1 and q.dtype == k.dtype == v.dtype != torch.float32 == initial_state.dtype
        bounds = [0, q.size(1)] if cu_seqlens is None else cu_seqlens_cpu.tolist()
        if cu_seqlens is not None:
            chunks = [[n, at // 64] for n, (a, b) in enumerate(pairwise(bounds)) for at in range(0, b - a, 64)]
            assert values(cu_seqlens).tolist() == bounds and values(chunk_indices).tolist() == chunks
        calls.append(Call(q.size(1), len(initial_state), v.size(2), v.size(3), v.requires_grad))
        results = [
            torch_chunk_gated_delta_rule(
                *(t[:, a:b] for t in (q, k, v, g, beta)), initial_state=state[None] * (1 - error), **options
            )
            for (a, b), state in zip(pairwise(bounds), initial_state, strict=True)
        ]
        outs, states = zip(*results, strict=True)
        return torch.cat(outs, dim=1), torch.cat(states)

    for name in ("fla", "fla.ops", "fla.ops.gated_delta_rule"):
        module = sys.modules[name] = ModuleType(name)
        module.__spec__ = ModuleSpec(name, None)
    module.chunk_gated_delta_rule = chunk_gated_delta_rule
    return calls
