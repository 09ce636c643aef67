"""Chooses the frames and the token grid of an image or a video, without decoding it."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from qwen_vl_utils.vision_process import FPS_MIN_FRAMES, MAX_RATIO, smart_nframes, smart_resize

from mmsp_processors.conversation import MediaFile, MediaKind
from mmsp_processors.media.images import probe_image
from mmsp_processors.media.rules import FRAMES_PER_PAIR, VisionRules
from mmsp_processors.media.video import Frame, VideoIndex, probe_video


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
        return hashlib.sha256(repr(self).encode(errors="backslashreplace")).hexdigest()[:32]


@dataclass(frozen=True)
class Probe:
    """The size of a media file's pictures and a video's index, read from headers and packets."""

    file: MediaFile
    height: int
    width: int
    video: VideoIndex | None = None


def probe(file: MediaFile) -> Probe:
    if isinstance(file.source, tuple):
        sizes = [probe_image(path) for path in file.source]
        return Probe(file, *sizes[0])
    if file.kind == "image":
        return Probe(file, *probe_image(file.source))
    video = probe_video(file.source)
    return Probe(file, video.height, video.width, video)


def choose_frames(total: int, rate: float, limits: MediaLimits) -> list[int]:
    """An even number of frame indices over the whole clip, by qwen-vl-utils' rule but without its caps."""
    if total < FPS_MIN_FRAMES and total <= limits.video_maxlen // FRAMES_PER_PAIR * FRAMES_PER_PAIR:
        return _fill_pair(list(range(total)))
    asked = {"fps": limits.video_fps, "max_frames": total}
    count = smart_nframes(asked, total, rate) if limits.video_fps < rate else total
    return _spread(total, min(count, limits.video_maxlen))


def choose_frames_by_time(times: np.ndarray, seconds: float, limits: MediaLimits) -> list[int]:
    """For a variable frame rate, takes the frames on screen at evenly spaced times. A frame may be taken twice."""
    steps = np.diff(times)
    rate = min(limits.video_fps, 1 / steps[steps > 0].min())
    count = min(max(int(seconds * rate + 1e-6), FPS_MIN_FRAMES), limits.video_maxlen)
    moments = np.linspace(0, times[-1], count - count % FRAMES_PER_PAIR)
    return (np.searchsorted(times, moments + 1e-6, side="right") - 1).tolist()


def _spread(total: int, count: int) -> list[int]:
    count -= count % FRAMES_PER_PAIR
    # In float32, as qwen-vl-utils does it: a near tie must round the same way.
    return torch.linspace(0, total - 1, count).round().long().clamp(max=total - 1).tolist()


def _fill_pair(indices: list[int]) -> list[int]:
    return indices + indices[-1:] * (len(indices) % FRAMES_PER_PAIR)


def _grid(found: Probe, min_pixels: int, max_pixels: int, side: int) -> tuple[int, int]:
    # qwen-vl-utils refuses a very thin picture, and can round its short side down to nothing.
    height, width = min(found.height, found.width * MAX_RATIO), min(found.width, found.height * MAX_RATIO)
    height, width = smart_resize(height, width, side, min(min_pixels, max_pixels), max_pixels)
    return max(1, height // side), max(1, width // side)


def lay_out(found: Probe, limits: MediaLimits, rules: VisionRules) -> Media:
    """Chooses the frames and the size within `limits`."""
    source = found.file.source
    sources = source if isinstance(source, tuple) else (source,)
    if found.file.kind == "image":
        grid = _grid(found, limits.image_min_pixels, limits.image_max_pixels, rules.token_side)
        return Media("image", sources, *grid)
    grid = _grid(found, limits.video_min_pixels, limits.video_max_pixels, rules.token_side)
    if found.video is None:
        # Listed frames are taken to be sampled at `video_fps` already.
        indices = _fill_pair(list(range(len(sources))))
        seconds = len(indices) / limits.video_fps
        if len(indices) > limits.video_maxlen:
            indices = _spread(len(sources), limits.video_maxlen)
        frames = tuple(Frame(index, index / limits.video_fps) for index in indices)
        sources = tuple(sources[index] for index in indices)
    else:
        seconds = found.video.count / found.video.rate
        if found.video.times is None:
            frames = found.video.frames(choose_frames(found.video.count, found.video.rate, limits))
        else:
            frames = found.video.frames(choose_frames_by_time(found.video.times, seconds, limits))
    seconds_per_pair, plain = seconds * FRAMES_PER_PAIR / len(frames), bool(found.video and found.video.plain)
    return Media("video", sources, *grid, frames, seconds_per_pair, bool(found.video), plain)
