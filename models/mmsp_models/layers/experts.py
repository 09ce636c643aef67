"""Computes a layer's mixture of experts. The stock block holds the weights, and a dispatch moves the tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, grouped_mm, linear, pad

from mmsp_models.errors import ModelError

ALIGNMENT = 8  # A grouped matmul takes only rows of a multiple of 16 bytes.

# Takes rows that are sorted by expert, each row's routing weight, and where each expert's rows end. Returns the
# weighted outputs.
RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]


class Dispatch(Protocol):
    """Takes one tile's tokens to their experts. The trainer gives it, and it alone knows where an expert is."""

    @property
    def tokens(self) -> int: ...

    def choose(self, probabilities: Tensor, top_k: int) -> Tensor:
        """Returns each token's experts as [tokens, top_k]. A tile that is recomputed gets its first choice again."""

    def run(self, experts: RunExperts, hidden: Tensor, weights: Tensor) -> Tensor:
        """Returns [tokens, hidden]: the weighted sum of the chosen experts' outputs."""


def is_experts(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts")


def prepare_experts(experts: Any) -> None:
    """Makes the module's `forward` only call its argument, so an engine gathers the weights once for all tiles."""
    widths = experts.hidden_dim, experts.intermediate_dim
    if any(width % ALIGNMENT for width in widths):
        raise ModelError(f"hidden_size and moe_intermediate_size are {widths}, and must be multiples of {ALIGNMENT}.")
    experts.forward = lambda hidden, run: run(hidden)


def grouped_linear(ends: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """Multiplies each expert's rows by its matrix. `weight` is [experts, out, in], and `ends` divide the rows."""
    if not len(rows):
        return linear(rows, weight[0])  # The weight must still get its zero gradient.
    return grouped_mm(rows, weight.mT, offs=ends)


def _project(module: Any, name: str, rows: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Multiplies the rows by the module's weight `name`, with any LoRA update.

    LoRA's two matrices act on the rows, so no expert is ever rebuilt.
    """
    weight = getattr(module, name)
    if name not in getattr(module, "lora_scales", ()):
        return multiply(rows, weight)
    lora_a = module.lora_A["default"][name]
    lora_b = module.lora_B["default"][name]
    rank_padding = -lora_b.size(-1) % ALIGNMENT
    if rank_padding:
        lora_a = pad(lora_a, (0, 0, 0, rank_padding))
        lora_b = pad(lora_b, (0, rank_padding))
    low_rank = multiply(dropout(rows, module.lora_dropout, module.training), lora_a) * module.lora_scales[name]
    # The large product comes last, since recomputation stops as soon as it has the last product's inputs.
    return multiply(low_rank, lora_b) + multiply(rows, weight)


def _run_experts(experts: Any, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    multiply = partial(grouped_linear, ends)
    gate, up = _project(experts, "gate_up_proj", rows, multiply).chunk(2, dim=1)
    # The routing weights go in before the last matrix, so that no gradient needs its output.
    weighted = experts.act_fn(gate) * up * weights[:, None]
    return _project(experts, "down_proj", weighted, multiply)


def mix_experts(block: Any, dispatch: Dispatch, hidden: Tensor) -> Tensor:
    """Returns what the stock block gives for [1, tokens, hidden]."""
    hidden = hidden.squeeze(0)
    shared = None
    if hasattr(block, "shared_expert"):
        shared = block.shared_expert_gate(hidden).sigmoid() * block.shared_expert(hidden)

    router = block.gate
    probabilities = _project(router, "weight", hidden, linear).softmax(1, dtype=torch.float32)
    weights = probabilities.gather(1, dispatch.choose(probabilities, router.top_k))
    if getattr(router, "norm_topk_prob", True):
        weights = weights / weights.sum(1, keepdim=True)

    out = dispatch.run(partial(_run_experts, block.experts), hidden, weights.to(hidden.dtype))
    if shared is not None:
        out = out + shared
    return out[None]
