"""Loads a rank's frame pairs: as features where the cache has them, and as decoded frames where not."""

import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from queue import Empty, PriorityQueue
from threading import Event

import numpy as np
import torch

from mmsp.data.feature_cache import FeatureCache, FramePairs
from mmsp_processors.media.description import Media
from mmsp_processors.media.pixels import Decoding, empty_patches, fill_patches
from mmsp_processors.media.rules import FRAMES_PER_PAIR, VisionRules


@dataclass(frozen=True, eq=False)
class Frames:
    fresh: FramePairs  # The tower has to encode these frame pairs.
    patches: torch.Tensor  # The pixels of the fresh frame pairs.
    cached: torch.Tensor | None  # The features of the others.
    rows: np.ndarray  # It gives each token's row in the fresh features followed by the cached ones.


def load_frames(
    frame_pairs: FramePairs,
    rules: VisionRules | None,
    cache: FeatureCache | None,
    how: Decoding,
    threads: int,
    pinned: bool = False,
) -> Frames:
    """With `pinned`, the tensors are in pinned memory, from which a GPU copies while the host goes on."""
    fresh = []
    cached = []
    is_cached = []
    token_counts = []
    for media, chosen in frame_pairs:
        missing = []
        for frame_pair in chosen:
            features = cache.read(media, frame_pair) if cache else None
            if features is None:
                missing.append(frame_pair)
            else:
                cached.append(features)
            is_cached.append(features is not None)
            token_counts.append(media.frame_pair_tokens)
        if missing:
            fresh.append((media, missing))
    token_is_cached = np.repeat(np.array(is_cached, dtype=bool), np.array(token_counts, dtype=np.int64))
    fresh_first = np.argsort(token_is_cached, kind="stable")
    patches = torch.empty(0, dtype=torch.uint8)
    if fresh and rules:
        patches = _decode(fresh, rules, how, threads, pinned)
    return Frames(fresh, patches, _joined(cached, pinned) if cached else None, rows=np.argsort(fresh_first))


def _joined(features: list[torch.Tensor], pinned: bool) -> torch.Tensor:
    out = torch.empty(sum(map(len, features)), features[0].shape[1], dtype=features[0].dtype, pin_memory=pinned)
    return torch.cat(features, out=out)


def _decode(frame_pairs: FramePairs, rules: VisionRules, how: Decoding, threads: int, pinned: bool) -> torch.Tensor:
    jobs = split_frame_pairs(frame_pairs, threads)
    tokens = [len(chosen) * media.frame_pair_tokens for media, chosen in jobs]
    patches = empty_patches(sum(tokens), rules, pinned)
    parts = patches.split([count * rules.merge_size**2 for count in tokens])
    # Threads that no job is left for go to the codecs, which use them less well.
    codec_threads = max(1, threads // len(jobs))
    steps = [fill_patches(part, *job, rules, how, codec_threads) for job, part in zip(jobs, parts, strict=True)]
    sizes = [(len(chosen), _frames_spanned(media)) for media, chosen in jobs]
    _finish_together(steps, sizes, min(threads, len(jobs)))
    return patches


def _frames_spanned(media: Media) -> float:
    """Returns how many of the file's frames a frame pair spans, which measures the work of decoding it."""
    if not media.from_video_file:
        return 1
    return (media.frames[-1].number - media.frames[0].number + 1) / media.frame_pairs


def split_frame_pairs(frame_pairs: FramePairs, threads: int) -> FramePairs:
    """Cuts the frame pairs, in their order, into jobs of about half a thread's share where a file allows it.

    A video is cut only at keyframes, since a job that began between two would decode again all frames since the first.
    """
    if threads == 1:
        return frame_pairs
    all_work = sum(len(chosen) * _frames_spanned(media) for media, chosen in frame_pairs)
    most_work = all_work / (2 * threads)
    jobs = []
    for media, chosen in frame_pairs:
        job: list[int] = []
        for run in _by_keyframe(media, chosen):
            if job and (len(job) + len(run)) * _frames_spanned(media) > most_work:
                jobs.append((media, job))
                job = []
            job += run
        jobs.append((media, job))
    return jobs


def _by_keyframe(media: Media, chosen: Sequence[int]) -> list[list[int]]:
    if not media.from_video_file:
        return [[frame_pair] for frame_pair in chosen]
    return [list(run) for _, run in groupby(chosen, lambda pair: media.frames[pair * FRAMES_PER_PAIR].keyframe)]


def _finish_together(jobs: Sequence[Iterator[None]], sizes: Sequence[tuple[int, float]], threads: int) -> None:
    """Exhausts the jobs, longest first. `sizes` has each one's number of steps and the cost of a step.

    The last few take turns, so that no thread idles while another ends a job alone. Until then a job is run to its end,
    since each that has begun holds an open decoder.
    """
    # Each item is a job's negated remaining cost, and its number.
    waiting: PriorityQueue[tuple[float, int]] = PriorityQueue()
    for number, (steps, cost) in enumerate(sizes):
        waiting.put((-steps * cost, number))
    failed = Event()

    def work() -> None:
        with suppress(Empty):
            while not failed.is_set():
                priority, number = waiting.get_nowait()
                for _ in jobs[number]:
                    priority += sizes[number][1]
                    if waiting.qsize() <= threads or failed.is_set():
                        waiting.put((priority, number))
                        break

    with ThreadPoolExecutor(threads, initializer=_give_way) as pool:
        try:
            for worker in as_completed([pool.submit(work) for _ in range(threads)]):
                worker.result()
        finally:
            failed.set()


def _give_way() -> None:
    """Decoding fills every core, and the threads that train must not wait for one."""
    if sys.platform == "linux":  # Elsewhere a priority is the whole process's.
        with suppress(OSError):
            os.nice(10)
