"""A decoder layer: token-local work, a mixer that looks across tokens, and token-local work again."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from mmsp_models.layers.fp32_sums import summing_in_fp32
from mmsp_models.sizes import DeltaHeads, tile_rows

# A sharded engine may have freed a frozen weight again by the time that its shape would be compared.
recomputed = partial(checkpoint, use_reentrant=False, determinism_check="none")


def _joined(tiles: Sequence[Tensor], dim: int) -> Tensor:
    return tiles[0] if len(tiles) == 1 else torch.cat(list(tiles), dim)


class Mixers(Protocol):
    """Given by the trainer for one micro-batch. They alone know that other ranks hold the other tokens."""

    @property
    def stash(self) -> Any:
        """Its `put` and `get` keep a tensor from the forward to the backward pass."""

    def attention(self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, scale: float, scored_only: bool) -> Tensor:
        """Causal softmax attention. With `scored_only`, only the outputs of scored tokens need be right."""

    def delta_rule(
        self, layer: Hashable, heads: DeltaHeads, convolve: Callable[..., Tensor], *tensors: Tensor
    ) -> Tensor:
        """[tokens, value heads, value size], from `DeltaRuleLayer.before`'s results and the convolution's weight."""


class DecoderLayer(nn.Module, ABC):
    """With `recompute`, only its input is kept for the backward pass, and the token-local work runs in tiles of tokens.

    The last layer takes `kept_rows`, and gives only those: nothing reads the others.
    """

    input_layernorm: nn.Module
    post_attention_layernorm: nn.Module
    mlp: Any

    def __init__(self, stock: Any, number: int, recompute: bool, is_last: bool) -> None:
        super().__init__()
        for name, part in stock.named_children():
            self.add_module(name, part)
        self._number, self._recompute, self._is_last = number, recompute, is_last

    @abstractmethod
    def before(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        """From a tile, [1, tokens, hidden], and its rope tables to the mixer's inputs, each [tokens, ...]."""

    @abstractmethod
    def mix(self, mixers: Mixers, scored_only: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        """On all of the rank's tokens. The results are [tokens, ...] too."""

    @abstractmethod
    def project(self, hidden: Tensor, *mixed: Tensor) -> Tensor:
        """From a tile of the mixer's results to what they add to the hidden states."""

    def after(self, hidden: Tensor, *mixed: Tensor) -> Tensor:
        hidden = hidden + self.project(hidden, *mixed)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))

    def forward(
        self,
        hidden: Tensor,
        *,
        position_embeddings: Sequence[Tensor],
        mixers: Mixers,
        kept_rows: Tensor | None,
        after_layer: Callable[[int, Tensor], Tensor] | None = None,
        **_: Any,
    ) -> Tensor:
        run = partial(self._run, position_embeddings, mixers, kept_rows if self._is_last else None, count())
        if self._recompute and torch.is_grad_enabled():
            with saved_tensors_hooks(mixers.stash.put, mixers.stash.get):
                hidden = recomputed(run, hidden)
        else:
            hidden = run(hidden)
        return after_layer(self._number, hidden) if after_layer else hidden

    def _run(
        self, rope: Sequence[Tensor], mixers: Mixers, rows: Tensor | None, calls: Iterator[int], hidden: Tensor
    ) -> Tensor:
        keeps_all = torch.is_grad_enabled() and not self._recompute
        size = hidden.size(1) if keeps_all else tile_rows(self.mlp.intermediate_size, hidden.is_cpu)
        before: Callable[..., Any] = self.before
        after: Callable[..., Any] = self.after
        if torch.is_grad_enabled() and self._recompute:
            if hidden.size(1) > size:
                before, after = partial(recomputed, summing_in_fp32(before, self)), summing_in_fp32(after, self)
            # Recomputing the layer only has to hand each tile its input: a tile recomputes itself when its turn comes.
            after = partial(recomputed, (lambda tile, *_: tile.detach()) if next(calls) else after)
        tiles = hidden.split(size, dim=1)
        projected = map(before, tiles, *(table.split(size, dim=-2) for table in rope))
        mixed = self.mix(mixers, rows is not None, *(_joined(parts, dim=0) for parts in zip(*projected, strict=True)))
        if rows is not None:
            tiles, mixed = hidden[:, rows].split(size, dim=1), tuple(tensor[rows] for tensor in mixed)
        return _joined(list(map(after, tiles, *(tensor.split(size) for tensor in mixed))), dim=1)
