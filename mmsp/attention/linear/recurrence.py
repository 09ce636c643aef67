"""One rank's part in a gated delta rule, forward and backward, one tile at a time.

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
from mmsp.sharding.paths import cut_into_tiles
from mmsp_models.sizes import DeltaHeads


class _Piece(NamedTuple):
    rows: slice
    span: Span
    before: Span | None  # The span's predecessor.
    is_first: bool  # In its span.
    is_last: bool


@dataclass(frozen=True)
class _Tile:
    pieces: list[_Piece]
    rows: slice
    halos: slice


class Arrived(NamedTuple):
    """All that a layer gets from other ranks. With it, the layer is recomputed with no traffic."""

    halo: Tensor
    states: dict[Span, Tensor]


def split_heads(mixed: Tensor, heads: DeltaHeads) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v as [tokens, heads, size], from the convolution's output."""
    q, k, v = mixed.split([heads.key_width, heads.key_width, heads.value_width], dim=1)
    return (
        q.unflatten(1, (heads.key_heads, -1)),
        k.unflatten(1, (heads.key_heads, -1)),
        v.unflatten(1, (heads.value_heads, -1)),
    )


class Recurrence:
    """Built once for a micro-batch, and used by every layer."""

    def __init__(self, group: Group, heads: DeltaHeads, relayed: Group | None = None) -> None:
        """`relayed` is the group with further spans, which are not computed but get the state before them."""
        self._kernel, self._heads = group.delta_kernel, heads
        self._relay = Relay(relayed or group, (heads.value_heads, heads.key_size, heads.value_size))
        by_rank = [cut_into_tiles(spans, heads.tile_rows(group.world.device.type == "cpu")) for spans in group.layout]
        pieces = tuple(tuple(piece for tile in tiles for piece, _ in tile) for tiles in by_rank)
        self._halo = Halo(replace(group, layout=pieces), heads.convolution_width - 1)
        self._tiles: list[_Tile] = []
        row = number = 0
        for tile in by_rank[group.place]:
            first_row, listed = row, []
            for (_, start, stop), span in tile:
                rows, row = slice(row, row + stop - start), row + stop - start
                listed.append(
                    _Piece(rows, span, self._relay.predecessors[span], start == span.start, stop == span.stop)
                )
            self._tiles.append(_Tile(listed, slice(first_row, row), slice(number, number := number + len(tile))))
        self._continued = [piece for tile in self._tiles for piece in tile.pieces if piece.before]
        self._mapped = [span for span in self._relay.followed if self._relay.predecessors[span]]

    def _run(self, tile: _Tile, convolve: Any, tensors: Sequence[Tensor], states: Tensor) -> tuple[Tensor, Tensor]:
        """`tensors` are the tile's own. The values get zero columns if `states` are wider than they are."""
        (qkv, g, beta, halo, weight), heads = tensors, self._heads
        lengths = [piece.rows.stop - piece.rows.start for piece in tile.pieces]
        mixed = convolve(
            torch.cat([part for pair in zip(halo, qkv.split(lengths), strict=True) for part in pair]), weight
        )
        if lengths[1:]:  # The rows between two pieces are of no token.
            mixed = torch.cat(mixed.split([n for length in lengths for n in (length, halo.size(1))][:-1])[::2])
        q, k, v = split_heads(mixed, heads)
        v = pad(v, (0, extra)) if (extra := states.size(3) - heads.value_size) else v
        return self._kernel(q, k, v, g, beta, states, lengths)

    def forward(
        self, convolve: Any, qkv: Tensor, g: Tensor, beta: Tensor, weight: Tensor, arrived: Arrived | None
    ) -> tuple[Tensor, Arrived, list[Tensor]]:
        """The output, what arrived, and what `backward` needs beside the inputs."""
        count, key_size, size = self._heads.value_heads, self._heads.key_size, self._heads.value_size
        halo = arrived.halo if arrived else self._halo.fetch(qkv)
        out = qkv.new_empty(len(qkv), count, size)
        reads = qkv.new_empty(len(qkv) if self._continued else 0, count, key_size)  # Of the state before a span.
        blank = pad(g.new_ones(count, key_size, dtype=torch.float32).diag_embed(), (size, 0))
        entering, ends, followed = [blank], {}, set(self._relay.followed)
        for tile in self._tiles:
            width = size + key_size * any(piece.before for piece in tile.pieces)
            states = blank[..., :width].repeat(len(tile.pieces), 1, 1, 1)
            if not tile.pieces[0].is_first:
                states[0, ..., : entering[-1].size(2)] = entering[-1][..., :width]
            tensors = qkv[tile.rows], g[tile.rows], beta[tile.rows], halo[tile.halos], weight
            result, last_states = self._run(tile, convolve, tensors, states)
            out[tile.rows] = result[..., :size]
            if width > size:
                reads[tile.rows] = result[..., size:]
            for piece, state in zip(tile.pieces, last_states, strict=True):
                if piece.is_last and piece.span in followed:
                    ends[piece.span] = state.clone()
            entering.append(blank if tile.pieces[-1].is_last else last_states[-1].clone())

        maps = {span: ends[span][..., size:] for span in self._mapped}
        offsets = {span: state[..., :size] for span, state in ends.items()}
        known = arrived.states if arrived else self._relay.forward(offsets, maps)
        for rows, _, before, _, _ in self._continued:
            assert before
            out[rows] += (reads[rows].float().transpose(0, 1) @ known[before]).transpose(0, 1)
        first_states = []
        for tile, state in zip(self._tiles, entering, strict=False):
            if not (piece := tile.pieces[0]).is_first:
                own = state[..., :size]
                first_states.append(torch.baddbmm(own, state[..., size:], known[piece.before]) if piece.before else own)
        saved = [halo, reads, *(known[span] for span in self._relay.known), *maps.values(), *first_states]
        return out, Arrived(halo, known), saved

    def backward(self, convolve: Any, grad: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]) -> list[Tensor]:
        """The gradients of `inputs`, which are qkv, g, beta and the convolution's weight."""
        (qkv, g, beta, weight), (halo, reads, *rest), heads = inputs, saved, self._heads
        states = iter(rest)
        known, maps = (dict(zip(spans, states, strict=False)) for spans in (self._relay.known, self._mapped))
        first_states = list(states)
        zero = g.new_zeros(heads.value_heads, heads.key_size, heads.value_size, dtype=torch.float32)
        state_grads = {span: zero.clone() for span in known}
        for rows, _, before, _, _ in self._continued:
            assert before
            state_grads[before].baddbmm_(reads[rows].float().permute(1, 2, 0), grad[rows].float().transpose(0, 1))
        self._relay.backward(state_grads, maps)

        grads = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for tensor in (qkv, g, beta, halo)]
        weight_grad, carried = torch.zeros_like(weight, dtype=torch.float32), zero
        for tile in reversed(self._tiles):
            starts = [
                (known[p.before] if p.before else zero) if p.is_first else first_states.pop() for p in tile.pieces
            ]
            end_grads = [state_grads.get(piece.span, zero) if piece.is_last else carried for piece in tile.pieces]
            tensors = qkv[tile.rows], g[tile.rows], beta[tile.rows], halo[tile.halos], weight.float()
            leaves = [tensor.detach().requires_grad_() for tensor in (*tensors, torch.stack(starts))]
            with torch.enable_grad():
                results = self._run(tile, convolve, leaves[:-1], leaves[-1])
            *own, weight_term, start_grads = torch.autograd.grad(
                results, leaves, (grad[tile.rows], torch.stack(end_grads))
            )
            for whole, rows, part in zip(grads, (tile.rows, tile.rows, tile.rows, tile.halos), own, strict=True):
                whole[rows] = part
            weight_grad, carried = weight_grad + weight_term, start_grads[0]
        self._halo.return_gradients(grads[3], grads[0])
        return [*grads[:3], weight_grad.to(weight.dtype)]
