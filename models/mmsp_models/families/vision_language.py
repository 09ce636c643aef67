"""Defines what Qwen's vision-language families share: M-RoPE, and a tower that never attends across frame pairs."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import AutoModelForImageTextToText
from transformers.vision_utils import get_vision_position_ids

from mmsp_models.families.text import Family, Heads, any_trains, count_weights
from mmsp_models.layers.tower import FrameChunk, Move, prepare_tower
from mmsp_models.sizes import ModelSizes, SaveLevel, Shape


class VisionLanguageFamily(Family):
    auto_class = AutoModelForImageTextToText
    conversions = "Qwen2VLForConditionalGeneration"
    processor_class: str
    video_processor_class = "Qwen2VLVideoProcessor"
    limits_whole_video = False  # Whether that processor's `size` limits all frames together, and not each.
    published_tower_keys: ClassVar[dict[str, Any]] = {}  # Where published models differ from the config's defaults.

    def __init__(self, model: Any, recompute: bool) -> None:
        super().__init__(model, recompute)
        prepare_tower(self.tower)
        self.feature_layers = len(getattr(self.tower, "deepstack_visual_indexes", ()))

    @property
    def decoder(self) -> Any:
        return self.model.model.language_model

    @property
    def tower(self) -> Any:
        return self.model.model.visual

    @property
    def projector(self) -> nn.Module:
        """Returns the part of the tower that `freeze_multi_modal_projector` governs."""
        return self.tower.merger

    def encode(
        self, anchor: Tensor, chunks: Sequence[FrameChunk], attention: Callable[[], Any], save_level: SaveLevel
    ) -> Tensor:
        """Runs the tower, and returns [tokens, feature width] for all the chunks end to end."""
        return self.tower(
            anchor, chunks=chunks, indices=self._tower_indices, attention=attention, save_level=save_level
        )

    def tower_row_width(self, trains: bool) -> int:
        """Returns about how many values the tower holds for one patch."""
        hidden_states = 4
        if trains:  # It then saves something in every block.
            hidden_states = max(hidden_states, len(self.tower.blocks) // 2)
        return hidden_states * self.tower.patch_embed.embed_dim

    def _tower_indices(self, grids: Tensor, move: Move) -> dict[str, Tensor]:
        """Works out the tower's indices on the host. The tower itself would stop a GPU to read `grids` back."""
        return {"position_ids": move(get_vision_position_ids(grids, self.tower.spatial_merge_size))}

    def _position_ids(self, positions: Tensor) -> Tensor:
        return positions[:, None]

    @staticmethod
    def media_rules(config: Any) -> dict[str, Any]:
        """Returns the fields of `VisionRules` in which its time positions and pixels differ from Qwen2-VL's."""
        return {}

    def attention_heads(self) -> list[Heads]:
        attention = self.tower.blocks[0].attn
        return [*super().attention_heads(), (attention.num_heads, attention.num_heads, attention.head_dim)]

    def sizes(self) -> ModelSizes:
        width = self.tower.patch_embed.embed_dim
        mlp = self.tower.blocks[0].mlp
        mlp_width = max(max(weight.shape) for weight in mlp.parameters())
        # These factors count the tensors of each width that a block saves, with a gated MLP and with a plain one.
        is_gated = hasattr(mlp, "gate_proj")
        block_values = 4 * mlp_width + 14 * width if is_gated else 2 * mlp_width + 10 * width
        return replace(
            super().sizes(),
            tower_weights=count_weights(self.tower),
            projector_weights=count_weights(self.projector),
            tower_width=width,
            tower_blocks=len(self.tower.blocks),
            tower_block_values=block_values,
            tower_full_blocks=len(self.tower.blocks),
            feature_width=self.feature_width,
            tower_trains=any_trains(self.tower.parameters()),
            tower_blocks_train=any_trains(self.tower.blocks.parameters()),
        )

    @staticmethod
    def rope_keys(shape: Shape) -> dict[str, Any]:
        spatial_frequencies = 3 * shape.head_size // 16  # Height and width each get this many.
        time_frequencies = shape.head_size // 2 - 2 * spatial_frequencies
        return {"mrope_section": [time_frequencies, spatial_frequencies, spatial_frequencies]}

    @staticmethod
    @abstractmethod
    def tower_keys(shape: Shape) -> dict[str, Any]:
        """Returns the keys of the tower's config that give it this shape, beside `depth` and `num_heads`."""
