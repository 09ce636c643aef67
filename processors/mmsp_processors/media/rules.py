"""How a model family turns pictures into tokens, read from a checkpoint's config files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FRAMES_PER_PAIR = 2
_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True)
class VisionRules:
    image_token_id: int
    video_token_id: int
    patch_size: int = 14
    merge_size: int = 2
    steps_per_second: float | None = None  # Rope steps per second of video; None gives one step per frame pair.
    mean: tuple[float, ...] = _CLIP_MEAN
    std: tuple[float, ...] = _CLIP_STD
    timestamps: bool = False  # Each frame pair stands alone, after its time as text.

    @property
    def token_side(self) -> int:
        """The side, in pixels, of the square that becomes one token."""
        return self.patch_size * self.merge_size

    @property
    def patch_values(self) -> int:
        return 3 * FRAMES_PER_PAIR * self.patch_size**2


def read_vision_rules(folder: Path, config: Any) -> VisionRules | None:
    """None for a text model. `config` is the checkpoint's `transformers` config."""
    vision = getattr(config, "vision_config", None)
    if vision is None:
        return None
    pixels = _read(folder / "processor_config.json").get("image_processor") or _read(
        folder / "preprocessor_config.json"
    )
    timestamps = config.model_type == "qwen3_vl"
    return VisionRules(
        config.image_token_id,
        config.video_token_id,
        vision.patch_size,
        vision.spatial_merge_size,
        vision.tokens_per_second if config.model_type == "qwen2_5_vl" else None,
        tuple(pixels.get("image_mean", (0.5,) * 3 if timestamps else _CLIP_MEAN)),
        tuple(pixels.get("image_std", (0.5,) * 3 if timestamps else _CLIP_STD)),
        timestamps,
    )


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}
