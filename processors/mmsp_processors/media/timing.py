"""Works out a video's frame rate and frame times from the timestamps of its packets."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

import numpy as np

_JUMP_SECONDS = 10  # As in FFmpeg, a longer gap in a broadcast stream is a new clock, and not a still picture.
_STEADY_SECONDS = 0.1  # A camera that jitters or drops a frame is off by less, and is sampled as at inference.
_LEAST_DISTINCT_SHARE = 0.9  # Timestamps are of no use if fewer of them differ from the one before.


class Timing(NamedTuple):
    rate: float  # The mean frame rate.
    times: np.ndarray | None = None  # Each frame's time in seconds, or None if the rate is constant.
    is_stated: bool = True  # Whether the timestamps agree with the frame rate in the header.


def find_jumps(decode_times: Sequence[int | None], tick: Fraction) -> list[int]:
    """Returns the indices of the packets at which the clock starts anew, as it does where recordings were joined."""
    timed = [(index, time) for index, time in enumerate(decode_times) if time is not None]
    longest_gap = int(_JUMP_SECONDS / tick)
    jumps = [index for (_, before), (index, time) in pairwise(timed) if not 0 <= time - before <= longest_gap]
    gaps = len(timed) - 1
    return jumps if 2 * len(jumps) < gaps else []  # Otherwise long gaps are the video's rate, as in a time-lapse.


def read_start(first: int | None, tick: Fraction | None, file_start: int | None) -> float:
    """Returns the seconds from the start of the file, which may be that of its sound, to the timestamp `first`.

    `file_start` is in microseconds. A delay as short as an audio codec's own counts as none.
    """
    if first is None or tick is None or file_start is None:
        return 0.0
    delay = float(first * tick - Fraction(file_start, 1_000_000))
    return delay if round(delay, 3) > _STEADY_SECONDS else 0.0


def read_timing(runs: Sequence[np.ndarray], tick: Fraction, stated_rate: float) -> Timing:
    """Returns the timing of `runs`, which are the sorted timestamps of each joined recording.

    The runs are laid end to end, as in a player. `tick` is the seconds of one unit of the timestamps.
    """
    gaps_by_run = [np.diff(run) for run in runs]
    gaps = np.concatenate(gaps_by_run)
    if not len(gaps) or np.count_nonzero(gaps) < _LEAST_DISTINCT_SHARE * len(gaps):
        return Timing(stated_rate)
    usual_gap = int(np.median(gaps))  # Each run follows the one before after this gap.
    joined_gaps = np.concatenate([np.append(usual_gap, run_gaps) for run_gaps in gaps_by_run])
    ticks = np.cumsum(joined_gaps) - usual_gap
    times = ticks * float(tick)
    span = float(int(ticks[-1]) * tick)
    count = len(ticks)

    # Timestamps are rounded, so the stated rate is the more exact one wherever they agree with it. A repeated
    # timestamp is off by a whole frame.
    slack = len(runs) * tick if gaps.all() else 1.5 / stated_rate
    is_stated = abs((count - 1) / stated_rate - span) <= slack
    rate = stated_rate if is_stated else (count - 1) / span
    largest_deviation = np.abs(times - np.arange(count) / rate).max()
    if largest_deviation <= max(float(slack), 0.5 / rate, _STEADY_SECONDS):
        return Timing(rate, times=None, is_stated=is_stated)
    last_duration = float(np.median(np.diff(times[-4:])))  # The last frame lasts as long as those just before it.
    return Timing(count / (span + last_duration), times, is_stated=False)
