"""Reads from a video's headers which stream a player shows, and what it does to that stream's frames."""

import io
import struct
from collections.abc import Mapping
from typing import NamedTuple

import av
from av.stream import Disposition

from mmsp_processors.media.colours import BT709, needs_conversion

Matrix = tuple[int, int, int, int]  # The entries a, b, c and d of MP4's display matrix.
_SQUARE_TOLERANCE = 0.02  # Scaling to an even width leaves pixels this close to square.
_INTERLACED_ORDERS = (2, 3, 4, 5)  # FFmpeg's field orders, other than unknown and progressive.
_PREVIEWS = Disposition.timed_thumbnails | Disposition.still_image
# FFmpeg's own decoders of these codecs drop the alpha, which WebM keeps beside each packet.
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


class View(NamedTuple):
    """Says what a player does to a file, beyond rotating its first video stream. Fields are stored in this order."""

    stream: int | None = None  # The stream's index in the file, unless it is the first video stream.
    top: int = 0  # The pixels that are cropped from each edge, before any rotation.
    bottom: int = 0
    left: int = 0
    right: int = 0
    is_interlaced: bool = False
    has_alpha: bool = False
    transfer: int = BT709
    primaries: int = BT709
    is_animation: bool = False  # Whether Pillow decodes the file, in place of FFmpeg.


ORDINARY = View()


def video_streams(container: av.container.InputContainer) -> list[av.VideoStream]:
    """Returns the file's video streams, without those that are marked as covers."""
    return [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]


def choose_stream(packet_counts: Mapping[av.VideoStream, int]) -> av.VideoStream:
    """Prefers a stream that moves, then one that the file marks as its default, then the largest, then the first."""

    def merit(stream: av.VideoStream) -> tuple[bool, bool, bool, int]:
        has_frames = packet_counts[stream] > 0
        moves = packet_counts[stream] > 1 and not stream.disposition & _PREVIEWS
        is_default = bool(stream.disposition & Disposition.default)
        return has_frames, moves, is_default, stream.codec_context.width * stream.codec_context.height

    return max(packet_counts, key=merit)


def read_view(container: av.container.InputContainer, stream: av.VideoStream) -> View:
    codec = stream.codec_context
    index = None if stream is video_streams(container)[0] else stream.index
    # DV is interlaced, and has no header that says so.
    is_interlaced = codec.field_order in _INTERLACED_ORDERS or codec.name == "dvvideo"
    view = View(index, *_crop(stream), is_interlaced=is_interlaced, has_alpha=_has_alpha(container, stream))
    if needs_conversion(codec.color_trc, codec.color_primaries):
        return view._replace(transfer=codec.color_trc, primaries=codec.color_primaries)
    return view


def shown_size(stream: av.VideoStream, view: View, matrix: Matrix) -> tuple[int, int]:
    """Returns the height and width on screen, once the frame is cropped, stretched to square pixels and rotated."""
    height = stream.codec_context.height - view.top - view.bottom
    width = stream.codec_context.width - view.left - view.right
    pixel_shape = float(stream.sample_aspect_ratio or 1)
    if abs(pixel_shape - 1) > _SQUARE_TOLERANCE:
        width = round(width * pixel_shape)
    return (width, height) if swaps_sides(matrix) else (height, width)


def swaps_sides(matrix: Matrix) -> bool:
    a, b, _, _ = matrix
    return abs(b) > abs(a)


def display_matrix(stream: av.VideoStream) -> Matrix:
    """Returns the rotation and mirroring that a player applies."""
    header = _mp4_header(stream)
    if not header:
        return 1, 0, 0, 1
    track_header = header.find(b"tkhd") + 4
    version = header[track_header]
    matrix_offset = 52 if version else 40  # From version 1 on, the times before the matrix have 64 bits.
    a, b, _, c, d = struct.unpack_from(">5i", header, track_header + matrix_offset)
    return a, b, c, d


def _crop(stream: av.VideoStream) -> tuple[int, int, int, int]:
    """Returns the pixels that the container hides at the top, bottom, left and right, beyond the codec's own crop."""
    _, marker, box = _mp4_header(stream).partition(b"\0\0\0\x28clap")  # The box of the clean aperture.
    if not marker:
        return 0, 0, 0, 0
    fractions = struct.iter_unpack(">2i", box[:32])
    width, height, centre_right, centre_down = (numerator / denominator for numerator, denominator in fractions)
    hidden_rows = stream.codec_context.height - height
    hidden_columns = stream.codec_context.width - width
    top = round(hidden_rows / 2 + centre_down)
    left = round(hidden_columns / 2 + centre_right)
    return top, round(hidden_rows) - top, left, round(hidden_columns) - left


def _mp4_header(stream: av.VideoStream) -> bytes:
    """Returns the header of an MP4 made from the stream, or nothing if MP4 cannot hold its codec.

    PyAV reports neither a stream's display matrix nor its crop, but copies both into that header.
    """
    for container_format in ("mp4", "mov"):
        header = io.BytesIO()
        try:
            with av.open(header, "w", format=container_format, options={"movflags": "empty_moov"}) as output:
                output.add_stream_from_template(stream, opaque=True)
                output.start_encoding()
        except (av.FFmpegError, ValueError):
            continue
        return header.getvalue()
    return b""


def _has_alpha(container: av.container.InputContainer, stream: av.VideoStream) -> bool:
    codec = stream.codec_context
    if codec.name in ALPHA_DECODERS:
        return any(name.lower() == "alpha_mode" and value == "1" for name, value in stream.metadata.items())
    # The fourth byte of an uncompressed AVI's pixel is padding, which screen recorders leave at 0.
    if codec.format is None or (container.format.name == "avi" and codec.name == "rawvideo"):
        return False
    return codec.format.has_palette or any(component.is_alpha for component in codec.format.components)
