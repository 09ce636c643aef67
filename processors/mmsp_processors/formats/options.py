"""Reads the time range, frame rate and size that a media object, a row or a dataset's entry states."""

import math
from collections.abc import Mapping
from typing import Any

from mmsp_processors.conversation import MediaKind, MediaOptions
from mmsp_processors.errors import RowError
from mmsp_processors.media.secrets import without_url_secrets
from mmsp_processors.notes import is_filled

_FIXED_SIZE = ("resized_height", "resized_width")
_IMAGE_OPTIONS = ("min_pixels", "max_pixels", *_FIXED_SIZE)
_VIDEO_OPTIONS = (
    *_IMAGE_OPTIONS,
    "total_pixels",
    "video_start",
    "video_end",
    "fps",
    "nframes",
    "min_frames",
    "max_frames",
)
# These map each name that may be written to its option. An option has its name from qwen-vl-utils, and may also be
# written as the config's key.
NAMES: dict[MediaKind, dict[str, str]] = {
    "image": {
        **{name: name for name in _IMAGE_OPTIONS},
        "image_min_pixels": "min_pixels",
        "image_max_pixels": "max_pixels",
    },
    "video": {
        **{name: name for name in _VIDEO_OPTIONS},
        "video_min_pixels": "min_pixels",
        "video_max_pixels": "max_pixels",
        "video_fps": "fps",
        "video_maxlen": "max_frames",
        "sample_fps": "fps",
    },
}
ALL_NAMES = tuple(NAMES["image"] | NAMES["video"])
# As columns these are often the answer of temporal grounding, so they count only inside a video's own object.
_IN_OBJECT = {"start": "video_start", "start_time": "video_start", "end": "video_end", "end_time": "video_end"}
_FRAME_COUNTS = ("nframes", "min_frames", "max_frames")
# An option cancels these, where they are stated further from the file.
_CANCELS = {
    "fps": ("nframes",),
    "nframes": ("min_frames", "max_frames"),
    "min_frames": ("nframes",),
    "max_frames": ("nframes",),
    "min_pixels": _FIXED_SIZE,
    "max_pixels": _FIXED_SIZE,
    "total_pixels": _FIXED_SIZE,
}
_BOUNDS = (("min_pixels", "max_pixels"), ("min_frames", "max_frames"))


def object_names(kind: MediaKind) -> dict[str, str]:
    """Returns the names of the options that a media object may hold."""
    return NAMES[kind] | _IN_OBJECT if kind == "video" else NAMES[kind]


def read_options(fields: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Checks the options among `fields`, and returns them under the names of `MediaOptions`."""
    options: dict[str, Any] = {}
    written_as: dict[str, str] = {}
    for name, value in fields.items():
        if name not in names or not is_filled(value):
            continue
        option = names[name]
        number = _checked_number(name, option, value)
        if options.setdefault(option, number) != number:
            raise RowError(f"its {written_as[option]} and its {name} differ, and mean the same; keep one of them")
        written_as[option] = name
    for low, high in _BOUNDS:
        if options.get(low, 0) > options.get(high, math.inf):
            raise RowError(f"its {written_as[low]}, {options[low]}, is above its {written_as[high]}, {options[high]}")
    if ("resized_height" in options) != ("resized_width" in options):
        raise RowError("it has only one of resized_height and resized_width; give both")
    return options


def _checked_number(name: str, option: str, value: Any) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if option == "fps":
        if 0 < number < math.inf:
            return number
        wanted = "a number above 0"
    elif option in ("video_start", "video_end"):
        if 0 <= number < math.inf:
            return number
        wanted = "a number of seconds from the start of the file"
    else:
        least = 2 if option in _FRAME_COUNTS else 1
        if number.is_integer() and least <= number < 2**53:
            return int(number)
        wanted = f"a whole number of at least {least}"
    raise RowError(f"its {name} is {without_url_secrets(str(value))[:40]}, and must be {wanted}")


def combine(*levels: Mapping[str, Any]) -> MediaOptions:
    """Merges results of `read_options`. Each level overrides those before it."""
    options: dict[str, Any] = {}
    for level in levels:
        for option in level:
            for cancelled in _CANCELS.get(option, ()):
                options.pop(cancelled, None)
        options.update(level)
        for low, high in _BOUNDS:
            if options.get(low, 0) > options.get(high, math.inf):
                # The bound that this level states pushes the other one along.
                options[low] = options[high] = level.get(low) or level[high]
    return MediaOptions(**options)
