"""Defines Qwen4's layers, whose hidden state is several residual streams side by side that gates read and write."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from mmsp_models.layers.attention import GatedAttentionLayer
from mmsp_models.layers.decoder import DecoderLayer, Use
from mmsp_models.layers.delta_rule import DeltaRuleLayer
from mmsp_models.layers.fp32_sums import summing_in_fp32
from mmsp_models.layers.halos import with_halos, without_gaps
from mmsp_models.layers.mixers import LookbackTile, Mixers, NgramWindow
from mmsp_models.layers.ngram_table import NgramTable
from mmsp_models.layers.operators import add_to_streams, mean_of_streams, rotate
from mmsp_models.layers.products import shared_input
from mmsp_models.layers.recomputing import recomputed
from mmsp_models.sizes import IndexHeads, tile_rows


def norm_in_groups(size: int, epsilon: float, x: Tensor) -> Tensor:
    """Takes the place of a stock norm's `_norm`, which fails on a rank that has no scored token."""
    return rms_norm(x.unflatten(-1, (-1, size)), [size], eps=epsilon).flatten(-2)


class _StreamsLayer(DecoderLayer):
    attn_hyper_connection: Any
    mlp_hyper_connection: Any

    def __init__(self, stock: Any, number: int, recompute: bool, is_last: bool) -> None:
        super().__init__(stock, number, recompute, is_last)
        # The gates' norms work in fp32.
        self.tile_width = max(self.tile_width, 2 * len(self.attn_hyper_connection.hc_norm.weight))

    def uses(self) -> dict[str, Use]:
        streams = self.attn_hyper_connection.hc_count
        one = (self.attn_hyper_connection.hidden_size,)
        all_ = (len(self.attn_hyper_connection.hc_norm.weight),)
        return super().uses() | {
            "reading the streams": Use(mean_of_streams, (all_, all_), constants=(("streams", streams),)),
            "writing the streams": Use(add_to_streams, (all_, one, (streams,))),
        }

    def _read(self, connection: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Returns what a stock gated residual reads from [tokens, streams * hidden], and the normed streams."""
        streams = connection.hc_count
        normed = shared_input(connection.hc_norm(hidden))
        gates = connection.input_mix_weight_up(silu(connection.input_mix_weight_down(normed) / streams))
        return self.form_of(mean_of_streams)(normed, gates, streams=streams)[None], normed

    def _around(self, connection: Any, block: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Adds to the streams what `block` makes of them."""
        block_input, normed = self._read(connection, hidden)
        gates = connection.block_inject_weight(normed)
        change = self.tensor_group.sum(block(block_input))
        return self.form_of(add_to_streams)(hidden, change.squeeze(0), gates)

    def mixer_input(self, hidden: Tensor) -> Tensor:
        return self._read(self.attn_hyper_connection, hidden.squeeze(0))[0]

    def after(self, mlp: Callable[[Tensor], Tensor], hidden: Tensor, *mixed: Tensor) -> Tensor:
        def project(mixer_input: Tensor) -> Tensor:
            return self.project(lambda: mixer_input, *mixed)

        hidden = self._around(self.attn_hyper_connection, project, hidden.squeeze(0))
        return self._around(self.mlp_hyper_connection, mlp, hidden)[None]


class IndexedLayer(_StreamsLayer, GatedAttentionLayer):
    """Lets each query attend to the blocks of tokens that a small frozen indexer scores highest."""

    def __init__(self, stock: Any, number: int, recompute: bool, is_last: bool) -> None:
        super().__init__(stock, number, recompute, is_last)
        indexer = self.self_attn.indexer
        self.index = IndexHeads(
            heads=indexer.index_n_heads,
            head_size=indexer.index_head_dim,
            budget=indexer.token_budget,
            block=indexer.compress_ratio,
        )

    def before(self, hidden: Tensor, cos: Tensor, sin: Tensor, queried: slice) -> tuple[Tensor, ...]:
        """Returns attention's inputs, the indexer's queries, and its raw keys side by side with their rope tables."""
        hidden = self.mixer_input(hidden).squeeze(0)
        attention_inputs = self.project_inputs(hidden, cos, sin, queried)
        with torch.no_grad():
            indexer = self.self_attn.indexer
            heads = indexer.index_qk_proj(hidden).unflatten(1, (-1, self.index.head_size))  # The last head is the key.
            index_queries = rotate(indexer.q_layernorm(heads[:, :-1]), cos[0], sin[0])
            index_keys = torch.cat([heads[:, -1], cos[0], sin[0]], dim=1)
        return *attention_inputs, index_queries, index_keys

    def _block_keys(self, blocks: Tensor) -> Tensor:
        """Returns each block's mean key, turned as its first token is, from [blocks, tokens, raw key and tables]."""
        size = self.index.head_size
        keys = self.self_attn.indexer.k_layernorm(blocks[..., :size].float().mean(1).to(blocks.dtype))
        cos, sin = blocks[:, 0, size:].chunk(2, dim=1)
        return rotate(keys[:, None], cos, sin).squeeze(1)

    def mix(self, mixers: Mixers, scored_only: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        q, k, v, gate, index_queries, index_keys = tensors
        out = mixers.indexed_attention(
            self,
            (q, k, v, index_queries, index_keys),
            scale=self.self_attn.scaling,
            scored_only=scored_only,
            index=self.index,
            block_keys=self._block_keys,
        )
        return out, gate


class StreamsDeltaRuleLayer(_StreamsLayer, DeltaRuleLayer):
    """Computes linear attention. Some of these layers first add gated n-gram embeddings to the streams."""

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
        window = NgramWindow(
            tokens=self.ple.short_conv_state_len,
            ids=self.table.earlier_ids,
            tile=tile_rows(self.tile_width, hidden.is_cpu),
        )
        hidden = hidden.squeeze(0)
        halos, tiles = mixers.lookback(self, hidden, window, self.table.look_up)
        if not tiles:
            # A filler token still has to pass the weights, and the halos' gradients have to return.
            halos = halos.sum(0, keepdim=True)
            zeros = partial(hidden.new_zeros, window.tokens + 1, self.ple.value_proj.in_features)
            tiles = [LookbackTile(lengths=[1], embeddings=zeros)]

        add_ngrams: Callable[..., Tensor] = self._add_ngrams
        if recomputes:
            add_ngrams = partial(recomputed, summing_in_fp32(add_ngrams, self.ple))
        hidden_tiles = hidden.split([sum(tile.lengths) for tile in tiles])
        halo_tiles = halos.split([len(tile.lengths) for tile in tiles])
        outputs = [add_ngrams(*arguments) for arguments in zip(tiles, hidden_tiles, halo_tiles, strict=True)]
        return torch.cat(outputs)[None]

    def _add_ngrams(self, tile: LookbackTile, hidden: Tensor, halos: Tensor) -> Tensor:
        """Adds the gated embeddings and their dilated convolution to one tile's hidden states.

        The convolution reads the halos' values too, which are computed here again from their hidden states.
        """
        ple = self.ple
        halo_width = halos.size(1)
        embeddings = tile.embeddings().to(hidden.dtype)
        rows = with_halos(halos, hidden, tile.lengths)

        # Each stream gets a gate from how well its hidden state matches the embedding's key.
        match = (ple.norm_key(ple.key_proj(embeddings)) * ple.norm_query(rows)).unflatten(1, (ple.hc_count, -1))
        score = match.sum(2, keepdim=True) / math.sqrt(ple.hidden_size)
        signed_root = score.abs().clamp_min(1e-6).sqrt() * score.sign()
        values = (signed_root.sigmoid() * ple.value_proj(embeddings)[:, None]).flatten(1)

        normed = ple.norm_conv(values)
        taps = ple.conv1d.weight.flatten(1).T.float()
        dilation = ple.conv1d.dilation[0]
        output_rows = len(rows) - halo_width
        terms = [normed[number * dilation :][:output_rows] * tap for number, tap in enumerate(taps)]
        change = values[halo_width:] + silu(sum(terms[1:], terms[0])).to(values.dtype)
        return hidden + without_gaps(change, tile.lengths, halo_width)
