"""Decides how much of a row's text, frames and pixels to keep so that it fits `cutoff_len`."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace

from mmsp_processors.media.description import MediaLimits
from mmsp_processors.media.rules import FRAMES_PER_PAIR


def share_budget(prompt: int, answer: int, budget: int) -> tuple[int, int]:
    """The prompt and answer tokens to keep. A side under half the budget stays whole, or else both shrink alike."""
    if prompt + answer <= budget:
        return prompt, answer
    if 2 * answer < budget:
        kept = answer
    elif 2 * prompt < budget:
        kept = budget - prompt
    else:
        kept = int(budget * (answer / (prompt + answer)))
    return min(prompt, budget - kept), kept


def share_evenly(lengths: Sequence[int], budget: int) -> list[int]:
    """The tokens to keep of each length. Short ones stay whole, and the others get equal parts of what is left."""
    shares = list(lengths)
    shortest_first = sorted(range(len(lengths)), key=lengths.__getitem__)
    for done, place in enumerate(shortest_first):
        shares[place] = min(lengths[place], budget // (len(lengths) - done))
        budget -= shares[place]
    return shares


def widest(limits: Sequence[MediaLimits]) -> MediaLimits:
    return MediaLimits(**{name: max(getattr(each, name) for each in limits) for name in vars(limits[0])})


def narrowest(limits: Sequence[MediaLimits]) -> MediaLimits:
    return MediaLimits(**{name: min(getattr(each, name) for each in limits) for name in vars(limits[0])})


def fit_limits(limits: MediaLimits, fits: Callable[[MediaLimits], bool]) -> MediaLimits | None:
    """The most generous limits that fit: fewer frames first, then smaller pictures. None if nothing does."""

    def with_frame_pairs(frame_pairs: int) -> MediaLimits:
        return replace(limits, video_maxlen=frame_pairs * FRAMES_PER_PAIR)

    def with_pixels(pixels: int) -> MediaLimits:
        images, videos = min(pixels, limits.image_max_pixels), min(pixels, limits.video_max_pixels)
        return replace(with_frame_pairs(1), image_max_pixels=images, video_max_pixels=videos)

    def largest(narrowed: Callable[[int], MediaLimits], most: int) -> MediaLimits | None:
        value = bisect.bisect_left(range(1, most + 1), True, key=lambda value: not fits(narrowed(value)))
        return narrowed(value) if value else None

    most_pixels = max(limits.image_max_pixels, limits.video_max_pixels)
    return largest(with_frame_pairs, limits.video_maxlen // FRAMES_PER_PAIR) or largest(with_pixels, most_pixels)
