"""Defines the kernels that take a mask, with which a new token attends to its answer's keys or to picked ones.

Tensors are [batch, heads, tokens, head size], and keys have as many heads as queries. The mask is a *bias* that is
added to the logits, in the queries' dtype. A kernel returns the output and the fp32 log-sum-exp.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from mmsp.attention.kernels.base import aten

MaskedKernel = Callable[[Tensor, Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]
MASKED = -1e30  # It is finite, since a query may see none of the keys at hand.
_BIAS_ALIGNMENT = 16


def make_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Turns whether each query sees each key, as [batch, queries, keys], into a bias for all heads."""
    batch, queries, keys = visible.shape
    aligned_keys = keys + -keys % _BIAS_ALIGNMENT  # The efficient kernel needs aligned rows.
    masked = max(MASKED, torch.finfo(dtype).min)
    bias = torch.full((batch, 1, queries, aligned_keys), masked, dtype=dtype, device=visible.device)
    return bias[..., :keys].masked_fill_(visible[:, None], 0)


def cpu_masked(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias, scale=scale)


def efficient_masked(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Calls torch's memory-efficient attention, which takes a bias in every dtype and on every GPU."""
    bias = bias.expand(-1, q.size(1), -1, -1)
    out, lse, _, _ = aten._scaled_dot_product_efficient_attention(
        q, k, v, attn_bias=bias, compute_log_sumexp=True, dropout_p=0.0, is_causal=False, scale=scale
    )
    return out, lse[..., : q.size(2)]


def plain_masked(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Computes by matmuls, on fp32 copies. It is the others' reference, and replaces one that fails the self-check."""
    logits = (q.float() * scale) @ k.float().mT + bias
    out = logits.softmax(3) @ v.float()
    return out.to(q.dtype), logits.logsumexp(3)
