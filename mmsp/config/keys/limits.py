"""The keys that state the limits of a sample in ms-swift's way. Most depend on the model."""

from typing import ClassVar, Literal

from mmsp.config.keys.fields import Keys, fixed

# Each limit in tokens has a limit in pixels, which it becomes once the model is known.
PIXEL_KEYS = {
    "image_max_token_num": "image_max_pixels",
    "image_min_token_num": "image_min_pixels",
    "video_max_token_num": "video_max_pixels",
    "video_min_token_num": "video_min_pixels",
}


class LimitKeys(Keys):
    title: ClassVar[str] = "Limits in ms-swift's terms"

    truncation_strategy: Literal["shorten", "delete"] = fixed(
        "shorten", "What becomes of a row above `cutoff_len`. A prediction always shortens it."
    )
    image_max_token_num: int | None = fixed(None, "`image_max_pixels` in tokens. Of both, the lower holds.", ge=1)
    image_min_token_num: int | None = fixed(None, "`image_min_pixels` in tokens. Of both, the higher holds.", ge=1)
    video_max_token_num: int | None = fixed(None, "`video_max_pixels` in tokens. Of both, the lower holds.", ge=1)
    video_min_token_num: int | None = fixed(None, "`video_min_pixels` in tokens. Of both, the higher holds.", ge=1)
    default_limits: Literal["mmsp", "ms-swift"] = fixed(
        "mmsp",
        "Whose limits hold where none is stated or inherited. ms-swift's are the model's own length, and the sizes "
        "and frames of qwen-vl-utils.",
    )
