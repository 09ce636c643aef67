"""Chooses the frames and the token grid of an image or a video, without decoding it."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from qwen_vl_utils.vision_process import IMAGE_MIN_TOKEN_NUM, MAX_RATIO, ceil_by_factor, round_by_factor, smart_resize

from mmsp_processors.conversation import MediaFile, MediaKind, MediaOptions
from mmsp_processors.errors import RowError
from mmsp_processors.media.animation import identify, probe_animation
from mmsp_processors.media.images import MAX_PIXELS, image_notes, probe_image
from mmsp_processors.media.rules import FRAMES_PER_PAIR, VisionRules
from mmsp_processors.media.sampling import choose_from_file, choose_listed
from mmsp_processors.media.video import Frame, VideoIndex, probe_video
from mmsp_processors.media.view import ORDINARY, View
from mmsp_processors.notes import Note

_LEAST_PIXELS_MARGIN = 1.05  # As in qwen-vl-utils, `total_pixels` leaves a frame this much more than its minimum.


@dataclass(frozen=True)
class MediaLimits:
    """The config's limits on pixels and frames. The names of its fields are a part of each store's fingerprint."""

    image_max_pixels: int = 768 * 768
    image_min_pixels: int = 32 * 32
    video_max_pixels: int = 256 * 256
    video_min_pixels: int = 16 * 16
    video_fps: float = 2.0
    video_maxlen: int = 128


@dataclass(frozen=True)
class Media:
    """An image or a video as a grid of tokens for each frame pair. Its field names and its repr are stored.

    The vision tower encodes each frame pair on its own. An image counts as one frame pair, since Qwen repeats it.
    """

    kind: MediaKind
    sources: tuple[str, ...]  # One file, or one image file per chosen frame.
    rows: int
    columns: int
    frames: tuple[Frame, ...] = ()  # The chosen frames of a video, an even number.
    seconds_per_unit: float = 0.0  # Seconds per frame pair. It keeps this name because it is stored.
    from_video_file: bool = False
    plain: bool = False  # Whether decord decodes the same frames from this file as PyAV.
    # It is None for an ordinary file, and in the records of release 0.1.0, which decode as they did then.
    view: View | None = field(default=None, repr=False)

    @property
    def frame_pairs(self) -> int:
        return max(1, len(self.frames) // FRAMES_PER_PAIR)

    @property
    def frame_pair_tokens(self) -> int:
        return self.rows * self.columns

    @property
    def tokens(self) -> int:
        return self.frame_pairs * self.frame_pair_tokens

    @cached_property
    def key(self) -> str:
        """A digest that is equal for media that give the same tokens."""
        described = repr(self) if self.view is None else f"{self!r}{tuple(self.view)}"
        return hashlib.sha256(described.encode(errors="backslashreplace")).hexdigest()[:32]


@dataclass(frozen=True)
class Probe:
    """The size of a media file's pictures on screen and a video's index, read from headers and packets."""

    file: MediaFile
    height: int
    width: int
    video: VideoIndex | None = None
    notes: tuple[Note, ...] = ()
    is_still: bool = False  # Whether the file holds one image, even if the row lists it as a video.

    @property
    def shown(self) -> MediaFile:
        """The file, with the kind that its content has."""
        return replace(self.file, kind="image") if self.is_still else self.file


def probe(file: MediaFile) -> Probe:
    """Reads a file's size. A video is taken for what its file holds, and so is a list of frames with only one."""
    paths = _paths(file)
    first = paths[0]
    if len(paths) > 1:
        sizes = [probe_image(path) for path in paths]  # Each is opened, so that a bad one is found now.
        height, width = sizes[0]
        return Probe(file, height, width, notes=image_notes(first))
    content = "still" if file.kind == "image" else identify(first)
    if content == "still":
        height, width = probe_image(first)
        return Probe(file, height, width, notes=image_notes(first), is_still=True)
    video = probe_animation(first) if content == "animation" else probe_video(first)
    return Probe(file, video.height, video.width, video, video.notes)


def _paths(file: MediaFile) -> tuple[str, ...]:
    return file.source if isinstance(file.source, tuple) else (file.source,)


def file_limits(file: MediaFile, limits: MediaLimits) -> MediaLimits:
    """Returns the config's `limits`, with what the row or its dataset states about this file in their place."""
    options = file.options
    if file.kind == "image":
        min_pixels, max_pixels = _pixel_bounds(options, limits.image_min_pixels, limits.image_max_pixels)
        return replace(limits, image_min_pixels=min_pixels, image_max_pixels=max_pixels)
    min_pixels, max_pixels = _pixel_bounds(options, limits.video_min_pixels, limits.video_max_pixels)
    if options.nframes:
        max_frames = round_by_factor(options.nframes, FRAMES_PER_PAIR)
    else:
        min_frames = ceil_by_factor(options.min_frames or 0, FRAMES_PER_PAIR)
        max_frames = options.max_frames or max(limits.video_maxlen, min_frames)
    return replace(
        limits,
        video_min_pixels=min_pixels,
        video_max_pixels=max_pixels,
        video_fps=options.fps or limits.video_fps,
        video_maxlen=max_frames,
    )


def _pixel_bounds(options: MediaOptions, default_min: int, default_max: int) -> tuple[int, int]:
    min_pixels = options.min_pixels or default_min
    if options.resized_height:
        return min_pixels, MAX_PIXELS
    return min_pixels, options.max_pixels or max(default_max, options.min_pixels or 0)


def lay_out(probed: Probe, limits: MediaLimits, rules: VisionRules, ceiling: MediaLimits | None = None) -> Media:
    """Chooses the frames and the size. The maxima of `ceiling` hold whatever the file's own options say."""
    file = probed.shown
    limits = file_limits(file, limits)
    ceiling = ceiling or limits
    if file.kind == "video":
        return _lay_out_video(probed, limits, rules, ceiling)
    max_pixels = min(limits.image_max_pixels, ceiling.image_max_pixels)
    rows, columns = _grid(probed, limits.image_min_pixels, max_pixels, rules.token_side)
    return Media("image", _paths(file), rows, columns)


def _lay_out_video(probed: Probe, limits: MediaLimits, rules: VisionRules, ceiling: MediaLimits) -> Media:
    options = probed.file.options
    sources = _paths(probed.file)
    video = probed.video
    max_frames = min(limits.video_maxlen, ceiling.video_maxlen)
    if video is not None:
        frames, seconds = choose_from_file(sources[0], video, options, limits.video_fps, max_frames)
    elif options.has_range:
        raise RowError(f"a video of frames, from {sources[0]} on, has a time range; list only the range's frames")
    else:
        frames, seconds = choose_listed(len(sources), limits.video_fps, max_frames, rules.timestamps)
        sources = tuple(sources[frame.number] for frame in frames)

    max_pixels = min(limits.video_max_pixels, ceiling.video_max_pixels)
    if options.total_pixels and not options.resized_height:
        pixels_per_pair = options.total_pixels * FRAMES_PER_PAIR // len(frames)
        least_pixels = int(limits.video_min_pixels * _LEAST_PIXELS_MARGIN)
        max_pixels = min(max_pixels, max(pixels_per_pair, least_pixels))
    rows, columns = _grid(probed, limits.video_min_pixels, max_pixels, rules.token_side)
    media = Media("video", sources, rows, columns, frames, seconds_per_unit=seconds * FRAMES_PER_PAIR / len(frames))
    if video is None:
        return media
    view = None if video.view == ORDINARY else video.view
    return replace(media, from_video_file=True, plain=video.plain, view=view)


def _grid(probed: Probe, min_pixels: int, max_pixels: int, token_side: int) -> tuple[int, int]:
    """Returns the rows and columns of tokens that a picture is resized to."""
    options = probed.file.options
    height = options.resized_height or probed.height
    width = options.resized_width or probed.width
    # qwen-vl-utils refuses a very thin picture, and can round its short side down to nothing.
    longest_side = min(height, width) * MAX_RATIO
    height = min(height, longest_side)
    width = min(width, longest_side)
    if options.resized_height:
        min_pixels = IMAGE_MIN_TOKEN_NUM * token_side**2
    height, width = smart_resize(height, width, token_side, min(min_pixels, max_pixels), max_pixels)
    return max(1, height // token_side), max(1, width // token_side)


def notes_on(probed: Probe, media: Media) -> Iterator[Note]:
    """Yields what is unusual about the file, and which of its options `media` does not follow."""
    options = probed.file.options
    yield from probed.notes
    if options.nframes and 0 < len(media.frames) < round_by_factor(options.nframes, FRAMES_PER_PAIR):
        yield Note("{} gives all that it has", "a video with fewer frames than nframes")
    if probed.video and options.nframes and options.fps:
        yield Note("{} is not used beside nframes", "a video's fps")
    if probed.video and (options.video_end or 0) > probed.video.end + 1:
        yield Note("{} ends with its video", "a range that is too long", "video_start and video_end are in seconds.")
