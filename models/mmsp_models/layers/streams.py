"""Qwen4's layers. The hidden state is several residual streams side by side, and gates read from and write to them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from mmsp_models.layers.attention import GatedAttentionLayer
from mmsp_models.layers.decoder import DecoderLayer, LookbackTile, Mixers, NgramWindow
from mmsp_models.layers.delta_rule import DeltaRuleLayer
from mmsp_models.layers.fp32_sums import summing_in_fp32
from mmsp_models.layers.ngram_table import NgramTable
from mmsp_models.layers.operators import rotate
from mmsp_models.layers.recomputing import recomputed
from mmsp_models.sizes import IndexHeads, tile_rows


def norm_in_groups(size: int, epsilon: float, x: Tensor) -> Tensor:
    """In place of a stock norm's `_norm`, which fails on a rank that has no scored token."""
    return rms_norm(x.unflatten(-1, (-1, size)), [size], eps=epsilon).flatten(-2)


def _written(hidden: Tensor, change: Tensor, gates: Tensor) -> Tensor:
    return hidden + (change.unsqueeze(-2) * gates.unsqueeze(-1)).flatten(-2)


class _Streams(DecoderLayer):
    attn_hyper_connection: Any
    mlp_hyper_connection: Any

    def __init__(self, stock: Any, number: int, recompute: bool, is_last: bool) -> None:
        super().__init__(stock, number, recompute, is_last)
        # The gates' norms work in fp32.
        self.tile_width = max(self.tile_width, 2 * len(self.attn_hyper_connection.hc_norm.weight))

    def mixer_input(self, hidden: Tensor) -> Tensor:
        return self.attn_hyper_connection(hidden)[0]

    def after(self, mlp: Callable[[Tensor], Tensor], hidden: Tensor, *mixed: Tensor) -> Tensor:
        read, _, gates = self.attn_hyper_connection(hidden)
        hidden = _written(hidden, self.tensor_group.sum(self.project(lambda: read, *mixed)), gates)
        for_mlp, _, gates = self.mlp_hyper_connection(hidden)
        return _written(hidden, self.tensor_group.sum(mlp(for_mlp)), gates)


class IndexedLayer(_Streams, GatedAttentionLayer):
    """Each query attends to the blocks of tokens that a small frozen indexer scores highest."""

    def __init__(self, stock: Any, number: int, recompute: bool, is_last: bool) -> None:
        super().__init__(stock, number, recompute, is_last)
        own = self.self_attn.indexer
        self.index = IndexHeads(own.index_n_heads, own.index_head_dim, own.token_budget, own.compress_ratio)

    def before(self, hidden: Tensor, cos: Tensor, sin: Tensor, queried: slice) -> tuple[Tensor, ...]:
        """Attention's inputs, the indexer's queries, and its raw keys beside their rope tables."""
        tensors = self.project_inputs(hidden := self.mixer_input(hidden).squeeze(0), cos, sin, queried)
        with torch.no_grad():
            own = self.self_attn.indexer
            heads = own.index_qk_proj(hidden).unflatten(1, (-1, self.index.head_size))
            queries = rotate(own.q_layernorm(heads[:, :-1]), cos[0], sin[0])
            return *tensors, queries, torch.cat([heads[:, -1], cos[0], sin[0]], dim=1)

    def _block_keys(self, blocks: Tensor) -> Tensor:
        """From [blocks, tokens, raw key and rope tables]: their mean, turned as the block's first token is."""
        size = self.index.head_size
        keys = self.self_attn.indexer.k_layernorm(blocks[..., :size].float().mean(1).to(blocks.dtype))
        return rotate(keys[:, None], *blocks[:, 0, size:].chunk(2, dim=1)).squeeze(1)

    def mix(self, mixers: Mixers, scored_only: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        q, k, v, gate, *indexer = tensors
        options = self.self_attn.scaling, scored_only, self.index, self._block_keys
        return mixers.indexed_attention(self, (q, k, v, *indexer), *options), gate


class StreamsDeltaRuleLayer(_Streams, DeltaRuleLayer):
    """Some of these first add gated n-gram embeddings to the streams, through a dilated convolution."""

    ple: Any

    def __init__(self, stock: Any, number: int, recompute: bool, is_last: bool) -> None:
        super().__init__(stock, number, recompute, is_last)
        self.table: NgramTable | None = None
        if hasattr(self, "ple"):
            self.table = NgramTable(self.ple.ple_embedding)
            del self.ple.ple_embedding

    def entering(self, mixers: Mixers, hidden: Tensor, recomputes: bool) -> Tensor:
        if self.table is None:
            return hidden
        reach = NgramWindow(
            self.ple.short_conv_state_len, self.table.earlier_ids, tile_rows(self.tile_width, hidden.is_cpu)
        )
        halos, tiles = mixers.lookback(self, hidden := hidden.squeeze(0), reach, self.table.look_up)
        if not tiles:  # A filler token still has to pass the weights, and the halos' gradients have to return.
            halos = halos.sum(0, keepdim=True)
            tiles = [LookbackTile([1], partial(hidden.new_zeros, reach.tokens + 1, self.ple.value_proj.in_features))]
        run: Callable[..., Tensor] = self._with_ngrams
        if recomputes:
            run = partial(recomputed, summing_in_fp32(run, self.ple))
        parts = hidden.split([sum(tile.lengths) for tile in tiles]), halos.split([len(tile.lengths) for tile in tiles])
        return torch.cat(list(map(run, tiles, *parts)))[None]

    def _with_ngrams(self, tile: LookbackTile, hidden: Tensor, halos: Tensor) -> Tensor:
        """The halos' values are computed here again, from their hidden states."""
        own, margin, embeddings = self.ple, halos.size(1), tile.embeddings().to(hidden.dtype)
        rows = torch.cat([part for pair in zip(halos, hidden.split(tile.lengths), strict=True) for part in pair])
        match = (own.norm_key(own.key_proj(embeddings)) * own.norm_query(rows)).unflatten(1, (own.hc_count, -1))
        gate = match.sum(2, keepdim=True) / math.sqrt(own.hidden_size)
        gate = (gate.abs().clamp_min(1e-6).sqrt() * gate.sign()).sigmoid()
        values = (gate * own.value_proj(embeddings)[:, None]).flatten(1)
        normed, taps, step = own.norm_conv(values), own.conv1d.weight.flatten(1).T.float(), own.conv1d.dilation[0]
        terms = [normed[number * step :][: len(rows) - margin] * tap for number, tap in enumerate(taps)]
        change = values[margin:] + silu(sum(terms[1:], terms[0])).to(values.dtype)
        # The rows between two pieces are of no token.
        return hidden + torch.cat(change.split([n for length in tile.lengths for n in (length, margin)][:-1])[::2])
