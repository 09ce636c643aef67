"""Defines Qwen3-VL. Each frame pair follows its time as text, and the first layers add DeepStack features."""

from typing import Any

from torch import Tensor
from transformers.vision_utils import get_vision_interpolation_indices_and_weights

from mmsp_models.families.vision_language import VisionLanguageFamily
from mmsp_models.layers.tower import Move
from mmsp_models.sizes import Shape


class Qwen3VL(VisionLanguageFamily):
    processor_class = "Qwen3VLProcessor"
    video_processor_class = "Qwen3VLVideoProcessor"
    limits_whole_video = True

    def _tower_indices(self, grids: Tensor, move: Move) -> dict[str, Tensor]:
        tower = self.tower
        indices, weights = get_vision_interpolation_indices_and_weights(
            grids,
            tower.num_grid_per_side,
            spatial_merge_size=tower.spatial_merge_size,
            mode=tower.interpolation_mode,
            align_corners=tower.interpolation_align_corners,
        )
        return super()._tower_indices(grids, move) | {"interp_indices": move(indices), "interp_weights": move(weights)}

    def _split_features(self, rows: Tensor, features: Tensor) -> tuple[Tensor, dict[str, Any]]:
        embeddings, *deepstack = features.split(self.decoder.config.hidden_size, dim=1)

        def add_deepstack(layer: int, hidden: Tensor) -> Tensor:
            if layer >= len(deepstack):
                return hidden
            # The stock decoder adds them through a mask, which makes the host wait for a GPU. An index does not.
            return hidden.index_add(1, rows, deepstack[layer][None].to(hidden.dtype))

        layer_arguments: dict[str, Any] = {"after_layer": add_deepstack}
        if len(deepstack) >= len(self.decoder.layers):
            layer_arguments["output_rows"] = None  # A last layer that such features follow must keep all its rows.
        return embeddings, layer_arguments

    @staticmethod
    def media_rules(config: Any) -> dict[str, Any]:
        return {"timestamps": True, "mean": (0.5,) * 3, "std": (0.5,) * 3}

    @staticmethod
    def rope_keys(shape: Shape) -> dict[str, Any]:
        return VisionLanguageFamily.rope_keys(shape) | {"mrope_interleaved": True}

    @staticmethod
    def tower_keys(shape: Shape) -> dict[str, Any]:
        return {
            "hidden_size": shape.tower_hidden,
            "intermediate_size": shape.tower_mlp,
            "deepstack_visual_indexes": list(range(shape.tower_blocks))[-shape.deepstack :],
            "out_hidden_size": shape.hidden,
            "num_position_embeddings": 36,
        }
