"""Calls a stock layer's own parts, in its own order, with less work and memory. Tensors keep their names."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

# Values in a tile's widest activation: what stays in a CPU's cache, and what keeps a GPU busy.
_TILE_VALUES = {"cpu": 2**21, "cuda": 2**28}

# A sharded engine may have freed a frozen weight again by the time that its shape would be compared.
recomputed = partial(checkpoint, use_reentrant=False, determinism_check="none")


def tile_rows(width: int, device: torch.device) -> int:
    return max(1, _TILE_VALUES[device.type] // width)


class DecoderLayer(nn.Module):
    """With `recompute`, only its input is kept for the backward pass, and its MLP runs in tiles along the sequence.

    The last layer takes `kept_rows`, and gives only those: nothing reads the others.
    """

    def __init__(self, stock: Any, recompute: bool, last: bool) -> None:
        super().__init__()
        self.self_attn, self.mlp = stock.self_attn, stock.mlp
        self.input_layernorm, self.post_attention_layernorm = stock.input_layernorm, stock.post_attention_layernorm
        self._recompute, self._last, self._width = recompute, last, stock.mlp.intermediate_size

    def forward(
        self, hidden: Tensor, *, position_embeddings: Any, attend: Any, kept_rows: Tensor | None, **_: Any
    ) -> Tensor:
        rows = kept_rows if self._last else None
        if rows is not None:
            attend = attend.scored_only
        attention = partial(self.self_attn, position_embeddings=position_embeddings, attention_mask=None, attend=attend)
        run = partial(self._run, attention, rows, count())
        if not (self._recompute and torch.is_grad_enabled()):
            return run(hidden)
        with saved_tensors_hooks(attend.stash.put, attend.stash.get):
            return recomputed(run, hidden)

    def _run(self, attention: Callable[..., Any], rows: Tensor | None, calls: Any, hidden: Tensor) -> Tensor:
        hidden = hidden + attention(hidden_states=self.input_layernorm(hidden))[0]
        if rows is not None:
            hidden = hidden[:, rows]
        feed_forward: Callable[[Tensor], Tensor] = self._feed_forward
        if torch.is_grad_enabled():
            if not self._recompute:
                return feed_forward(hidden)
            # Recomputing the layer only has to hand each tile its input: a tile recomputes itself when its turn comes.
            feed_forward = partial(recomputed, Tensor.detach if next(calls) else feed_forward)
        tiles = [feed_forward(tile) for tile in hidden.split(tile_rows(self._width, hidden.device), dim=1)]
        return tiles[0] if len(tiles) == 1 else torch.cat(tiles, dim=1)

    def _feed_forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class TowerBlock(nn.Module):
    """A tower's block that keeps only its input for the backward pass."""

    def __init__(self, stock: Any, recompute: bool) -> None:
        super().__init__()
        self.norm1, self.norm2, self.attn, self.mlp = stock.norm1, stock.norm2, stock.attn, stock.mlp
        self._recompute = recompute

    def forward(self, hidden: Tensor, **keywords: Any) -> Tensor:
        run = partial(self._run, keywords)
        return recomputed(run, hidden) if self._recompute and torch.is_grad_enabled() else run(hidden)

    def _run(self, keywords: dict[str, Any], hidden: Tensor) -> Tensor:
        hidden = hidden + self.attn(self.norm1(hidden), **keywords)
        return hidden + self.mlp(self.norm2(hidden))


class PatchProjection(nn.Module):
    """The tower's Conv3d, whose kernel is one whole patch, as the matmul that it equals. That is faster everywhere."""

    def __init__(self, stock: nn.Conv3d) -> None:
        super().__init__()
        self.weight, self.bias = stock.weight, stock.bias

    def forward(self, patches: Tensor) -> Tensor:
        return nn.functional.linear(patches.flatten(1), self.weight.flatten(1), self.bias)
