"""Does one rank's part in a gated delta rule, forward and backward, one tile at a time.

A span's outputs and its last state are affine in the state before it. So a rank need not wait for that state: it runs
the span from [0 | I], with zeros appended to the values, and the extra columns say how the missing state would have
been read and carried. Then the true states are relayed, and the outputs corrected. The backward pass mirrors that.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mmsp.attention.linear.halo import Halo
from mmsp.attention.linear.relay import Relay
from mmsp.attention.modes.base import Group
from mmsp.sharding.layout import Span
from mmsp.sharding.paths import cut_into_tiles, piece_layout
from mmsp_models.layers.halos import with_halos, without_gaps
from mmsp_models.sizes import DeltaHeads


class _Piece(NamedTuple):
    """Describes the part of a span that lies in one tile."""

    rows: slice
    span: Span
    predecessor: Span | None  # The span before `span` on its path.
    starts_span: bool
    ends_span: bool


@dataclass(frozen=True)
class _Tile:
    pieces: list[_Piece]
    rows: slice  # Its rows among the rank's tokens.
    halos: slice  # Its pieces' rows among the rank's halos.


class _Inputs(NamedTuple):
    """Holds a layer's inputs, for all of the rank's tokens or for one tile."""

    qkv: Tensor
    g: Tensor
    beta: Tensor
    halo: Tensor
    weight: Tensor  # The convolution's weight.

    def of_tile(self, tile: _Tile) -> "_Inputs":
        return _Inputs(self.qkv[tile.rows], self.g[tile.rows], self.beta[tile.rows], self.halo[tile.halos], self.weight)


class _LocalResult(NamedTuple):
    """Holds what a rank computes before it knows any state from before its spans. States have their extra columns."""

    out: Tensor
    readouts: Tensor  # [tokens, heads, key size]: how each output would have read the state before its span.
    carried_states: list[Tensor]  # The state before each tile that begins inside a span.
    last_states: dict[Span, Tensor]  # The state after each span that others follow.


class Arrived(NamedTuple):
    """Holds all that a layer gets from other ranks. With it, the layer is recomputed with no traffic."""

    halo: Tensor
    states: dict[Span, Tensor]


def _factor(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Prepares a factor of a product with a state, in a run of that type. A state may be out of fp16's range."""
    return tensor.to(dtype if dtype == torch.bfloat16 else torch.float32)


def _make_tiles(spans: Sequence[Span], tile_rows: int, predecessors: dict[Span, Span | None]) -> list[_Tile]:
    tiles = []
    row = 0
    first_halo = 0
    for pieces_and_spans in cut_into_tiles(spans, tile_rows):
        first_row = row
        pieces = []
        for part, span in pieces_and_spans:
            piece = _Piece(
                rows=slice(row, row + part.length),
                span=span,
                predecessor=predecessors[span],
                starts_span=part.start == span.start,
                ends_span=part.stop == span.stop,
            )
            pieces.append(piece)
            row += part.length
        tiles.append(_Tile(pieces, rows=slice(first_row, row), halos=slice(first_halo, first_halo + len(pieces))))
        first_halo += len(pieces)
    return tiles


class Recurrence:
    """Serves all linear attention layers in one micro-batch."""

    def __init__(self, group: Group, heads: DeltaHeads, relayed: Group | None = None) -> None:
        """`relayed` is the group with further spans, which are not computed but get the state before them."""
        self._kernel = group.delta_kernel
        self._heads = heads
        self._state_shape = heads.value_heads, heads.key_size, heads.value_size
        self._relay = Relay(relayed or group, self._state_shape)
        predecessors = self._relay.predecessors

        tile_rows = heads.tile_rows(on_cpu=group.world.device.type == "cpu")
        self._halo = Halo(replace(group, layout=piece_layout(group.layout, tile_rows)), heads.convolution_width - 1)
        self._tiles = _make_tiles(group.spans, tile_rows, predecessors)

        # The outputs at these rows depend on the state after that predecessor.
        self._dependent_rows: list[tuple[slice, Span]] = []
        for tile in self._tiles:
            self._dependent_rows += [(piece.rows, piece.predecessor) for piece in tile.pieces if piece.predecessor]
        # These spans carry a state from their predecessor to a successor.
        self._carrying_spans = [span for span in self._relay.followed if predecessors[span]]

    def _run_tile(self, tile: _Tile, convolve: Any, inputs: _Inputs, states: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the tile's output and its pieces' last states. Values get zero columns if `states` are wider."""
        lengths = [piece.rows.stop - piece.rows.start for piece in tile.pieces]
        extra_columns = states.size(3) - self._heads.value_size
        if len(lengths) == 1:
            q, k, v = convolve(inputs.qkv, inputs.halo.squeeze(0), inputs.weight, self._heads, extra_columns)
        else:
            halo_width = inputs.halo.size(1)
            joined = with_halos(inputs.halo, inputs.qkv, lengths)
            first_halo, rest = joined.split([halo_width, len(joined) - halo_width])
            convolved = convolve(rest, first_halo, inputs.weight, self._heads, extra_columns)
            q, k, v = (without_gaps(part, lengths, halo_width) for part in convolved)
        return self._kernel(q, k, v, inputs.g, inputs.beta, states, lengths)

    def forward(
        self, convolve: Any, qkv: Tensor, g: Tensor, beta: Tensor, weight: Tensor, arrived: Arrived | None
    ) -> tuple[Tensor, Arrived, list[Tensor]]:
        """Returns the output, what arrived from other ranks, and what `backward` needs beside the inputs."""
        value_size = self._heads.value_size
        halo = arrived.halo if arrived else self._halo.fetch(qkv)
        out, readouts, carried_states, last_states = self._run_locally(convolve, _Inputs(qkv, g, beta, halo, weight))

        maps = {span: last_states[span][..., value_size:] for span in self._carrying_spans}
        offsets = {span: state[..., :value_size] for span, state in last_states.items()}
        states = arrived.states if arrived else self._relay.forward(offsets, maps)
        for rows, predecessor in self._dependent_rows:
            by_head = out[rows].transpose(0, 1)
            factors = [_factor(tensor, out.dtype) for tensor in (readouts[rows].transpose(0, 1), states[predecessor])]
            if out.dtype == torch.float16:
                by_head += torch.bmm(*factors)
            else:
                by_head.baddbmm_(*factors)

        # The backward pass starts each tile from its true state.
        continuing_pieces = [tile.pieces[0] for tile in self._tiles if not tile.pieces[0].starts_span]
        tile_states = []
        for piece, carried in zip(continuing_pieces, carried_states, strict=True):
            state = carried[..., :value_size]
            if piece.predecessor:
                state = torch.baddbmm(state, carried[..., value_size:], states[piece.predecessor])
            tile_states.append(state)

        span_states = [states[span] for span in self._relay.known]
        return out, Arrived(halo, states), [halo, readouts, *span_states, *maps.values(), *tile_states]

    def _run_locally(self, convolve: Any, inputs: _Inputs) -> _LocalResult:
        """Runs every span from the state [0 | I], or from zero in a tile where no span has a predecessor."""
        heads, key_size, value_size = self._state_shape
        tokens = len(inputs.qkv)
        out = inputs.qkv.new_empty(tokens, heads, value_size)
        readouts = inputs.qkv.new_empty(tokens if self._dependent_rows else 0, heads, key_size)
        initial_state = pad(inputs.g.new_ones(heads, key_size, dtype=torch.float32).diag_embed(), (value_size, 0))
        followed = set(self._relay.followed)
        carried_states: list[Tensor] = []
        last_states = {}

        for tile in self._tiles:
            has_extra_columns = any(piece.predecessor for piece in tile.pieces)
            width = value_size + key_size if has_extra_columns else value_size
            states = initial_state[..., :width].repeat(len(tile.pieces), 1, 1, 1)
            if not tile.pieces[0].starts_span:
                carried = carried_states[-1]  # The tile before may have been wider or narrower.
                states[0, ..., : carried.size(2)] = carried[..., :width]

            tile_out, states_after = self._run_tile(tile, convolve, inputs.of_tile(tile), states)
            out[tile.rows] = tile_out[..., :value_size]
            if has_extra_columns:
                readouts[tile.rows] = tile_out[..., value_size:]
            for piece, state in zip(tile.pieces, states_after, strict=True):
                if not piece.ends_span:
                    carried_states.append(state.clone())
                elif piece.span in followed:
                    last_states[piece.span] = state.clone()
        return _LocalResult(out, readouts, carried_states, last_states)

    def backward(self, convolve: Any, grad: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]) -> list[Tensor]:
        """Returns the gradients of `inputs`, which are qkv, g, beta and the convolution's weight."""
        qkv, g, beta, weight = inputs
        remaining = iter(saved)
        halo = next(remaining)
        readouts = next(remaining)
        span_states = {span: next(remaining) for span in self._relay.known}
        maps = {span: next(remaining) for span in self._carrying_spans}
        tile_states = list(remaining)

        zero_state = g.new_zeros(self._state_shape, dtype=torch.float32)
        state_grads = {span: zero_state.clone() for span in span_states}
        for rows, predecessor in self._dependent_rows:
            factors = readouts[rows].permute(1, 2, 0), grad[rows].transpose(0, 1)
            state_grads[predecessor] += torch.bmm(*(_factor(tensor, grad.dtype) for tensor in factors))
        self._relay.backward(state_grads, maps)

        def state_before(piece: _Piece) -> Tensor:
            if not piece.starts_span:
                return tile_states.pop()
            return span_states[piece.predecessor] if piece.predecessor else zero_state

        qkv_grad, g_grad, beta_grad, halo_grad = (
            torch.empty_like(tensor, memory_format=torch.contiguous_format) for tensor in (qkv, g, beta, halo)
        )
        weight_grad = torch.zeros_like(weight, dtype=torch.float32)
        carried_grad = zero_state  # The gradient of the state that a tile hands to the next.
        for tile in reversed(self._tiles):
            tile_grads, first_state_grads = self._backward_of_tile(
                tile,
                convolve,
                inputs=_Inputs(qkv, g, beta, halo, weight.float()).of_tile(tile),
                first_states=[state_before(piece) for piece in tile.pieces],
                out_grad=grad[tile.rows],
                last_state_grads=[
                    state_grads.get(piece.span, zero_state) if piece.ends_span else carried_grad
                    for piece in tile.pieces
                ],
            )
            qkv_grad[tile.rows] = tile_grads.qkv
            g_grad[tile.rows] = tile_grads.g
            beta_grad[tile.rows] = tile_grads.beta
            halo_grad[tile.halos] = tile_grads.halo
            weight_grad = weight_grad + tile_grads.weight
            carried_grad = first_state_grads[0]
        self._halo.return_gradients(halo_grad, qkv_grad)
        return [qkv_grad, g_grad, beta_grad, weight_grad.to(weight.dtype)]

    def _backward_of_tile(
        self,
        tile: _Tile,
        convolve: Any,
        inputs: _Inputs,
        first_states: list[Tensor],
        out_grad: Tensor,
        last_state_grads: list[Tensor],
    ) -> tuple[_Inputs, Tensor]:
        """Runs a tile again from its pieces' true first states. Returns the gradients of its inputs and of those."""
        inputs = _Inputs(*(tensor.detach().requires_grad_() for tensor in inputs))
        states = torch.stack(first_states).detach().requires_grad_()
        with torch.enable_grad():
            results = self._run_tile(tile, convolve, inputs, states)
        *input_grads, state_grads = torch.autograd.grad(
            results, (*inputs, states), grad_outputs=(out_grad, torch.stack(last_state_grads))
        )
        return _Inputs(*input_grads), state_grads
