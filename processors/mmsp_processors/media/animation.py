"""Reads image files that are given as videos. Most are stills, and some are animations."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Literal

import numpy as np
from PIL import Image, ImageSequence
from PIL.WebPImagePlugin import WebPImageFile
from pillow_heif import get_file_mimetype

from mmsp_processors.media.images import FORMATS, open_image, probe_image, render_image
from mmsp_processors.media.timing import read_timing
from mmsp_processors.media.video import Frame, VideoIndex
from mmsp_processors.media.view import View

# TGA has no signature, so a raw video stream can pass for it.
_SIGNED_FORMATS = tuple(name for name in FORMATS if name != "TGA")
# FFmpeg cannot decode an animated WebP, loses an AVIF's alpha, and follows the colour profile of none of these.
_ANIMATED_FORMATS = ("WEBP", "AVIF", "PNG")
_MOTION_JPEG = (".mjpeg", ".mjpg")  # Such a stream begins as one JPEG does.
_MILLISECOND = Fraction(1, 1000)
# As in browsers, a frame that claims to last no longer than the first of these lasts as long as the second.
_SHORTEST_MILLISECONDS = 10
_USUAL_MILLISECONDS = 100


def identify(path: str) -> Literal["still", "animation", "video"]:
    """Tells what a file holds by its content. A video is whatever is left to FFmpeg, which also names any fault."""
    if path.lower().endswith(_MOTION_JPEG):
        return "video"
    try:
        with Image.open(path, formats=_SIGNED_FORMATS) as image:
            if image.format == "HEIF" and get_file_mimetype(path).endswith("sequence"):
                return "video"
            if not getattr(image, "is_animated", False):
                return "still"
            if image.format == "GIF":
                return "video"
            # The further pictures of other formats are pages, layers or a photograph's depth map.
            return "animation" if image.format in _ANIMATED_FORMATS else "still"
    except Image.DecompressionBombError:
        return "still"
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError):
        return "video"


def probe_animation(path: str) -> VideoIndex:
    """Indexes an animation. It decodes every frame, since Pillow learns a frame's duration only then."""
    height, width = probe_image(path)
    durations = []
    with open_image(path) as image:
        first = _first_frame(image)
        for frame in ImageSequence.Iterator(image):
            frame.load()
            stated = frame.info.get("duration") or 0
            durations.append(stated if stated > _SHORTEST_MILLISECONDS else _USUAL_MILLISECONDS)
    durations = durations[first:]
    starts = np.cumsum([0, *durations[:-1]]).round().astype(int)
    timing = read_timing([starts], _MILLISECOND, stated_rate=1000 * len(durations) / sum(durations))
    return VideoIndex(height, width, len(durations), timing.rate, times=timing.times, view=View(is_animation=True))


def decode_animation(path: str, frames: Sequence[Frame]) -> Iterator[np.ndarray]:
    """Yields uint8 [height, width, 3] for each of `frames`, which ascend and may repeat."""
    with open_image(path) as image:
        if isinstance(image, WebPImageFile):
            # Canvas that no frame covers is transparent, but Pillow keeps alpha only if a frame has some of its own.
            image.rawmode = image._mode = "RGBA"
        first = _first_frame(image)
        for frame in frames:
            image.seek(first + frame.number)
            yield np.array(render_image(image))


def _first_frame(image: Image.Image) -> int:
    """Returns the number of the first frame. A PNG may begin with a picture for viewers without animation."""
    return 1 if image.info.get("default_image") else 0
