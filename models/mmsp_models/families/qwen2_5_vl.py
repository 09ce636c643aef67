"""Defines Qwen2.5-VL, whose time positions count seconds, and most of whose tower's blocks attend within windows."""

from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor
from transformers.vision_utils import get_vision_window_index

from mmsp_models.families.vision_language import VisionLanguageFamily
from mmsp_models.layers.tower import Move
from mmsp_models.sizes import ModelSizes, Shape


class Qwen25VL(VisionLanguageFamily):
    processor_class = "Qwen2_5_VLProcessor"
    published_tower_keys: ClassVar[dict[str, Any]] = {"tokens_per_second": 2}

    def _tower_indices(self, grids: Tensor, move: Move) -> dict[str, Tensor]:
        tower = self.tower
        order, bounds = get_vision_window_index(grids, tower.spatial_merge_size, tower.window_size, tower.patch_size)
        return super()._tower_indices(grids, move) | {"window_index": move(order), "cu_window_seqlens": bounds}

    @staticmethod
    def media_rules(config: Any) -> dict[str, Any]:
        return {"steps_per_second": config.vision_config.tokens_per_second, "pixel_boxes": True}

    def sizes(self) -> ModelSizes:
        return replace(super().sizes(), tower_full_blocks=len(self.tower.fullatt_block_indexes))

    @staticmethod
    def tower_keys(shape: Shape) -> dict[str, Any]:
        last_block = shape.tower_blocks - 1
        return {
            "hidden_size": shape.tower_hidden,
            "intermediate_size": shape.tower_mlp,
            "out_hidden_size": shape.hidden,
            # Every eighth block, counted from the last, attends over the whole picture.
            "fullatt_block_indexes": list(range(last_block % 8, shape.tower_blocks, 8)),
        }
