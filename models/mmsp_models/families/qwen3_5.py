"""Qwen3.5, 3.6 and 3.8: three layers in four are linear attention, and the fourth is gated attention.

The tower and the time positions are Qwen3-VL's, without DeepStack.
"""

from dataclasses import replace
from typing import Any

from torch import nn

from mmsp_models.families.qwen3_vl import Qwen3VL
from mmsp_models.families.text import Family, head_size
from mmsp_models.layers.attention import GatedAttentionLayer
from mmsp_models.layers.decoder import DecoderLayer
from mmsp_models.layers.delta_rule import DeltaRuleLayer
from mmsp_models.sizes import DeltaHeads, ModelSizes, Shape


def _projection_weights(text: Any) -> list[int]:
    """For each layer, those before its mixer."""
    attention = 2 * (text.num_attention_heads + text.num_key_value_heads) * head_size(text)
    linear = _delta_heads(text).qkv_width + 2 * text.linear_num_value_heads
    return [text.hidden_size * (linear if kind == "linear_attention" else attention) for kind in text.layer_types]


def _delta_heads(text: Any) -> DeltaHeads:
    counts = text.linear_num_key_heads, text.linear_num_value_heads
    return DeltaHeads(*counts, text.linear_key_head_dim, text.linear_value_head_dim, text.linear_conv_kernel_dim)


class Qwen35Text(Family):
    conversions = "qwen3_5_text"
    least_head_size = 32  # Rope turns a quarter of a head.

    def _layer_class(self, stock: Any) -> type[DecoderLayer]:
        return DeltaRuleLayer if hasattr(stock, "linear_attn") else GatedAttentionLayer

    @classmethod
    def token_cost(cls, text: Any) -> float:
        width = text.num_attention_heads * head_size(text)
        attention_layers = len(text.layer_types) - text.layer_types.count("linear_attention")
        after = (
            attention_layers * width + 2 * (len(text.layer_types) - attention_layers) * _delta_heads(text).value_width
        )
        after += len(text.layer_types) * 3 * cls.mlp_width(text)
        return (sum(_projection_weights(text)) + text.hidden_size * after) / (2 * width * max(1, attention_layers))

    def sizes(self) -> ModelSizes:
        text, sizes = self.decoder.config, super().sizes()
        delta = {"delta_layers": text.layer_types.count("linear_attention"), "delta_heads": _delta_heads(text)}
        projections = sum(_projection_weights(text)) // sizes.layers
        return replace(sizes, projection_weights=projections, gate_width=sizes.width, **delta)

    @classmethod
    def text_keys(cls, shape: Shape) -> dict[str, Any]:
        kinds = ["linear_attention" if (shape.layers - 1 - n) % 4 else "full_attention" for n in range(shape.layers)]
        key_heads, value_heads = shape.delta_heads
        sizes = dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], shape.head_size // 2)
        counts = {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads}
        return super().text_keys(shape) | {"layer_types": kinds} | sizes | counts

    @staticmethod
    def rope_keys(shape: Shape) -> dict[str, Any]:
        pairs = shape.head_size // 8
        sections = [(pairs + 2 - axis) // 3 for axis in range(3)]
        return {"partial_rotary_factor": 0.25, "mrope_section": sections, "mrope_interleaved": True}

    @staticmethod
    def make_sensitive(model: nn.Module) -> None:
        """As `transformers` starts them, states are forgotten within a token or two, so a lost one would not show."""
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.data.uniform_(-7, -2)
            elif name.endswith("conv1d.weight"):
                parameter.data.uniform_(-0.5, 0.5)


class Qwen35(Qwen35Text, Qwen3VL):
    conversions = Qwen3VL.conversions

    @staticmethod
    def tower_keys(shape: Shape) -> dict[str, Any]:
        return {key: value for key, value in Qwen3VL.tower_keys(shape).items() if "deepstack" not in key}
