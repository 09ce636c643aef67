"""Computes a layer's mixture of experts. The stock block holds the weights, and a dispatch moves the tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, grouped_mm, linear, pad

from mmsp_models.errors import ModelError
from mmsp_models.layers.products import shared_input

ALIGNMENT = 8  # A grouped matmul takes only rows of a multiple of 16 bytes.

_MOST_BATCHED_RANKS = 2048  # LoRA's ranks of all local experts together. Above this, one dense matmul costs too much.


class TokenCopies(Protocol):
    """Says which tokens are copied for which of a rank's experts. The copies are sorted by expert."""

    @property
    def ends(self) -> Tensor:
        """Where each expert's copies end."""

    def places(self) -> Tensor:
        """Returns each copy's place in a flattened table of [tokens, experts]."""

    def make(self, rows: Tensor) -> Tensor: ...

    def add_up(self, copies: Tensor) -> Tensor: ...


# Takes tokens, their copies and each copy's routing weight. Returns each token's weighted sum of outputs.
RunExperts = Callable[[Tensor, TokenCopies, Tensor], Tensor]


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
    activation = experts.config.hidden_act
    if activation != "silu":
        raise ModelError(f"The model's hidden_act is {activation}, and mmsp's experts need silu.")
    experts.forward = lambda hidden, run: run(hidden)


def grouped_linear(ends: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """Multiplies each expert's rows by its matrix. `weight` is [experts, out, in], and `ends` divide the rows."""
    if not len(rows):
        return linear(rows, weight[0])  # The weight must still get its zero gradient.
    return grouped_mm(rows, weight.mT, offs=ends)


def _has_lora(module: Any, name: str) -> bool:
    return name in getattr(module, "lora_scales", ())


def _lora_matrices(module: Any, name: str) -> tuple[Tensor, Tensor]:
    """Returns A with LoRA's scale, and B. They act on the rows, so no expert is ever rebuilt."""
    lora_a = module.lora_A["default"][name] * module.lora_scales[name]
    lora_b = module.lora_B["default"][name]
    rank_padding = -lora_b.size(-1) % ALIGNMENT
    if rank_padding:
        return pad(lora_a, (0, 0, 0, rank_padding)), pad(lora_b, (0, rank_padding))
    return lora_a, lora_b


def _dropped(module: Any, rows: Tensor) -> Tensor:
    return dropout(rows, module.lora_dropout, module.training)


def _is_batched(lora_a: Tensor) -> bool:
    """Whether the narrow products on the tokens' side are one dense matmul for all experts, which needs no copies."""
    experts, rank, _ = lora_a.shape
    return experts * rank <= _MOST_BATCHED_RANKS


def _gate_and_up(experts: Any, hidden: Tensor, copies: TokenCopies) -> list[Tensor]:
    """Returns the first product of each copy, and then LoRA's update of it if there is one."""
    multiply = partial(grouped_linear, copies.ends)
    rows = copies.make(hidden)
    if not _has_lora(experts, "gate_up_proj"):
        return [multiply(rows, experts.gate_up_proj)]
    lora_a, lora_b = _lora_matrices(experts, "gate_up_proj")
    if _is_batched(lora_a):
        for_all_experts = linear(_dropped(experts, hidden), lora_a.flatten(0, 1))
        low_rank = for_all_experts.view(-1, lora_a.size(1)).index_select(0, copies.places())
    else:
        low_rank = multiply(_dropped(experts, rows), lora_a)
    return [multiply(rows, experts.gate_up_proj), multiply(low_rank, lora_b)]


def _run_experts(
    experts: Any, swiglu: Callable[..., Tensor], hidden: Tensor, copies: TokenCopies, weights: Tensor
) -> Tensor:
    multiply = partial(grouped_linear, copies.ends)
    gate_and_up, *updates = _gate_and_up(experts, hidden, copies)
    # The routing weights go in before the last matrix, so that no gradient needs its output.
    inner = swiglu(gate_and_up, weights[:, None], *updates)
    del gate_and_up, updates
    if not _has_lora(experts, "down_proj"):
        return copies.add_up(multiply(inner, experts.down_proj))

    # The large product comes last, since recomputation stops as soon as it has the last product's inputs.
    lora_a, lora_b = _lora_matrices(experts, "down_proj")
    low_rank = multiply(_dropped(experts, inner), lora_a)
    if not _is_batched(lora_a):
        return copies.add_up(multiply(low_rank, lora_b) + multiply(inner, experts.down_proj))
    expert_count, rank, _ = lora_a.shape
    by_expert = low_rank.new_zeros(len(hidden) * expert_count, rank).index_copy_(0, copies.places(), low_rank)
    update = by_expert.view(len(hidden), expert_count * rank) @ lora_b.mT.flatten(0, 1)
    return copies.add_up(multiply(inner, experts.down_proj)) + update


def _router_logits(router: Any, hidden: Tensor) -> Tensor:
    logits = linear(hidden, router.weight)
    if not _has_lora(router, "weight"):
        return logits
    lora_a, lora_b = _lora_matrices(router, "weight")
    return logits + linear(linear(_dropped(router, hidden), lora_a), lora_b)


def mix_experts(block: Any, swiglu: Callable[..., Tensor], dispatch: Dispatch, hidden: Tensor) -> Tensor:
    """Returns what the stock block gives for [1, tokens, hidden]."""
    hidden = shared_input(hidden.squeeze(0))
    shared = None
    if hasattr(block, "shared_expert"):
        shared = block.shared_expert_gate(hidden).sigmoid() * block.shared_expert(hidden)

    router = block.gate
    probabilities = _router_logits(router, hidden).softmax(1, dtype=torch.float32)
    weights = probabilities.gather(1, dispatch.choose(probabilities, router.top_k))
    if getattr(router, "norm_topk_prob", True):
        weights = weights / weights.sum(1, keepdim=True)

    out = dispatch.run(partial(_run_experts, block.experts, swiglu), hidden, weights.to(hidden.dtype))
    if shared is not None:
        out = out + shared
    return out[None]
