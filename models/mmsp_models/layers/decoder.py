"""A decoder layer: token-local work, a mixer that looks across tokens, and token-local work again."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import call
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from mmsp_models.layers.experts import Dispatch, mix_experts, prepare_experts
from mmsp_models.layers.fp32_sums import has_half_weights, summing_in_fp32
from mmsp_models.layers.products import Products, prepare_products
from mmsp_models.layers.recomputing import LayerInputs, recomputed
from mmsp_models.layers.tensor_group import TensorGroup
from mmsp_models.sizes import DeltaHeads, IndexHeads, Recomputation, SaveLevel, tile_rows

_Work = Callable[..., Any]  # On one tile.


def _joined(tiles: Sequence[Tensor], dim: int) -> Tensor:
    return tiles[0] if len(tiles) == 1 else torch.cat(list(tiles), dim)


def _from_first_to_last(rows: Sequence[int], start: int, size: int) -> slice:
    """The part of a tile that holds its share of `rows`, which ascend."""
    first, stop = bisect_left(rows, start), bisect_left(rows, start + size)
    return slice(rows[first] - start, rows[stop - 1] + 1 - start) if first < stop else slice(0, 0)


class NgramWindow(NamedTuple):
    tokens: int  # The earlier tokens that a convolution reads,
    ids: int  # and the earlier ids that each of those needs for its n-grams.
    tile: int  # The most tokens in a tile.


class LookbackTile(NamedTuple):
    lengths: list[int]  # Of its pieces, each of which is contiguous in its sample.
    embeddings: Callable[[], Tensor]  # Of each piece's halo, and then of its own tokens.


class Mixers(Protocol):
    """Given by the trainer for one micro-batch. They alone know that other ranks hold the other tokens."""

    @property
    def stash(self) -> Any:
        """Its `put` and `get` keep a tensor from the forward to the backward pass."""

    @property
    def scored_rows(self) -> Sequence[int]:
        """Among the rank's tokens, ascending, and on the host."""

    def attention(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, scale: float, scored_only: bool, window: int | None
    ) -> Tensor:
        """Causal softmax attention. With `scored_only`, only the outputs of scored tokens need be right."""

    def indexed_attention(
        self,
        layer: Hashable,
        tensors: Sequence[Tensor],
        scale: float,
        scored_only: bool,
        index: IndexHeads,
        block_keys: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """The same over selected blocks, from q, k, v and the indexer's queries and keys."""

    def lookback(
        self, layer: Hashable, hidden: Tensor, reach: NgramWindow, look_up: Callable[[list[Tensor]], Tensor]
    ) -> tuple[Tensor, list[LookbackTile]]:
        """The hidden states of the tokens before each piece of each tile, and those tiles."""

    def delta_rule(
        self, layer: Hashable, heads: DeltaHeads, convolve: Callable[..., Tensor], *tensors: Tensor
    ) -> Tensor:
        """[tokens, value heads, value size], from `DeltaRuleLayer.before`'s results and the convolution's weight."""

    def expert_tiles(self, layer: int, tokens: int, size: float, scored_rows: Tensor | None) -> Sequence[Dispatch]:
        """Tiles of at most `size` that hold `tokens` in order: all of the rank's, or else its `scored_rows`."""


@dataclass
class _Pass:
    """One call of a layer, and what its recomputation shares with it."""

    rope: Sequence[Tensor]
    mixers: Mixers
    rows: Tensor | None  # The only ones that go on after the mixer.
    kept: SaveLevel
    keeps_projections: bool
    calls: int = 0
    projections: Sequence[Products] = ()


class DecoderLayer(nn.Module, ABC):
    """With `recompute`, its token-local work runs in tiles of tokens, and `recomputation` says what it keeps of that.

    The last layer takes `output_rows`, and gives only those: nothing reads the others. With `every_row` it still
    computes all.
    """

    input_layernorm: nn.Module
    post_attention_layernorm: nn.Module
    mlp: Any
    tensor_group = TensorGroup()

    def __init__(self, stock: Any, number: int, recompute: bool, is_last: bool) -> None:
        super().__init__()
        for name, part in stock.named_children():
            self.add_module(name, part)
        prepare_products(self)
        self._number, self._recompute, self._is_last = number, recompute, is_last
        self.has_experts = hasattr(self.mlp, "experts")
        if self.has_experts:
            prepare_experts(experts := self.mlp.experts)
            self.tile_width = self.mlp.gate.top_k * max(experts.hidden_dim, 2 * experts.intermediate_dim)
        else:
            self.tile_width = self.mlp.intermediate_size

    @abstractmethod
    def before(self, hidden: Tensor, cos: Tensor, sin: Tensor, queried: slice) -> tuple[Tensor, ...]:
        """From a tile, [1, tokens, hidden], and its rope tables to the mixer's inputs, each [tokens, ...].

        The mixer's results are read only at the `queried` rows.
        """

    @abstractmethod
    def mix(self, mixers: Mixers, scored_only: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        """On all of the rank's tokens. The results are [tokens, ...] too."""

    @abstractmethod
    def project(self, mixer_input: Callable[[], Tensor], *mixed: Tensor) -> Tensor:
        """From a tile of the mixer's results to what they add to the hidden states."""

    def entering(self, mixers: Mixers, hidden: Tensor, recomputes: bool) -> Tensor:
        """What happens to all of the rank's hidden states before anything else."""
        return hidden

    def mixer_input(self, hidden: Tensor) -> Tensor:
        return self.input_layernorm(hidden)

    def after(self, mlp: Callable[[Tensor], Tensor], hidden: Tensor, *mixed: Tensor) -> Tensor:
        hidden = hidden + self.tensor_group.sum(self.project(partial(self.mixer_input, hidden), *mixed))
        return hidden + self.tensor_group.sum(mlp(self.post_attention_layernorm(hidden)))

    def forward(
        self,
        hidden: Tensor,
        *,
        position_embeddings: Sequence[Tensor],
        mixers: Mixers,
        output_rows: Tensor | None,
        every_row: bool = False,
        after_layer: Callable[[int, Tensor], Tensor] | None = None,
        recomputation: Recomputation = Recomputation(),  # noqa: B008
        inputs: LayerInputs | None = None,
        **_: Any,
    ) -> Tensor:
        output_rows = output_rows if self._is_last else None
        kept = recomputation.of_layer(self._number) if self._recompute and torch.is_grad_enabled() else SaveLevel.ALL
        own = _Pass(position_embeddings, mixers, None if every_row else output_rows, kept, recomputation.projections)
        run = partial(self._run, own)
        if kept is SaveLevel.LEAST:
            given = {"position_embeddings": position_embeddings, "mixers": mixers, "after_layer": after_layer}
            again = partial(self, output_rows=None, **given)
            run = partial((inputs or LayerInputs(mixers.stash)).recomputed, self._number, run, again)
        hidden = self.mlp.experts(hidden, run) if self.has_experts else run(hidden)
        hidden = hidden[:, output_rows] if every_row and output_rows is not None else hidden
        return after_layer(self._number, hidden) if after_layer else hidden

    def _run(self, own: _Pass, hidden: Tensor) -> Tensor:
        mixers, rows, own.calls = own.mixers, own.rows, own.calls + 1
        is_tiled = self._recompute or not torch.is_grad_enabled()
        size = tile_rows(self.tile_width, hidden.is_cpu) if is_tiled else hidden.size(1)
        hidden = self.entering(mixers, hidden, self._recompute and torch.is_grad_enabled())
        tiles = hidden.split(size, dim=1), *(table.split(size, dim=-2) for table in own.rope)
        wanted = range(hidden.size(1)) if rows is None else mixers.scored_rows
        queried = (_from_first_to_last(wanted, start, size) for start in range(0, hidden.size(1), size))
        projected = map(call, self._befores(own, len(tiles[0])), *tiles, queried)
        mixed = self.mix(mixers, rows is not None, *(_joined(parts, dim=0) for parts in zip(*projected, strict=True)))
        if rows is not None:
            hidden, mixed = hidden[:, rows], tuple(tensor[rows] for tensor in mixed)
        mlps, lengths = self._mlp_tiles(mixers, hidden.size(1), size if is_tiled else math.inf, rows)
        tiles = hidden.split(lengths, dim=1), *(tensor.split(lengths) for tensor in mixed)
        return _joined(list(map(call, self._afters(own, len(lengths)), mlps, *tiles)), dim=1)

    def _befores(self, own: _Pass, tiles: int) -> list[_Work]:
        if own.kept is not SaveLevel.LEAST:
            return self._keeping(self.before, own.kept, tiles)
        if tiles == 1:
            return [self.before]
        # A tile runs in the forward pass, when the layer is recomputed, and for its own backward pass.
        work = summing_in_fp32(self.before, self)
        if not own.keeps_projections:
            return [partial(recomputed, work)] * tiles
        own.projections = own.projections or [Products(idle_calls=1) for _ in range(tiles)]
        return [partial(recomputed, partial(products.call, work)) for products in own.projections]

    def _afters(self, own: _Pass, tiles: int) -> list[_Work]:
        if own.kept is not SaveLevel.LEAST:
            return self._keeping(self.after, own.kept, tiles)
        work = summing_in_fp32(self.after, self) if tiles > 1 else self.after
        # Recomputing the layer only has to hand each tile its input: a tile recomputes itself when its turn comes.
        return [partial(recomputed, work if own.calls == 1 else lambda _, tile, *rest: tile.detach())] * tiles

    def _keeping(self, work: _Work, kept: SaveLevel, tiles: int) -> list[_Work]:
        """Tiles whose gradients must add up in fp32 keep only their matmuls' outputs, even if there is room for all."""
        sums = tiles > 1 and torch.is_grad_enabled() and has_half_weights(self)
        if kept is SaveLevel.ALL and not sums:
            return [work] * tiles
        work = summing_in_fp32(work, self) if sums else work
        return [partial(recomputed, partial(Products().call, work)) for _ in range(tiles)]

    def _mlp_tiles(self, mixers: Mixers, tokens: int, size: float, rows: Tensor | None) -> tuple[list[Any], list[int]]:
        """Each tile's MLP, and its length."""
        if self.has_experts:
            tiles = mixers.expert_tiles(self._number, tokens, size, rows)
            return [partial(mix_experts, self.mlp, tile) for tile in tiles], [tile.tokens for tile in tiles]
        step = int(min(size, max(1, tokens)))
        lengths = [min(step, tokens - start) for start in range(0, max(1, tokens), step)]
        return [self.mlp] * len(lengths), lengths
