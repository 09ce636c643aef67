"""Works out a video's frame rate and frame times from the timestamps of its packets."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

import numpy as np

_JUMP_SECONDS = 10  # As in FFmpeg, a longer gap in a broadcast stream is a new clock, and not a still picture.
_STEADY_SECONDS = 0.1  # A camera that jitters or drops a frame is off by less, and is sampled as at inference.


class Timing(NamedTuple):
    rate: float  # The mean frame rate.
    times: np.ndarray | None = None  # Each frame's time in seconds, or None if the rate is constant.
    is_stated: bool = True  # Whether the timestamps agree with the frame rate in the header.


def find_jumps(decode_times: Sequence[int | None], tick: Fraction) -> list[int]:
    """The packets at which the clock starts anew, as it does where recordings were joined."""
    known = [(place, time) for place, time in enumerate(decode_times) if time is not None]
    longest = int(_JUMP_SECONDS / tick)
    jumps = [place for (_, before), (place, time) in pairwise(known) if not 0 <= time - before <= longest]
    return jumps if 2 * len(jumps) < len(known) - 1 else []  # Otherwise long gaps are its rate, as in a time-lapse.


def read_start(first: int | None, tick: Fraction | None, file_start: int | None) -> float:
    """The seconds from the start of the file, which may be that of its sound, to the frame with the timestamp `first`.

    `file_start` is in microseconds. A delay as short as an audio codec's own counts as none.
    """
    if first is None or tick is None or file_start is None:
        return 0.0
    delay = float(first * tick - Fraction(file_start, 1_000_000))
    return delay if round(delay, 3) > _STEADY_SECONDS else 0.0


def read_timing(runs: Sequence[np.ndarray], tick: Fraction, stated_rate: float) -> Timing:
    """`runs` are the sorted timestamps of each joined recording. They are laid end to end, as in a player."""
    steps = [np.diff(run) for run in runs]
    if not len(within := np.concatenate(steps)) or np.count_nonzero(within) < 0.9 * len(within):
        return Timing(stated_rate)  # The timestamps are too few, or too often equal, to be of use.
    usual = int(np.median(within))
    ticks = np.cumsum(np.concatenate([np.append(usual, part) for part in steps])) - usual
    times, span, numbers = ticks * float(tick), float(int(ticks[-1]) * tick), np.arange(len(ticks))
    # Timestamps are rounded, so the stated rate is the more exact one wherever they agree with it. A repeated
    # timestamp is off by a whole frame.
    slack = len(runs) * tick if within.all() else 1.5 / stated_rate
    is_stated = abs((len(ticks) - 1) / stated_rate - span) <= slack
    rate = stated_rate if is_stated else (len(ticks) - 1) / span
    if np.abs(times - numbers / rate).max() <= max(float(slack), 0.5 / rate, _STEADY_SECONDS):
        return Timing(rate, None, is_stated)
    # The last frame lasts as long as those just before it.
    return Timing(len(times) / (span + float(np.median(np.diff(times[-4:])))), times, False)
