"""Defines Qwen4, which is Qwen3.5 with four residual streams, and attention to the blocks that an indexer selects.

Its models with experts also have n-gram embeddings. `qwen4_exp` is the same architecture under an earlier name.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from mmsp_models.families.qwen3_5 import Qwen35, Qwen35Text
from mmsp_models.families.qwen3_5_moe import Qwen35MoeText
from mmsp_models.families.text import count_weights, head_size
from mmsp_models.layers.decoder import DecoderLayer
from mmsp_models.layers.streams import IndexedLayer, StreamsDeltaRuleLayer, norm_in_groups
from mmsp_models.sizes import IndexHeads, ModelSizes, Shape


def _index_heads(text: Any) -> IndexHeads:
    return IndexHeads(
        heads=text.indexer_n_heads,
        head_size=text.indexer_head_dim,
        budget=text.indexer_budget,
        block=text.indexer_compress_ratio,
    )


class Qwen4Text(Qwen35Text):
    selects_keys = True

    def __init__(self, model: Any, recompute: bool) -> None:
        super().__init__(model, recompute)
        for module in self.decoder.modules():
            if getattr(module, "group_size", None):
                module._norm = partial(norm_in_groups, module.group_size, module.eps)

    def _layer_class(self, stock: Any) -> type[DecoderLayer]:
        return StreamsDeltaRuleLayer if hasattr(stock, "linear_attn") else IndexedLayer

    @property
    def stream_width(self) -> int:
        return self.decoder.config.hc_count * self.decoder.config.hidden_size

    def _decoder_arguments(self, ids: Tensor) -> dict[str, Any]:
        return {"attention_mask": {"indexed_attention": None}, "ple_input_ids": ids[None]}

    def never_trained(self) -> list[nn.Module]:
        """Returns the indexers. The selection passes no gradient on, and weight decay alone would wear them down."""
        return [layer.self_attn.indexer for layer in self.decoder.layers if isinstance(layer, IndexedLayer)]

    @classmethod
    def token_cost(cls, text: Any) -> float:
        """Returns a token's work counted in the indexer's pairs, since only their number grows with the length."""
        index = _index_heads(text)
        width = text.num_attention_heads * head_size(text)
        attention_pairs = super().token_cost(text) + index.token_cost
        flops = attention_pairs * 14 * width  # A pair of dense attention takes seven matmuls in the two passes.
        return flops / index.pair_flops

    def sizes(self) -> ModelSizes:
        text = self.decoder.config
        sizes = super().sizes()
        gates = count_weights(self.decoder.layers[0].attn_hyper_connection)
        ngram_layers = [layer for layer in self.decoder.layers if hasattr(layer, "ple")]
        return replace(
            sizes,
            streams=text.hc_count,
            projection_weights=sizes.projection_weights + gates,
            sparse_layers=sizes.attention_layers,
            window=text.indexer_budget,
            index=_index_heads(text),
            ngram_width=len(getattr(text, "ple_layer_ids", ())) * getattr(text, "ple_embed_dim", 0),
            ngram_tail_tokens=sum(layer.ple.short_conv_state_len for layer in ngram_layers),
        )

    @classmethod
    def text_keys(cls, shape: Shape) -> dict[str, Any]:
        keys = super().text_keys(shape)
        keys["layer_types"] = [kind.replace("full", "indexed") for kind in keys["layer_types"]]
        return keys | {
            "indexer_n_heads": shape.index_heads,
            "indexer_head_dim": shape.head_size,
            "indexer_kv_heads": 1,
            "indexer_compress_ratio": 4,
            "indexer_budget": shape.budget,
            "hc_lowrank": max(8, 5 * shape.hidden // 32),
        }


class Qwen4MoeText(Qwen35MoeText, Qwen4Text):
    @staticmethod
    def empty_config(text: Any) -> None:
        """Makes the n-gram table tiny, since even an empty one would first ask for tens of gigabytes."""
        text.ngram_vocab_size_base = 2

    def open_tables(self, text: Any, tensors_under: Callable[[str], Mapping[str, Tensor]]) -> None:
        for name, layer in self.model.named_modules():
            if isinstance(layer, StreamsDeltaRuleLayer) and layer.table:
                prefix = f"{name}.ple.ple_embedding."
                layer.table.open(text, tensors_under(prefix), prefix)

    @classmethod
    def text_keys(cls, shape: Shape) -> dict[str, Any]:
        keys = super().text_keys(shape)
        linear_layers = [
            number for number, kind in enumerate(keys["layer_types"], start=1) if kind == "linear_attention"
        ]
        return keys | {
            "ngram_vocab_size_base": shape.ngram_rows,
            "split_ngram_parts": 4,
            "heads_per_ngram": 8,
            "ngram_size": 3,
            "ple_layer_ids": linear_layers[:1],
            "ple_embed_dim": shape.hidden // 2,
        }


class Qwen4(Qwen4Text, Qwen35):
    conversions = Qwen35.conversions


class Qwen4Moe(Qwen4MoeText, Qwen35):
    conversions = Qwen35.conversions
