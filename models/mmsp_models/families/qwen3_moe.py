"""Defines Qwen3's mixtures of experts. The other families with experts take their sizes and costs from here."""

from dataclasses import replace
from typing import Any

from mmsp_models.families.text import Family, count_trained, count_weights
from mmsp_models.sizes import ModelSizes, Shape


class Qwen3Moe(Family):
    @staticmethod
    def count_experts(text: Any) -> int:
        return text.num_experts

    @staticmethod
    def mlp_width(text: Any) -> int:
        shared = getattr(text, "shared_expert_intermediate_size", 0)
        return text.num_experts_per_tok * text.moe_intermediate_size + shared

    def sizes(self) -> ModelSizes:
        text = self.decoder.config
        sizes = super().sizes()
        experts = self.experts()
        return replace(
            sizes,
            experts=text.num_experts,
            top_k=text.num_experts_per_tok,
            expert_layers=sum(layer.has_experts for layer in self.decoder.layers),
            expert_weights=count_weights(*experts) // sizes.layers,
            trained_expert_weights=count_trained(*experts),
        )

    @classmethod
    def text_keys(cls, shape: Shape) -> dict[str, Any]:
        return super().text_keys(shape) | {
            "num_experts": shape.experts,
            "num_experts_per_tok": shape.top_k,
            "moe_intermediate_size": shape.mlp,
        }
