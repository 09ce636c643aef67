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
    """With `options.nframes` it takes `most` frames, if there are as many. A range is in a player's seconds."""
    bounds = {
        "video_start": _after_first_frame(options.video_start, video),
        "video_end": _after_first_frame(options.video_end, video),
    }
    start = max(0, bounds["video_start"] or 0)
    end = min(math.inf if bounds["video_end"] is None else bounds["video_end"], video.count / video.rate)
    if start < end and video.times is not None:
        return video.frames(_by_time(video.times, start, end, options, fps, most)), end - start
    try:
        first, last, total = calculate_video_frame_range(bounds, video.count, video.rate)
    except ValueError:
        until = "its end" if options.video_end is None else f"{options.video_end:g} s"
        problem = f"the video {path} has no two frames from {options.video_start or 0:g} s to {until}"
        late = f", and its picture begins at {video.start:.1f} s" if video.start else ""
        raise RowError(f"{problem}; it is {video.end:.1f} s long{late}") from None
    if total < FPS_MIN_FRAMES and total <= most - most % FRAMES_PER_PAIR and (total == 1 or not options.has_range):
        return video.frames(_fill_pair(list(range(total)))), total / video.rate
    asked = {"fps": fps, "min_frames": options.min_frames or FPS_MIN_FRAMES, "max_frames": total}
    count = smart_nframes(asked, total, video.rate) if fps < video.rate and not options.nframes else total
    return video.frames(_spread(first, last, min(count, most))), total / video.rate


def _after_first_frame(seconds: float | None, video: VideoIndex) -> float | None:
    if seconds is None or not video.start:
        return seconds
    return round(seconds - video.start, 6)  # Otherwise 2.3 less 2 would fall just short of the frame at 0.3.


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
