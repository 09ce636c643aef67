"""Says how a model family turns pictures into tokens. The defaults are those of Qwen2-VL."""

from dataclasses import dataclass, field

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
    timestamps: bool = False  # Whether each frame pair stands alone, after its time as text.
    # Whether boxes count pixels of the resized picture, and not 0 to 1000. Stored digests of the rules leave it out.
    pixel_boxes: bool = field(default=False, repr=False)

    @property
    def token_side(self) -> int:
        """The side, in pixels, of the square that becomes one token."""
        return self.patch_size * self.merge_size

    @property
    def patch_values(self) -> int:
        return 3 * FRAMES_PER_PAIR * self.patch_size**2
