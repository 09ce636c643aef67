"""Puts a run's pixel limits and frame rate into the processor's files, wherever a release of `transformers` looks."""

import math
from pathlib import Path
from typing import Any

from mmsp.checkpoints.model_files.budget import Budget
from mmsp.checkpoints.model_files.chat_template import Settings
from mmsp_models.families.vision_language import VisionLanguageFamily
from mmsp_models.weights.source import read_settings
from mmsp_processors.media.description import MediaLimits
from mmsp_processors.media.rules import FRAMES_PER_PAIR

_IMAGE_FILE = "preprocessor_config.json"
_VIDEO_FILE = "video_preprocessor_config.json"
_JOINT_FILE = "processor_config.json"
_IMAGES_ONLY = ("image_processor_type", "min_pixels", "max_pixels")
_MIN_FRAMES = 4
_SHARE_FOR_VIDEO = 0.9  # Qwen2-VL's processor gives a video this much of `max_video_tokens`.


def _parts(files: Settings, kind: str) -> list[dict[str, Any]]:
    """Returns the settings of the image or the video processor in each file that has them."""
    joint = files[_JOINT_FILE].get(f"{kind}_processor")
    separate = files[_IMAGE_FILE if kind == "image" else _VIDEO_FILE]
    return [part for part in (joint, separate) if part]


def name_processors(files: Settings, family: type[VisionLanguageFamily]) -> None:
    """An adapter's folder has no config.json from which `transformers` could guess their classes."""
    for part in _parts(files, "image"):
        # Published fine-tunes name a class that has since been merged into this one.
        if part.get("image_processor_type", "Qwen2_5_VL").startswith("Qwen2_5_VL"):
            part["image_processor_type"] = "Qwen2VLImageProcessor"
    first = files[_JOINT_FILE] or files[_IMAGE_FILE]
    if first and not first.get("processor_class"):
        first["processor_class"] = family.processor_class


def set_limits(
    files: Settings, family: type[VisionLanguageFamily], config: Any, limits: MediaLimits, budget: Budget
) -> None:
    """`config` is the model's `transformers` config. What `budget` sets takes the place of `limits`."""
    if files[_IMAGE_FILE] and not files[_VIDEO_FILE]:
        # Videos would otherwise get the limits of images.
        model = files[_JOINT_FILE].get("video_processor") or files[_IMAGE_FILE]
        files[_VIDEO_FILE] = {key: value for key, value in model.items() if key not in _IMAGES_ONLY}
    for part in _parts(files, "image"):
        _set_size(part, limits.image_min_pixels, budget.image_pixels or limits.image_max_pixels)
    frames = budget.frames or limits.video_maxlen // FRAMES_PER_PAIR * FRAMES_PER_PAIR
    frame_pixels = budget.frame_pixels or limits.video_max_pixels
    token_pixels = _token_pixels(config)
    for part in _parts(files, "video"):
        part["video_processor_type"] = family.video_processor_class
        # Programs that hand Qwen2-VL's processor frames of their own choice rely on it not to choose again.
        part["do_sample_frames"] = family.limits_whole_video
        part |= {"fps": limits.video_fps, "min_frames": _MIN_FRAMES, "max_frames": frames}
        part.pop("num_frames", None)
        # Qwen3-VL's size limits a video's frames together, and this cap limits each. Qwen2-VL has it reversed.
        part["cap_pixels_per_frame"] = family.limits_whole_video or bool(budget.video_pixels)
        # With the cap, both processors raise a frame's limit to 1.05 times the lower one.
        least = min(limits.video_min_pixels, int(frame_pixels / 1.05))
        if family.limits_whole_video:
            tokens = frame_pixels / token_pixels
            part["max_video_tokens"] = int(tokens) if tokens.is_integer() else tokens
            all_frames = budget.video_pixels * FRAMES_PER_PAIR if budget.video_pixels else frame_pixels * frames
            _set_size(part, least, all_frames)
        elif budget.video_pixels:
            part["max_video_tokens"] = math.ceil((budget.video_pixels + 1) / token_pixels / _SHARE_FOR_VIDEO)
            _set_size(part, least, frame_pixels)
        else:
            _set_size(part, limits.video_min_pixels, frame_pixels)


def _token_pixels(config: Any) -> int:
    return (config.vision_config.patch_size * config.vision_config.spatial_merge_size) ** 2


def read_limits(folder: Path, family: type[VisionLanguageFamily], config: Any) -> dict[str, Any]:
    """Returns the media keys that `set_limits` wrote into a folder, and none for a processor that it never edited."""
    files = {name: read_settings(folder / name) for name in (_JOINT_FILE, _IMAGE_FILE, _VIDEO_FILE)}
    image = next(iter(_parts(files, "image")), {})
    video = next(iter(_parts(files, "video")), {})
    has_our_keys = "do_sample_frames" in video and video.get("cap_pixels_per_frame") is family.limits_whole_video
    if not (has_our_keys and video.get("fps") and video.get("max_frames") and image.get("size")):
        return {}
    frame_pixels = video["size"]["longest_edge"]
    if family.limits_whole_video:
        frame_pixels = round(video.get("max_video_tokens", 0) * _token_pixels(config))
        if frame_pixels * video["max_frames"] != video["size"]["longest_edge"]:
            return {}
    return {
        "image_min_pixels": image["size"]["shortest_edge"],
        "image_max_pixels": image["size"]["longest_edge"],
        "video_min_pixels": video["size"]["shortest_edge"],
        "video_max_pixels": frame_pixels,
        "video_fps": video["fps"],
        "video_maxlen": video["max_frames"],
    }


def _set_size(part: dict[str, Any], least: int, most: int) -> None:
    least = min(least, most)
    part["size"] = {"shortest_edge": least, "longest_edge": most}
    # These override the size, and are all that older releases read.
    if "min_pixels" in part:
        part["min_pixels"] = least
    if "max_pixels" in part:
        part["max_pixels"] = most
    if "do_resize" in part:
        part["do_resize"] = True
