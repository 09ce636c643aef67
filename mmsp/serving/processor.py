"""Puts a run's pixel limits and frame rate into the processor's files, wherever a release of `transformers` looks."""

from typing import Any

from mmsp.serving.chat_template import Settings
from mmsp_models.families.vision_language import VisionLanguageFamily
from mmsp_processors.media.description import MediaLimits
from mmsp_processors.media.rules import FRAMES_PER_PAIR

_IMAGE_FILE, _VIDEO_FILE = "preprocessor_config.json", "video_preprocessor_config.json"
_JOINT_FILE = "processor_config.json"
_IMAGES_ONLY = ("image_processor_type", "min_pixels", "max_pixels")
_MIN_FRAMES = 4


def _parts(files: Settings, kind: str) -> list[dict[str, Any]]:
    own = files[_IMAGE_FILE if kind == "image" else _VIDEO_FILE]
    return [part for part in (files[_JOINT_FILE].get(f"{kind}_processor"), own) if part]


def name_processors(files: Settings, family: type[VisionLanguageFamily]) -> None:
    """An adapter's folder has no config.json from which `transformers` could guess their classes."""
    for part in _parts(files, "image"):
        # Published fine-tunes name a class that has since been merged into this one.
        if part.get("image_processor_type", "Qwen2_5_VL").startswith("Qwen2_5_VL"):
            part["image_processor_type"] = "Qwen2VLImageProcessor"
    if (first := files[_JOINT_FILE] or files[_IMAGE_FILE]) and not first.get("processor_class"):
        first["processor_class"] = family.processor_class


def set_limits(files: Settings, family: type[VisionLanguageFamily], config: Any, limits: MediaLimits) -> None:
    """`config` is the model's `transformers` config."""
    if files[_IMAGE_FILE] and not files[_VIDEO_FILE]:
        # Videos would otherwise get the limits of images.
        model = files[_JOINT_FILE].get("video_processor") or files[_IMAGE_FILE]
        files[_VIDEO_FILE] = {key: value for key, value in model.items() if key not in _IMAGES_ONLY}
    for part in _parts(files, "image"):
        _set_size(part, limits.image_min_pixels, limits.image_max_pixels)
    frames = limits.video_maxlen // FRAMES_PER_PAIR * FRAMES_PER_PAIR
    for part in _parts(files, "video"):
        part["video_processor_type"] = family.video_processor_class
        part |= {"do_sample_frames": True, "fps": limits.video_fps, "min_frames": _MIN_FRAMES, "max_frames": frames}
        part.pop("num_frames", None)
        # Qwen3-VL's size limits a video's frames together, and this cap limits each. Qwen2-VL has it reversed.
        part["cap_pixels_per_frame"] = family.limits_whole_video
        if family.limits_whole_video:
            side = config.vision_config.patch_size * config.vision_config.spatial_merge_size
            tokens = limits.video_max_pixels / side**2
            part["max_video_tokens"] = int(tokens) if tokens.is_integer() else tokens
            # Its processor raises the cap to 1.05 times the lower limit.
            least = min(limits.video_min_pixels, int(limits.video_max_pixels / 1.05))
            _set_size(part, least, limits.video_max_pixels * frames)
        else:
            _set_size(part, limits.video_min_pixels, limits.video_max_pixels)


def _set_size(part: dict[str, Any], least: int, most: int) -> None:
    least = min(least, most)
    part["size"] = {"shortest_edge": least, "longest_edge": most}
    # These override the size, and are all that older releases read.
    part |= {key: value for key, value in (("min_pixels", least), ("max_pixels", most)) if key in part}
    if "do_resize" in part:
        part["do_resize"] = True
