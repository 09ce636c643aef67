"""A mixture of experts in the place of a layer's MLP. The stock block holds the weights, and a dispatch the tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, grouped_mm, linear, pad

from mmsp_models.errors import ModelError

ALIGNMENT = 8  # A grouped matmul takes only rows of a multiple of 16 bytes.

# From rows that are sorted by expert, each row's routing weight, and where each expert's rows end.
RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]


class Dispatch(Protocol):
    """Given by the trainer for one tile of one layer. It alone knows which rank holds an expert."""

    @property
    def tokens(self) -> int: ...

    def choose(self, probabilities: Tensor, top_k: int) -> Tensor:
        """[tokens, top_k]. A tile that is recomputed gets its first choice again."""

    def run(self, experts: RunExperts, hidden: Tensor, weights: Tensor) -> Tensor:
        """[tokens, hidden]: the sum of the chosen experts' outputs."""


def is_experts(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts")


def prepare_experts(experts: Any) -> None:
    """The module's `forward` then only calls its argument. So an engine gathers the weights once for all tiles."""
    widths = experts.hidden_dim, experts.intermediate_dim
    if any(width % ALIGNMENT for width in widths):
        raise ModelError(f"hidden_size and moe_intermediate_size are {widths}, and must be multiples of {ALIGNMENT}.")
    experts.forward = lambda hidden, run: run(hidden)


def grouped_linear(ends: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """`weight` is [experts, out, in]. With no rows it still gets its zero gradient."""
    return grouped_mm(rows, weight.mT, offs=ends) if len(rows) else linear(rows, weight[0])


def _adapted(module: Any, name: str, rows: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """LoRA's two matrices act on the rows, so no expert is ever rebuilt."""
    weight = getattr(module, name)
    if name not in getattr(module, "lora_scales", ()):
        return multiply(rows, weight)
    a, b = module.lora_A["default"][name], module.lora_B["default"][name]
    if extra := -b.size(-1) % ALIGNMENT:
        a, b = pad(a, (0, 0, 0, extra)), pad(b, (0, extra))
    narrow = multiply(dropout(rows, module.lora_dropout, module.training), a) * module.lora_scales[name]
    # The large product comes last, since recomputation stops as soon as it has the last product's inputs.
    return multiply(narrow, b) + multiply(rows, weight)


def _run_experts(experts: Any, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """The routing weights go in before the last matrix, so that no gradient needs its output."""
    multiply = partial(grouped_linear, ends)
    gate, up = _adapted(experts, "gate_up_proj", rows, multiply).chunk(2, dim=1)
    return _adapted(experts, "down_proj", experts.act_fn(gate) * up * weights[:, None], multiply)


def mix_experts(block: Any, dispatch: Dispatch, hidden: Tensor) -> Tensor:
    """What the stock block gives for [1, tokens, hidden]."""
    hidden, router, shared = hidden.squeeze(0), block.gate, None
    if hasattr(block, "shared_expert"):
        shared = block.shared_expert_gate(hidden).sigmoid() * block.shared_expert(hidden)
    probabilities = _adapted(router, "weight", hidden, linear).softmax(1, dtype=torch.float32)
    weights = probabilities.gather(1, dispatch.choose(probabilities, router.top_k))
    if getattr(router, "norm_topk_prob", True):
        weights = weights / weights.sum(1, keepdim=True)
    routed = dispatch.run(partial(_run_experts, block.experts), hidden, weights.to(hidden.dtype))
    return (routed if shared is None else routed + shared)[None]
