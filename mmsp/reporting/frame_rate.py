"""Tells the user when videos get fewer frames a second than `video_fps`, and which key holds them down."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mmsp.config.keys import MediaKeys
from mmsp.console import counted
from mmsp_processors.media.rules import FRAMES_PER_PAIR
from mmsp_processors.samples.stream import Record
from mmsp_processors.store.reading import Store
from mmsp_processors.store.tables import media_by_record


class Video(NamedTuple):
    """How a video was sampled."""

    frames: int
    seconds_per_pair: float
    is_shortened: bool  # Whether its row had to fit `cutoff_len`.


def videos_of_stores(stores: Iterable[Store]) -> Iterator[Video]:
    for store in stores:
        if store.report["videos"]:
            for media, shortened in zip(
                media_by_record(store.table), store.table["shortened"].to_pylist(), strict=True
            ):
                yield from (Video(item.frames, item.seconds_per_pair, bool(shortened)) for item in media if item.frames)


def videos_of_record(record: Record) -> list[Video]:
    return [
        Video(len(item.frames), item.seconds_per_unit, bool(record.shortened)) for item in record.media if item.frames
    ]


def _wanted_frames(video: Video, keys: MediaKeys) -> int:
    seconds = video.frames / FRAMES_PER_PAIR * video.seconds_per_pair
    return math.floor(seconds * keys.video_fps / FRAMES_PER_PAIR + 1e-6) * FRAMES_PER_PAIR


def about_frame_rate(videos: Iterable[Video], keys: MediaKeys) -> Iterator[str]:
    """Says nothing of a video that its row's own options, or its own frame rate, hold down."""
    videos = list(videos)
    most_frames = keys.video_maxlen // FRAMES_PER_PAIR * FRAMES_PER_PAIR
    sparse = [video for video in videos if video.frames < _wanted_frames(video, keys)]
    by_key = {
        f"video_maxlen {keys.video_maxlen}": [video for video in sparse if video.frames == most_frames],
        "cutoff_len": [video for video in sparse if video.frames != most_frames and video.is_shortened],
    }
    for key, held in by_key.items():
        if not held:
            continue
        interval = max(video.seconds_per_pair for video in held) / FRAMES_PER_PAIR
        rate = f"one frame in {interval:.3g} s" if interval > 1 else f"{1 / interval:.3g} frames a second"
        wanted = max(_wanted_frames(video, keys) for video in held)
        subject = f"{len(held):,} of {counted(len(videos), 'video')}" if len(videos) > 1 else "the video"
        advice = f"video_maxlen {wanted}, and a cutoff_len that holds those frames"
        if wanted <= most_frames:
            advice = "a higher cutoff_len, or a lower video_max_pixels"
        yield (
            f"{key} holds {subject} below video_fps {keys.video_fps:g}, down to {rate}. The full rate needs {advice}."
        )
