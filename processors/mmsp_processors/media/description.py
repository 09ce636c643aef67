"""Chooses the frames and the token grid of an image or a video, without decoding it."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from qwen_vl_utils.vision_process import IMAGE_MIN_TOKEN_NUM, MAX_RATIO, ceil_by_factor, round_by_factor, smart_resize

from mmsp_processors.conversation import MediaFile, MediaKind
from mmsp_processors.errors import RowError
from mmsp_processors.media.animation import identify, probe_animation
from mmsp_processors.media.images import MAX_PIXELS, image_notes, probe_image
from mmsp_processors.media.rules import FRAMES_PER_PAIR, VisionRules
from mmsp_processors.media.sampling import choose_from_file, choose_listed
from mmsp_processors.media.video import Frame, VideoIndex, probe_video
from mmsp_processors.media.view import ORDINARY, View
from mmsp_processors.notes import Note


@dataclass(frozen=True)
class MediaLimits:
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
    # None for an ordinary file, and in the records of release 0.1.0, which decode as they did then.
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
    """A video is taken for what its file holds. That is also true of a list of frames with one file in it."""
    path, *others = file.source if isinstance(file.source, tuple) else (file.source,)
    if others:
        sizes = [probe_image(frame) for frame in file.source]
        return Probe(file, *sizes[0], notes=image_notes(path))
    content = "still" if file.kind == "image" else identify(path)
    if content == "still":
        return Probe(file, *probe_image(path), notes=image_notes(path), is_still=True)
    video = probe_animation(path) if content == "animation" else probe_video(path)
    return Probe(file, video.height, video.width, video, video.notes)


def own_limits(file: MediaFile, limits: MediaLimits) -> MediaLimits:
    """The config's `limits`, with what the row or its dataset states about this file in their place."""
    options = file.options
    least = options.min_pixels or getattr(limits, f"{file.kind}_min_pixels")
    most = options.max_pixels or max(getattr(limits, f"{file.kind}_max_pixels"), options.min_pixels or 0)
    if options.resized_height:
        most = MAX_PIXELS
    if file.kind == "image":
        return replace(limits, image_min_pixels=least, image_max_pixels=most)
    frames = options.max_frames or max(limits.video_maxlen, ceil_by_factor(options.min_frames or 0, FRAMES_PER_PAIR))
    if options.nframes:
        frames = round_by_factor(options.nframes, FRAMES_PER_PAIR)
    rate = options.fps or limits.video_fps
    return replace(limits, video_min_pixels=least, video_max_pixels=most, video_fps=rate, video_maxlen=frames)


def _grid(found: Probe, min_pixels: int, max_pixels: int, side: int) -> tuple[int, int]:
    options = found.file.options
    height, width = options.resized_height or found.height, options.resized_width or found.width
    # qwen-vl-utils refuses a very thin picture, and can round its short side down to nothing.
    height, width = min(height, width * MAX_RATIO), min(width, height * MAX_RATIO)
    least = IMAGE_MIN_TOKEN_NUM * side**2 if options.resized_height else min_pixels
    height, width = smart_resize(height, width, side, min(least, max_pixels), max_pixels)
    return max(1, height // side), max(1, width // side)


def lay_out(found: Probe, limits: MediaLimits, rules: VisionRules, ceiling: MediaLimits | None = None) -> Media:
    """Chooses the frames and the size. The maxima of `ceiling` hold whatever the file's own options say."""
    source, options, limits = found.file.source, found.file.options, own_limits(found.shown, limits)
    ceiling, sources = ceiling or limits, source if isinstance(source, tuple) else (source,)
    if found.shown.kind == "image":
        most = min(limits.image_max_pixels, ceiling.image_max_pixels)
        return Media("image", sources, *_grid(found, limits.image_min_pixels, most, rules.token_side))
    rate, most_frames = limits.video_fps, min(limits.video_maxlen, ceiling.video_maxlen)
    if found.video is None:
        if options.has_range:
            raise RowError(f"a video of frames, from {sources[0]} on, has a time range; list only the range's frames")
        frames, seconds = choose_listed(len(sources), rate, most_frames, rules.timestamps)
        sources = tuple(sources[frame.number] for frame in frames)
    else:
        frames, seconds = choose_from_file(sources[0], found.video, options, rate, most_frames)
    least, most = limits.video_min_pixels, min(limits.video_max_pixels, ceiling.video_max_pixels)
    if options.total_pixels and not options.resized_height:
        most = min(most, max(options.total_pixels * FRAMES_PER_PAIR // len(frames), int(least * 1.05)))
    grid = _grid(found, least, most, rules.token_side)
    media = Media("video", sources, *grid, frames, seconds * FRAMES_PER_PAIR / len(frames))
    if found.video is None:
        return media
    view = None if found.video.view == ORDINARY else found.video.view
    return replace(media, from_video_file=True, plain=found.video.plain, view=view)


def notes_on(found: Probe, media: Media) -> Iterator[Note]:
    """What is unusual about the file, and which of its options `media` does not follow."""
    options = found.file.options
    yield from found.notes
    if options.nframes and 0 < len(media.frames) < round_by_factor(options.nframes, FRAMES_PER_PAIR):
        yield Note("{} gives all that it has", "a video with fewer frames than nframes")
    if found.video and options.nframes and options.fps:
        yield Note("{} is not used beside nframes", "a video's fps")
    if found.video and (options.video_end or 0) > found.video.end + 1:
        yield Note("{} ends with its video", "a range that is too long", "video_start and video_end are in seconds.")
