"""Defines Qwen3.5, 3.6 and 3.8, in which three layers in four are linear attention, and the fourth gated attention.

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


def _projection_weights(text: Any) -> int:
    """Returns the weights that come before the mixers, in all layers together."""
    linear_layers = text.layer_types.count("linear_attention")
    attention_layers = len(text.layer_types) - linear_layers
    attention_width = 2 * (text.num_attention_heads + text.num_key_value_heads) * head_size(text)  # q, its gate, k, v.
    linear_width = _delta_heads(text).qkv_width + 2 * text.linear_num_value_heads  # Each head has a decay and a rate.
    return text.hidden_size * (attention_layers * attention_width + linear_layers * linear_width)


def _delta_heads(text: Any) -> DeltaHeads:
    return DeltaHeads(
        key_heads=text.linear_num_key_heads,
        value_heads=text.linear_num_value_heads,
        key_size=text.linear_key_head_dim,
        value_size=text.linear_value_head_dim,
        convolution_width=text.linear_conv_kernel_dim,
    )


class Qwen35Text(Family):
    conversions = "qwen3_5_text"
    least_head_size = 32  # Rope turns a quarter of a head.

    def _layer_class(self, stock: Any) -> type[DecoderLayer]:
        return DeltaRuleLayer if hasattr(stock, "linear_attn") else GatedAttentionLayer

    @classmethod
    def token_cost(cls, text: Any) -> float:
        layers = len(text.layer_types)
        linear_layers = text.layer_types.count("linear_attention")
        attention_layers = layers - linear_layers
        width = text.num_attention_heads * head_size(text)

        attention_outputs = attention_layers * width
        linear_gates_and_outputs = 2 * linear_layers * _delta_heads(text).value_width
        mlps = layers * 3 * cls.mlp_width(text)
        weights = _projection_weights(text) + text.hidden_size * (attention_outputs + linear_gates_and_outputs + mlps)
        return weights / (2 * width * max(1, attention_layers))

    def sizes(self) -> ModelSizes:
        text = self.decoder.config
        sizes = super().sizes()
        return replace(
            sizes,
            projection_weights=_projection_weights(text) // sizes.layers,
            gate_width=sizes.width,
            delta_layers=text.layer_types.count("linear_attention"),
            delta_heads=_delta_heads(text),
        )

    @classmethod
    def text_keys(cls, shape: Shape) -> dict[str, Any]:
        layer_types = ["linear_attention"] * shape.layers
        for layer in range(shape.layers - 1, -1, -4):  # Every fourth, counted from the last.
            layer_types[layer] = "full_attention"
        key_heads, value_heads = shape.delta_heads
        return super().text_keys(shape) | {
            "layer_types": layer_types,
            "linear_key_head_dim": shape.head_size // 2,
            "linear_value_head_dim": shape.head_size // 2,
            "linear_num_key_heads": key_heads,
            "linear_num_value_heads": value_heads,
        }

    @staticmethod
    def rope_keys(shape: Shape) -> dict[str, Any]:
        frequencies = shape.head_size // 8
        sections = [len(range(axis, frequencies, 3)) for axis in range(3)]  # The three axes take turns.
        return {"partial_rotary_factor": 0.25, "mrope_section": sections, "mrope_interleaved": True}

    @staticmethod
    def make_sensitive(model: nn.Module) -> None:
        """Slows the decay. `transformers`' first weights forget within two tokens, which would hide a lost state."""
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
