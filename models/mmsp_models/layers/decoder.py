"""Defines a decoder layer: token-local work, a mixer that looks across tokens, and token-local work again."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmsp_models.layers.compiling import Operator
from mmsp_models.layers.experts import mix_experts, prepare_experts
from mmsp_models.layers.fp32_sums import has_half_weights, summing_in_fp32
from mmsp_models.layers.mixers import Mixers
from mmsp_models.layers.operators import experts_swiglu, norm_constants, residual_norm
from mmsp_models.layers.products import Products, prepare_products, shared_input
from mmsp_models.layers.recomputing import LayerInputs, recomputed
from mmsp_models.layers.tensor_group import TensorGroup
from mmsp_models.sizes import Recomputation, SaveLevel, tile_rows

_TileFunction = Callable[..., Any]


def _tiles(tensor: Tensor, lengths: list[int], dim: int) -> Sequence[Tensor]:
    """A lone tile is the tensor itself, since the backward pass of any split copies the gradient."""
    return [tensor] if len(lengths) == 1 else tensor.split(lengths, dim)


def _tile_lengths(tokens: int, tile_size: float) -> list[int]:
    """There is one tile even without tokens."""
    if tokens <= tile_size:
        return [tokens]
    step = int(tile_size)
    return [min(step, tokens - start) for start in range(0, tokens, step)]


def _joined(tiles: Sequence[Tensor], dim: int) -> Tensor:
    return tiles[0] if len(tiles) == 1 else torch.cat(list(tiles), dim)


def _covering_slice(rows: Sequence[int], tile_start: int, tile_size: int) -> slice:
    """Returns the shortest slice of a tile that holds all of the ascending `rows` that fall into the tile."""
    first = bisect_left(rows, tile_start)
    stop = bisect_left(rows, tile_start + tile_size)
    if first == stop:
        return slice(0, 0)
    return slice(rows[first] - tile_start, rows[stop - 1] + 1 - tile_start)


def _skip_after(mlp: Any, hidden: Tensor, *mixed: Tensor) -> Tensor:
    """Stands in for `DecoderLayer.after` where only its inputs are needed."""
    return hidden.detach()


class Use(NamedTuple):
    """Says how a layer calls an operator, so that a self-check can call it alike."""

    operator: Operator
    rows: tuple[tuple[int, ...], ...]  # The shape of one token's row in each of the first arguments.
    weights: tuple[int, ...] = ()  # The size of each further argument.
    constants: tuple[tuple[str, Any], ...] = ()


@dataclass
class _LayerCall:
    """Holds one call of a layer, and what its recomputation shares with it."""

    rope: Sequence[Tensor]
    mixers: Mixers
    rows: Tensor | None  # If given, only these rows go on after the mixer.
    level: SaveLevel
    saves_projections: bool
    runs: int = 0  # The second run is the recomputation.
    projections: Sequence[Products] = ()  # Each tile's matmul outputs before the mixer.


class DecoderLayer(nn.Module, ABC):
    """Takes over the parts of a stock layer. With `recompute`, it runs their token-local work in tiles of tokens."""

    input_layernorm: nn.Module
    post_attention_layernorm: nn.Module
    mlp: Any
    tensor_group = TensorGroup()

    def __init__(self, stock: Any, number: int, recompute: bool, is_last: bool) -> None:
        super().__init__()
        for name, part in stock.named_children():
            self.add_module(name, part)
        prepare_products(self)
        self._number = number
        self._recompute = recompute
        self._is_last = is_last
        self.fused: set[Operator] = set()
        self.has_experts = hasattr(self.mlp, "experts")
        if self.has_experts:
            experts = self.mlp.experts
            prepare_experts(experts)
            self.tile_width = self.mlp.gate.top_k * max(experts.hidden_dim, 2 * experts.intermediate_dim)
        else:
            self.tile_width = self.mlp.intermediate_size

    @abstractmethod
    def before(self, hidden: Tensor, cos: Tensor, sin: Tensor, queried: slice) -> tuple[Tensor, ...]:
        """Returns the mixer's inputs, each [tokens, ...], for a tile of [1, tokens, hidden] and its rope tables.

        The mixer's results are read only at the `queried` rows.
        """

    @abstractmethod
    def mix(self, mixers: Mixers, scored_only: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Runs the mixer on all of the rank's tokens. Its results are [tokens, ...] too."""

    @abstractmethod
    def project(self, mixer_input: Callable[[], Tensor], *mixed: Tensor) -> Tensor:
        """Returns what a tile of the mixer's results adds to the hidden states."""

    def uses(self) -> dict[str, Use]:
        """Returns the operators that the layer itself may fuse, by the names that a user is told."""
        uses = {}
        norm: Any = getattr(self, "post_attention_layernorm", None)
        if type(norm).__name__.endswith("RMSNorm"):
            width = len(norm.weight)
            constants = tuple(norm_constants(norm).items())
            uses["residual RMSNorm"] = Use(residual_norm, ((width,), (width,)), (width,), constants)
        if self.has_experts:
            uses["experts' SwiGLU"] = Use(experts_swiglu, ((2 * self.mlp.experts.intermediate_dim,), (1,)))
        return uses

    def form_of(self, operator: Operator) -> Callable[..., Any]:
        """Returns the operator's fused form if the layer has been given that, and else its plain one."""
        return operator if operator in self.fused else operator.plain

    def entering(self, mixers: Mixers, hidden: Tensor, recomputes: bool) -> Tensor:
        """Lets a subclass change all of the rank's hidden states before anything else happens to them."""
        return hidden

    def mixer_input(self, hidden: Tensor) -> Tensor:
        return self.input_layernorm(hidden)

    def after(self, mlp: Callable[[Tensor], Tensor], hidden: Tensor, *mixed: Tensor) -> Tensor:
        """Returns the layer's output for one tile, from the tile's input and the mixer's results."""
        change = self.tensor_group.sum(self.project(partial(self.mixer_input, hidden), *mixed))
        norm: Any = self.post_attention_layernorm
        if residual_norm in self.fused:
            rows = residual_norm(hidden.squeeze(0), change.squeeze(0), norm.weight, **norm_constants(norm))
            hidden, mlp_input = (tensor[None] for tensor in rows)
        else:
            hidden = hidden + change
            mlp_input = norm(hidden)
        return hidden + self.tensor_group.sum(mlp(shared_input(mlp_input)))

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
        """Maps [1, tokens, hidden] to the same, and saves for the backward pass what `recomputation` says.

        The last layer returns only the `output_rows`, since nothing reads the others. With `every_row` it still
        computes them all.
        """
        if not self._is_last:
            output_rows = None
        recomputes = self._recompute and torch.is_grad_enabled()
        call = _LayerCall(
            rope=position_embeddings,
            mixers=mixers,
            rows=None if every_row else output_rows,
            level=recomputation.of_layer(self._number) if recomputes else SaveLevel.ALL,
            saves_projections=recomputation.projections,
        )
        run = partial(self._run, call)
        if call.level is SaveLevel.LEAST:
            call_module = partial(
                self, position_embeddings=position_embeddings, mixers=mixers, output_rows=None, after_layer=after_layer
            )
            inputs = inputs or LayerInputs(mixers.stash)
            run = partial(inputs.recomputed, self._number, run, call_module)

        # The experts' module only calls `run`. That makes an engine gather their weights once for all tiles.
        hidden = self.mlp.experts(hidden, run) if self.has_experts else run(hidden)
        if every_row and output_rows is not None:
            hidden = hidden[:, output_rows]
        return after_layer(self._number, hidden) if after_layer else hidden

    def _run(self, call: _LayerCall, hidden: Tensor) -> Tensor:
        call.runs += 1
        is_tiled = self._recompute or not torch.is_grad_enabled()
        tile_size = tile_rows(self.tile_width, hidden.is_cpu) if is_tiled else hidden.size(1)
        hidden = self.entering(call.mixers, hidden, recomputes=self._recompute and torch.is_grad_enabled())

        scored_only = call.rows is not None
        # The mixer's inputs get no name here, so that they are freed before the MLP runs.
        mixed = self.mix(call.mixers, scored_only, *self._run_before(call, hidden, tile_size))
        if scored_only:
            hidden = hidden[:, call.rows]
            mixed = tuple(tensor[call.rows] for tensor in mixed)
        return self._run_after(call, hidden, mixed, tile_size if is_tiled else math.inf)

    def _run_before(self, call: _LayerCall, hidden: Tensor, tile_size: int) -> list[Tensor]:
        """Runs `before` on each tile, and returns the mixer's inputs for all tokens."""
        lengths = _tile_lengths(hidden.size(1), tile_size)
        hidden_tiles = _tiles(hidden, lengths, dim=1)
        cos_tiles, sin_tiles = (_tiles(table, lengths, dim=-2) for table in call.rope)
        queried_rows = range(hidden.size(1)) if call.rows is None else call.mixers.scored_rows
        results = []
        for tile, before in enumerate(self._before_functions(call, len(hidden_tiles))):
            queried = _covering_slice(queried_rows, tile * tile_size, tile_size)
            results.append(before(hidden_tiles[tile], cos_tiles[tile], sin_tiles[tile], queried))
        return [_joined(tiles, dim=0) for tiles in zip(*results, strict=True)]

    def _run_after(self, call: _LayerCall, hidden: Tensor, mixed: Sequence[Tensor], tile_size: float) -> Tensor:
        """Runs `after` on each tile, and returns the layer's output for all tokens."""
        mlps, lengths = self._mlp_tiles(call, hidden.size(1), tile_size)
        hidden_tiles = _tiles(hidden, lengths, dim=1)
        mixed_tiles = [_tiles(tensor, lengths, dim=0) for tensor in mixed]
        outputs = []
        for tile, after in enumerate(self._after_functions(call, len(lengths))):
            tile_mixed = [tiles[tile] for tiles in mixed_tiles]
            outputs.append(after(mlps[tile], hidden_tiles[tile], *tile_mixed))
        return _joined(outputs, dim=1)

    def _before_functions(self, call: _LayerCall, tiles: int) -> list[_TileFunction]:
        """Returns `before` for each tile, wrapped so that it saves what the call's level allows."""
        if call.level is not SaveLevel.LEAST:
            return self._saving_matmuls(self.before, call.level, tiles)
        if tiles == 1:
            return [self.before]
        # A tile runs in the forward pass, when the layer is recomputed, and for its own backward pass.
        before = summing_in_fp32(self.before, self)
        if not call.saves_projections:
            return [partial(recomputed, before)] * tiles
        if not call.projections:
            call.projections = [Products(idle_calls=1) for _ in range(tiles)]
        return [partial(recomputed, partial(products.call, before)) for products in call.projections]

    def _after_functions(self, call: _LayerCall, tiles: int) -> list[_TileFunction]:
        """Returns `after` for each tile, wrapped so that it saves what the call's level allows."""
        if call.level is not SaveLevel.LEAST:
            return self._saving_matmuls(self.after, call.level, tiles)
        after = summing_in_fp32(self.after, self) if tiles > 1 else self.after
        if call.runs > 1:
            # Recomputing the layer only has to hand each tile its input: a tile recomputes itself when its turn comes.
            return [partial(recomputed, _skip_after)] * tiles
        return [partial(recomputed, after)] * tiles

    def _saving_matmuls(self, function: _TileFunction, level: SaveLevel, tiles: int) -> list[_TileFunction]:
        """Returns `function` for each tile, wrapped so that it saves at least its matmuls' outputs.

        Tiles whose gradients must add up in fp32 save only those, even if there is room for everything.
        """
        sums_in_fp32 = tiles > 1 and torch.is_grad_enabled() and has_half_weights(self)
        if sums_in_fp32:
            function = summing_in_fp32(function, self)
        elif level is SaveLevel.ALL:
            return [function] * tiles
        return [partial(recomputed, partial(Products().call, function)) for _ in range(tiles)]

    def _mlp_tiles(self, call: _LayerCall, tokens: int, tile_size: float) -> tuple[list[Any], list[int]]:
        """Returns each tile's MLP, and each tile's length."""
        if self.has_experts:
            dispatches = call.mixers.expert_tiles(self._number, tokens, tile_size, call.rows)
            mlps = [partial(mix_experts, self.mlp, self.form_of(experts_swiglu), dispatch) for dispatch in dispatches]
            return mlps, [dispatch.tokens for dispatch in dispatches]
        lengths = _tile_lengths(tokens, tile_size)
        return [self.mlp] * len(lengths), lengths
