"""Hands a stock model's attention to the function that travels with the call, as the keyword `attend`."""

from typing import Any, NoReturn

import torch
from transformers import AttentionInterface

# A vision tower passes all its windows in one call only if the name holds "flash".
_NAME = "mmsp_flash"


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None = None,
    *,
    attend: Any,
    scaling: float,
    cu_seq_lens_q: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """`attend(query, key, value, scale, layer, a tower's window bounds)` works on [tokens, heads, head size]."""
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return attend(query, key, value, scaling, module, cu_seq_lens_q).unsqueeze(0), None


AttentionInterface.register(_NAME, _attention)


def route_attention(model: torch.nn.Module) -> None:
    # Set on the built model: the constructors take any name with "flash" for one of their own and try to import it.
    for module in model.modules():
        if (config := getattr(module, "config", None)) is not None:
            config._attn_implementation = _NAME


class _Projected(Exception):
    """Carries the queries, keys and values out of a stock attention module, which has no other way to stop at them."""


def _stop_at_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any) -> NoReturn:
    raise _Projected(query, key, value)


def project(module: torch.nn.Module, hidden: torch.Tensor, rope: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """The part of a stock attention module before attention itself: its q, k and v, with their norms and rope."""
    try:
        module(hidden_states=hidden, position_embeddings=rope, attention_mask=None, attend=_stop_at_attention)
    except _Projected as projected:
        return projected.args
    raise AssertionError("route_attention was not called on this model")
