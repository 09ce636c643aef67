"""Tells the user when videos get fewer frames a second than `video_fps`, and which key holds them down."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from mmsp.config.keys import MediaKeys
from mmsp.console import counted
from mmsp_processors.media.rules import FRAMES_PER_PAIR
from mmsp_processors.samples.stream import Record
from mmsp_processors.store.reading import Store
from mmsp_processors.store.tables import media_by_record


class Video(NamedTuple):
    """Says how a video was sampled."""

    frames: int
    seconds_per_pair: float
    is_shortened: bool  # Whether its row had to fit `cutoff_len`.


def videos_of_stores(stores: Iterable[Store]) -> Iterator[Video]:
    for store in stores:
        if not store.report["videos"]:
            continue
        shortenings = store.table["shortened"].to_pylist()
        for media, shortened in zip(media_by_record(store.table), shortenings, strict=True):
            for medium in media:
                if medium.frames:
                    yield Video(medium.frames, medium.seconds_per_pair, is_shortened=bool(shortened))


def videos_of_record(record: Record) -> list[Video]:
    is_shortened = bool(record.shortened)
    return [Video(len(media.frames), media.seconds_per_unit, is_shortened) for media in record.media if media.frames]


def about_frame_rate(videos: Iterable[Video], keys: MediaKeys) -> Iterator[str]:
    """Yields a notice for each key that holds videos down. A row's own options, or a file's own rate, get none."""
    videos = list(videos)
    most_frames = _most_frames(keys)
    too_sparse = [video for video in videos if video.frames < _wanted_frames(video, keys)]
    at_maxlen = [video for video in too_sparse if video.frames == most_frames]
    shortened = [video for video in too_sparse if video.frames != most_frames and video.is_shortened]
    if at_maxlen:
        yield _notice(f"video_maxlen {keys.video_maxlen}", at_maxlen, len(videos), keys)
    if shortened:
        yield _notice("cutoff_len", shortened, len(videos), keys)


def _most_frames(keys: MediaKeys) -> int:
    return keys.video_maxlen // FRAMES_PER_PAIR * FRAMES_PER_PAIR


def _wanted_frames(video: Video, keys: MediaKeys) -> int:
    """Returns the frames that the video would have at `video_fps`, in whole pairs."""
    seconds = video.frames / FRAMES_PER_PAIR * video.seconds_per_pair
    pairs = math.floor(seconds * keys.video_fps / FRAMES_PER_PAIR + 1e-6)
    return pairs * FRAMES_PER_PAIR


def _notice(cause: str, held_down: Sequence[Video], total_videos: int, keys: MediaKeys) -> str:
    interval = max(video.seconds_per_pair for video in held_down) / FRAMES_PER_PAIR
    rate = f"one frame in {interval:.3g} s" if interval > 1 else f"{1 / interval:.3g} frames a second"
    subject = f"{len(held_down):,} of {counted(total_videos, 'video')}" if total_videos > 1 else "the video"
    wanted = max(_wanted_frames(video, keys) for video in held_down)
    if wanted <= _most_frames(keys):
        advice = "a higher cutoff_len, or a lower video_max_pixels"
    else:
        advice = f"video_maxlen {wanted}, and a cutoff_len that holds those frames"
    return f"{cause} holds {subject} below video_fps {keys.video_fps:g}, down to {rate}. The full rate needs {advice}."
