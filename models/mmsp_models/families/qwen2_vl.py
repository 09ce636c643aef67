"""Defines Qwen2-VL, in which each frame pair is one step in time, whatever the frame rate."""

from typing import Any

from mmsp_models.families.vision_language import VisionLanguageFamily
from mmsp_models.sizes import Shape


class Qwen2VL(VisionLanguageFamily):
    processor_class = "Qwen2VLProcessor"

    @staticmethod
    def tower_keys(shape: Shape) -> dict[str, Any]:
        return {"embed_dim": shape.tower_hidden, "hidden_size": shape.hidden, "mlp_ratio": 2}
