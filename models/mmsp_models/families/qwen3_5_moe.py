"""Defines Qwen3.5 and 3.6 with experts. Beside the routed ones, a layer has a gated expert that all tokens pass."""

from typing import Any

from mmsp_models.families.qwen3_5 import Qwen35, Qwen35Text
from mmsp_models.families.qwen3_moe import Qwen3Moe
from mmsp_models.sizes import Shape


class Qwen35MoeText(Qwen3Moe, Qwen35Text):
    @classmethod
    def text_keys(cls, shape: Shape) -> dict[str, Any]:
        return super().text_keys(shape) | {"shared_expert_intermediate_size": shape.mlp}


class Qwen35Moe(Qwen35MoeText, Qwen35):
    """Adds Qwen3.5's tower to the text model with experts."""
