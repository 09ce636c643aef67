"""Reads the time range, frame rate and size that a media object, a row or a dataset's entry states."""

import math
from collections.abc import Mapping
from typing import Any

from mmsp_processors.conversation import MediaKind, MediaOptions
from mmsp_processors.errors import RowError
from mmsp_processors.media.secrets import without_url_secrets
from mmsp_processors.notes import is_filled

_SIZES = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_VIDEO = (*_SIZES, "total_pixels", "video_start", "video_end", "fps", "nframes", "min_frames", "max_frames")
# Each option under the name of qwen-vl-utils, and under that of the config's key.
NAMES: dict[MediaKind, dict[str, str]] = {
    "image": {name: name for name in _SIZES} | {f"image_{name}": name for name in _SIZES[:2]},
    "video": {name: name for name in _VIDEO}
    | {f"video_{name}": name for name in (*_SIZES[:2], "fps")}
    | {"video_maxlen": "max_frames", "sample_fps": "fps"},
}
ALL_NAMES = tuple(NAMES["image"] | NAMES["video"])
# As columns these are often the answer of temporal grounding, so they count only inside a video's own object.
_IN_OBJECT = {"start": "video_start", "start_time": "video_start", "end": "video_end", "end_time": "video_end"}
_LEAST = {"video_start": 0, "video_end": 0, "fps": 0, "nframes": 2, "min_frames": 2, "max_frames": 2}
_FRACTIONAL = ("video_start", "video_end", "fps")
# An option cancels these, where they are stated further from the file.
_CANCELS = {
    "fps": ("nframes",),
    "nframes": ("min_frames", "max_frames"),
    "min_frames": ("nframes",),
    "max_frames": ("nframes",),
    "min_pixels": _SIZES[2:],
    "max_pixels": _SIZES[2:],
    "total_pixels": _SIZES[2:],
}
_BOUNDS = (("min_pixels", "max_pixels"), ("min_frames", "max_frames"))


def object_names(kind: MediaKind) -> dict[str, str]:
    return NAMES[kind] | (_IN_OBJECT if kind == "video" else {})


def _number(name: str, option: str, value: Any) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    least = _LEAST.get(option, 1)
    if option in _FRACTIONAL:
        if least <= number < math.inf and (number or option != "fps"):
            return number
        wanted = "a number above 0" if option == "fps" else "a number of seconds from the start of the file"
    elif number.is_integer() and least <= number < 2**53:
        return int(number)
    else:
        wanted = f"a whole number of at least {least}"
    raise RowError(f"its {name} is {without_url_secrets(str(value))[:40]}, and must be {wanted}")


def read_options(fields: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """The options among `fields`, checked, and under the names of `MediaOptions`."""
    found: dict[str, Any] = {}
    spelt: dict[str, str] = {}
    for name, value in fields.items():
        if (option := names.get(name)) and is_filled(value):
            if found.setdefault(option, number := _number(name, option, value)) != number:
                raise RowError(f"its {spelt[option]} and its {name} differ, and mean the same; keep one of them")
            spelt[option] = name
    for low, high in _BOUNDS:
        if found.get(low, 0) > found.get(high, math.inf):
            raise RowError(f"its {spelt[low]}, {found[low]}, is above its {spelt[high]}, {found[high]}")
    if ("resized_height" in found) != ("resized_width" in found):
        raise RowError("it has only one of resized_height and resized_width; give both")
    return found


def combine(*levels: Mapping[str, Any]) -> MediaOptions:
    """`levels` come from `read_options`, and each overrides those before it."""
    options: dict[str, Any] = {}
    for level in levels:
        cancelled = [name for option in level for name in _CANCELS.get(option, ())]
        options = {name: value for name, value in options.items() if name not in cancelled} | dict(level)
        for low, high in _BOUNDS:
            if options.get(low, 0) > options.get(high, math.inf):
                options[low] = options[high] = level.get(low) or level[high]
    return MediaOptions(**options)
