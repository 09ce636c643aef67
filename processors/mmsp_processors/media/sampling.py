"""Chooses the frames of a video, or of a time range of it, by the rules of qwen-vl-utils."""

import numpy as np
import torch
from qwen_vl_utils.vision_process import FPS_MIN_FRAMES, calculate_video_frame_range, ceil_by_factor, smart_nframes

from mmsp_processors.conversation import MediaOptions
from mmsp_processors.errors import RowError
from mmsp_processors.media.rules import FRAMES_PER_PAIR
from mmsp_processors.media.video import Frame, VideoIndex

Choice = tuple[tuple[Frame, ...], float]  # An even number of frames, and the seconds that they stand for.


def choose_listed(total: int, fps: float, max_frames: int, shows_times: bool) -> Choice:
    """Chooses among a list of `total` frames, which are taken to be sampled at `fps` already."""
    numbers = _fill_pair(list(range(total)))
    seconds = len(numbers) / fps
    if len(numbers) > max_frames:
        numbers = _spread(0, total - 1, max_frames)
    elif shows_times:
        # qwen-vl-utils gives a repeated last frame the next frame's time.
        return tuple(Frame(number, index / fps) for index, number in enumerate(numbers)), seconds
    return tuple(Frame(number, number / fps) for number in numbers), seconds


def choose_from_file(path: str, video: VideoIndex, options: MediaOptions, fps: float, max_frames: int) -> Choice:
    """Chooses among a file's frames. A range in the `options` is in a player's seconds.

    With `options.nframes` it takes `max_frames`, if there are as many.
    """
    range_start = _after_first_frame(options.video_start, video)
    range_end = _after_first_frame(options.video_end, video)
    start = max(0, range_start or 0)
    end = video.count / video.rate
    if range_end is not None:
        end = min(range_end, end)
    if start < end and video.times is not None:
        return video.frames(_by_time(video.times, start, end, options, fps, max_frames)), end - start

    try:
        bounds = {"video_start": range_start, "video_end": range_end}
        first, last, total = calculate_video_frame_range(bounds, video.count, video.rate)
    except ValueError:
        raise _empty_range(path, video, options) from None
    seconds = total / video.rate
    is_tiny = total < FPS_MIN_FRAMES and total <= _in_whole_pairs(max_frames)
    if is_tiny and (total == 1 or not options.has_range):
        return video.frames(_fill_pair(list(range(total)))), seconds
    count = total
    if fps < video.rate and not options.nframes:
        wanted = {"fps": fps, "min_frames": options.min_frames or FPS_MIN_FRAMES, "max_frames": total}
        count = smart_nframes(wanted, total, video.rate)
    return video.frames(_spread(first, last, min(count, max_frames))), seconds


def _empty_range(path: str, video: VideoIndex, options: MediaOptions) -> RowError:
    until = "its end" if options.video_end is None else f"{options.video_end:g} s"
    problem = f"the video {path} has no two frames from {options.video_start or 0:g} s to {until}"
    late_start = f", and its picture begins at {video.start:.1f} s" if video.start else ""
    return RowError(f"{problem}; it is {video.end:.1f} s long{late_start}")


def _after_first_frame(seconds: float | None, video: VideoIndex) -> float | None:
    """Turns a time on a player's clock into the seconds after the video's first frame."""
    if seconds is None or not video.start:
        return seconds
    return round(seconds - video.start, 6)  # Otherwise 2.3 less 2 would fall just short of the frame at 0.3.


def _by_time(
    times: np.ndarray, start: float, end: float, options: MediaOptions, fps: float, max_frames: int
) -> list[int]:
    """For a variable frame rate, takes the frames on screen at evenly spaced times. A frame may be taken twice."""
    intervals = np.diff(times)
    highest_rate = 1 / intervals[intervals > 0].min()
    count = max_frames
    if not options.nframes:
        at_rate = int((end - start) * min(fps, highest_rate) + 1e-6)
        min_frames = ceil_by_factor(options.min_frames or FPS_MIN_FRAMES, FRAMES_PER_PAIR)
        count = min(max(at_rate, min_frames), max_frames)
    moments = np.linspace(start, min(end, times[-1]), _in_whole_pairs(count)).clip(start)
    return (np.searchsorted(times, moments + 1e-6, side="right") - 1).tolist()


def _spread(first: int, last: int, count: int) -> list[int]:
    # This is in float32, as in qwen-vl-utils, since a near tie must round the same way.
    return torch.linspace(first, last, _in_whole_pairs(count)).round().long().clamp(first, last).tolist()


def _in_whole_pairs(frames: int) -> int:
    return frames - frames % FRAMES_PER_PAIR


def _fill_pair(numbers: list[int]) -> list[int]:
    """Repeats the last of an odd number of frames."""
    return [*numbers, numbers[-1]] if len(numbers) % FRAMES_PER_PAIR else numbers
