"""Qwen3-VL: each frame pair follows its time as text, and the first layers add DeepStack features to media tokens."""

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
        options = {"mode": tower.interpolation_mode, "align_corners": tower.interpolation_align_corners}
        indices, weights = get_vision_interpolation_indices_and_weights(
            grids, tower.num_grid_per_side, spatial_merge_size=tower.spatial_merge_size, **options
        )
        return super()._tower_indices(grids, move) | {"interp_indices": move(indices), "interp_weights": move(weights)}

    def _split_features(self, rows: Tensor, features: Tensor) -> tuple[Tensor, dict[str, Any]]:
        embeddings, *deepstack = features.split(self.decoder.config.hidden_size, dim=1)

        def add(layer: int, hidden: Tensor) -> Tensor:
            # By index: the stock decoder adds them through a mask, which makes the host wait for a GPU.
            return hidden.index_add(1, rows, deepstack[layer][None].to(hidden.dtype)) if deepstack[layer:] else hidden

        extra: dict[str, Any] = {"after_layer": add}
        # A last layer that is followed by such features must keep all its rows.
        return embeddings, extra | ({"output_rows": None} if len(deepstack) >= len(self.decoder.layers) else {})

    @staticmethod
    def media_rules(config: Any) -> dict[str, Any]:
        return {"timestamps": True, "mean": (0.5,) * 3, "std": (0.5,) * 3}

    @staticmethod
    def rope_keys(shape: Shape) -> dict[str, Any]:
        return VisionLanguageFamily.rope_keys(shape) | {"mrope_interleaved": True}

    @staticmethod
    def tower_keys(shape: Shape) -> dict[str, Any]:
        widths = {"hidden_size": shape.tower_hidden, "intermediate_size": shape.tower_mlp}
        blocks = {"deepstack_visual_indexes": list(range(shape.tower_blocks))[-shape.deepstack :]}
        return widths | blocks | {"out_hidden_size": shape.hidden, "num_position_embeddings": 36}
