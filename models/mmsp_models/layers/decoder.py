"""Calls a stock layer's own parts, in its own order, with less work and memory. Tensors keep their names."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from mmsp_models.errors import ModelError
from mmsp_models.layers.fp32_sums import summing_in_fp32
from mmsp_models.layers.operators import rotate

# Values in a tile's widest activation: what stays in a CPU's cache, and what keeps a GPU busy.
_TILE_VALUES = {"cpu": 2**21, "gpu": 2**28}

# What a stock attention module would hand to its attention function, beyond q, k, v and their scale.
_ATTENTION_OPTIONS = ("sliding_window", "attn_logit_softcapping", "softcap", "sinks")

# A sharded engine may have freed a frozen weight again by the time that its shape would be compared.
recomputed = partial(checkpoint, use_reentrant=False, determinism_check="none")


def tile_rows(width: int, on_cpu: bool) -> int:
    return max(1, _TILE_VALUES["cpu" if on_cpu else "gpu"] // width)


def _joined(tiles: Sequence[Tensor], dim: int) -> Tensor:
    return tiles[0] if len(tiles) == 1 else torch.cat(list(tiles), dim)


class DecoderLayer(nn.Module):
    """With `recompute`, only its input is kept for the backward pass, and all but attention runs in tiles of tokens.

    The last layer takes `kept_rows`, and gives only those: nothing reads the others.
    """

    def __init__(self, stock: Any, recompute: bool, last: bool) -> None:
        super().__init__()
        for option in _ATTENTION_OPTIONS:
            if getattr(stock.self_attn, option, None) is not None:
                raise ModelError(f"The model's attention has {option} set, which mmsp's attention does not compute.")
        self.self_attn, self.mlp = stock.self_attn, stock.mlp
        self.input_layernorm, self.post_attention_layernorm = stock.input_layernorm, stock.post_attention_layernorm
        self._recompute, self._last, self._width = recompute, last, stock.mlp.intermediate_size
        self.rotate = rotate

    def forward(
        self,
        hidden: Tensor,
        *,
        position_embeddings: Sequence[Tensor],
        attend: Any,
        kept_rows: Tensor | None,
        after_layer: Callable[[int, Tensor], Tensor] | None = None,
        **_: Any,
    ) -> Tensor:
        rows = kept_rows if self._last else None
        run = partial(self._run, position_embeddings, attend if rows is None else attend.scored_only, rows, count())
        if self._recompute and torch.is_grad_enabled():
            with saved_tensors_hooks(attend.stash.put, attend.stash.get):
                hidden = recomputed(run, hidden)
        else:
            hidden = run(hidden)
        return after_layer(self.self_attn.layer_idx, hidden) if after_layer else hidden

    def _run(
        self, rope: Sequence[Tensor], attend: Any, rows: Tensor | None, calls: Iterator[int], hidden: Tensor
    ) -> Tensor:
        keeps_all = torch.is_grad_enabled() and not self._recompute
        size = hidden.size(1) if keeps_all else tile_rows(self._width, hidden.is_cpu)
        before: Callable[..., Any] = self._before_attention
        after: Callable[..., Any] = self._after_attention
        if torch.is_grad_enabled() and self._recompute:
            if hidden.size(1) > size:
                attention_parts = [part for name, part in self.self_attn.named_children() if name != "o_proj"]
                before = partial(recomputed, summing_in_fp32(before, [self.input_layernorm, *attention_parts]))
                after = summing_in_fp32(after, [self.self_attn.o_proj, self.post_attention_layernorm, self.mlp])
            # Recomputing the layer only has to hand each tile its input: a tile recomputes itself when its turn comes.
            after = partial(recomputed, (lambda tile, _: tile.detach()) if next(calls) else after)
        tiles = hidden.split(size, dim=1)
        projected = map(before, tiles, *(table.split(size, dim=-2) for table in rope))
        q, k, v = (_joined(parts, dim=0) for parts in zip(*projected, strict=True))
        attended = attend(q, k, v, self.self_attn.scaling, self.self_attn).flatten(1)[None]
        del q, k, v
        if rows is not None:
            tiles, attended = hidden[:, rows].split(size, dim=1), attended[:, rows]
        return _joined(list(map(after, tiles, attended.split(size, dim=1))), dim=1)

    def _before_attention(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        """q, k and v as [tokens, heads, head size]."""
        attention, hidden = self.self_attn, self.input_layernorm(hidden).squeeze(0)
        q, k, v = (
            projection(hidden).unflatten(1, (-1, attention.head_dim))
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        if hasattr(attention, "q_norm"):
            q, k = attention.q_norm(q), attention.k_norm(k)
        return self.rotate(q, cos[0], sin[0]), self.rotate(k, cos[0], sin[0]), v

    def _after_attention(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + self.self_attn.o_proj(attended)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class TowerBlock(nn.Module):
    """A tower's block that keeps only its input for the backward pass."""

    def __init__(self, stock: Any, recompute: bool) -> None:
        super().__init__()
        self.norm1, self.norm2, self.attn, self.mlp = stock.norm1, stock.norm2, stock.attn, stock.mlp
        self._recompute, self.rotate = recompute, rotate

    def forward(
        self, hidden: Tensor, *, cu_seqlens: Tensor, position_embeddings: Sequence[Tensor], attend: Any, **_: Any
    ) -> Tensor:
        """`cu_seqlens` are the bounds of the windows, on the host."""
        cos, sin = position_embeddings
        run = partial(self._run, partial(attend, bounds=cu_seqlens), cos, sin)
        return recomputed(run, hidden) if self._recompute and torch.is_grad_enabled() else run(hidden)

    def _run(self, attend: Any, cos: Tensor, sin: Tensor, hidden: Tensor) -> Tensor:
        attention = self.attn
        q, k, v = attention.qkv(self.norm1(hidden)).unflatten(1, (3, attention.num_heads, -1)).unbind(1)
        q, k = (self.rotate(tensor, cos.float(), sin.float()) for tensor in (q, k))
        hidden = hidden + attention.proj(attend(q, k, v, attention.scaling, attention).flatten(1))
        return hidden + self.mlp(self.norm2(hidden))


class PatchProjection(nn.Module):
    """The tower's Conv3d, whose kernel is one whole patch, as the matmul that it equals. That is faster everywhere."""

    def __init__(self, stock: nn.Conv3d) -> None:
        super().__init__()
        self.weight, self.bias = stock.weight, stock.bias

    def forward(self, patches: Tensor) -> Tensor:
        return nn.functional.linear(patches.flatten(1), self.weight.flatten(1), self.bias)
