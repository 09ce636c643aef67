"""Chooses the frames of a video, or of a time range of it, by the rules of qwen-vl-utils."""

import math

import numpy as np
import torch
from qwen_vl_utils.vision_process import FPS_MIN_FRAMES, calculate_video_frame_range, ceil_by_factor, smart_nframes

from mmsp_processors.conversation import MediaOptions
from mmsp_processors.errors import RowError
from mmsp_processors.media.rules import FRAMES_PER_PAIR
from mmsp_processors.media.video import Frame, VideoIndex

Choice = tuple[tuple[Frame, ...], float]  # An even number of frames, and the seconds that they stand for.


def choose_listed(total: int, fps: float, most: int, shows_times: bool) -> Choice:
    """Listed frames are taken to be sampled at `fps` already."""
    filled = _fill_pair(list(range(total)))
    numbers = places = filled if len(filled) <= most else _spread(0, total - 1, most)
    if shows_times and numbers is filled:
        places = list(range(len(filled)))  # qwen-vl-utils gives a repeated last frame the next frame's time.
    return tuple(Frame(number, place / fps) for number, place in zip(numbers, places, strict=True)), len(filled) / fps


def choose_from_file(path: str, video: VideoIndex, options: MediaOptions, fps: float, most: int) -> Choice:
    """With `options.nframes` it takes `most` frames, if there are as many. Times count from the start of the file."""
    duration = video.count / video.rate
    start, end = options.video_start or 0, min(math.inf if options.video_end is None else options.video_end, duration)
    if start < end and video.times is not None:
        return video.frames(_by_time(video.times, start, end, options, fps, most)), end - start
    bounds = {"video_start": options.video_start, "video_end": options.video_end}
    try:
        first, last, total = calculate_video_frame_range(bounds, video.count, video.rate)
    except ValueError:
        until = "its end" if options.video_end is None else f"{options.video_end:g} s"
        problem = f"the video {path} has no two frames from {start:g} s to {until}"
        raise RowError(f"{problem}; it is {duration:.1f} s long") from None
    if total < FPS_MIN_FRAMES and total <= most - most % FRAMES_PER_PAIR and (total == 1 or not options.has_range):
        return video.frames(_fill_pair(list(range(total)))), total / video.rate
    asked = {"fps": fps, "min_frames": options.min_frames or FPS_MIN_FRAMES, "max_frames": total}
    count = smart_nframes(asked, total, video.rate) if fps < video.rate and not options.nframes else total
    return video.frames(_spread(first, last, min(count, most))), total / video.rate


def _by_time(times: np.ndarray, start: float, end: float, options: MediaOptions, fps: float, most: int) -> list[int]:
    """For a variable frame rate, takes the frames on screen at evenly spaced times. A frame may be taken twice."""
    steps = np.diff(times)
    rate = min(fps, 1 / steps[steps > 0].min())
    least = ceil_by_factor(options.min_frames or FPS_MIN_FRAMES, FRAMES_PER_PAIR)
    count = most if options.nframes else min(max(int((end - start) * rate + 1e-6), least), most)
    moments = np.linspace(start, min(end, times[-1]), count - count % FRAMES_PER_PAIR).clip(start)
    return (np.searchsorted(times, moments + 1e-6, side="right") - 1).tolist()


def _spread(first: int, last: int, count: int) -> list[int]:
    count -= count % FRAMES_PER_PAIR
    # In float32, as qwen-vl-utils does it: a near tie must round the same way.
    return torch.linspace(first, last, count).round().long().clamp(first, last).tolist()


def _fill_pair(numbers: list[int]) -> list[int]:
    return numbers + numbers[-1:] * (len(numbers) % FRAMES_PER_PAIR)
