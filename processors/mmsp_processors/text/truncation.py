"""Decides how much of a row's text, frames and pixels to keep so that it fits `cutoff_len`."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from mmsp_processors.media.description import MediaLimits
from mmsp_processors.media.rules import FRAMES_PER_PAIR


def share_budget(prompt: int, answer: int, budget: int) -> tuple[int, int]:
    """Returns the prompt and answer tokens to keep. A side under half the budget stays whole, or else both shrink."""
    if prompt + answer <= budget:
        return prompt, answer
    if 2 * answer < budget:
        answer_budget = answer
    elif 2 * prompt < budget:
        answer_budget = budget - prompt
    else:
        answer_budget = int(budget * (answer / (prompt + answer)))
    return min(prompt, budget - answer_budget), answer_budget


def share_evenly(lengths: Sequence[int], budget: int) -> list[int]:
    """Returns the tokens to keep of each length. Short ones stay whole, and the others share the rest equally."""
    shares = list(lengths)
    remaining = len(lengths)
    for index in sorted(range(len(lengths)), key=lambda index: lengths[index]):
        shares[index] = min(lengths[index], budget // remaining)
        budget -= shares[index]
        remaining -= 1
    return shares


def widest(limits: Sequence[MediaLimits]) -> MediaLimits:
    return _combined(limits, max)


def narrowest(limits: Sequence[MediaLimits]) -> MediaLimits:
    return _combined(limits, min)


def _combined(all_limits: Sequence[MediaLimits], choose: Callable[[list[Any]], Any]) -> MediaLimits:
    values = {}
    for name in vars(all_limits[0]):
        values[name] = choose([getattr(limits, name) for limits in all_limits])
    return MediaLimits(**values)


def fit_limits(limits: MediaLimits, fits: Callable[[MediaLimits], bool]) -> MediaLimits | None:
    """Returns the most generous limits that fit, or None. It tries fewer frames first, and then smaller pictures."""

    def with_frame_pairs(frame_pairs: int) -> MediaLimits:
        return replace(limits, video_maxlen=frame_pairs * FRAMES_PER_PAIR)

    def with_pixels(pixels: int) -> MediaLimits:
        return replace(
            with_frame_pairs(1),
            image_max_pixels=min(pixels, limits.image_max_pixels),
            video_max_pixels=min(pixels, limits.video_max_pixels),
        )

    frame_pairs = _largest(limits.video_maxlen // FRAMES_PER_PAIR, lambda count: fits(with_frame_pairs(count)))
    if frame_pairs:
        return with_frame_pairs(frame_pairs)
    pixels = _largest(max(limits.image_max_pixels, limits.video_max_pixels), lambda count: fits(with_pixels(count)))
    return with_pixels(pixels) if pixels else None


def _largest(most: int, fits: Callable[[int], bool]) -> int:
    """Returns the largest value from 1 to `most` that fits, by bisection, or 0 if none does."""
    return bisect.bisect_left(range(1, most + 1), True, key=lambda value: not fits(value))
