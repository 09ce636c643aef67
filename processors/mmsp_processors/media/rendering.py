"""Turns a decoded video frame into the picture that a player shows."""

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image

from mmsp_processors.media.colours import needs_conversion, over_white, to_standard_colours
from mmsp_processors.media.view import Matrix, View, swaps_sides

# A colour conversion would magnify the errors of swscale's quick rounding.
_ACCURATE = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def render(frame: av.VideoFrame, view: View, matrix: Matrix, reformatter: VideoReformatter) -> np.ndarray:
    """Returns uint8 [height, width, 3]. Resizing for the model stretches pixels that are not square."""
    if view.is_interlaced:
        frame = _deinterlaced(frame)
    picture = _rgb(frame, view, reformatter)
    cropped = picture[view.top : frame.height - view.bottom, view.left : frame.width - view.right]
    return _upright(cropped, matrix)


def _deinterlaced(frame: av.VideoFrame) -> av.VideoFrame:
    """Keeps the first field, and fills in the other's lines from this frame alone, whichever frames were decoded."""
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add(
        "buffer",
        video_size=f"{frame.width}x{frame.height}",
        pix_fmt=frame.format.name,
        time_base="1",
        colorspace=str(frame.colorspace),
        range=str(frame.color_range),
    )
    graph.link_nodes(source, graph.add("yadif"), graph.add("buffersink")).configure()
    graph.vpush(frame)
    graph.vpush(None)
    return graph.vpull()


def _rgb(frame: av.VideoFrame, view: View, reformatter: VideoReformatter) -> np.ndarray:
    # swscale gets one thread, since more would deadlock in a forked worker, and callers decode several clips at once.
    if not view.has_alpha and not needs_conversion(view.transfer, view.primaries):
        return reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
    rgba = Image.fromarray(reformatter.reformat(frame, format="rgba", interpolation=_ACCURATE, threads=1).to_ndarray())
    picture = to_standard_colours(rgba.convert("RGB"), view.transfer, view.primaries)
    if view.has_alpha:
        picture = over_white(picture, rgba.getchannel("A"))
    return np.array(picture)


def _upright(picture: np.ndarray, matrix: Matrix) -> np.ndarray:
    """Rotates and mirrors a picture as its display matrix says."""
    a, b, c, d = matrix
    pixels = picture.view("V3")  # A pixel moves as one item, which is twice as fast.
    if swaps_sides(matrix):
        pixels = pixels.swapaxes(0, 1)
        a, d = c, b
    if d < 0:
        pixels = pixels[::-1]
    if a < 0:
        pixels = pixels[:, ::-1]
    return np.ascontiguousarray(pixels).view(np.uint8)
