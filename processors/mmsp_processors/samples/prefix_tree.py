"""Merges samples that have a shared prefix into a tree, so that the prefix is computed once."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mmsp_processors.samples.sample import NO_TARGET, Sample, Segment, pack

# Below the root, a shorter shared prefix costs more in kernel launches than it saves.
_LEAST_SHARED = 8


def _shareable(sample: Sample, media_numbers: dict[str, int]) -> np.ndarray:
    """The ids before the first token with a target, with a negative id of its own for each image or video."""
    ids = sample.ids[: np.argmax(sample.targets != NO_TARGET)].copy()
    for span in sample.media_spans:
        ids[span.start : span.stop] = media_numbers.setdefault(span.media.key, -1 - len(media_numbers))
    return ids


def _common_length(prefixes: Sequence[np.ndarray], known: int) -> int:
    length = min(map(len, prefixes))
    for other in prefixes[1:]:
        differences = np.flatnonzero(prefixes[0][known:length] != other[known:length])
        length = known + int(differences[0]) if len(differences) else length
    return length


def merge(samples: Sequence[Sample]) -> Sample:
    """`samples` have one segment each. Equal ids and media give equal positions, so those need no comparing."""
    media_numbers: dict[str, int] = {}
    prefixes = [_shareable(sample, media_numbers) for sample in samples]
    pieces: list[Sample] = []
    segments: list[Segment] = []

    def add(sample: Sample, start: int, stop: int, parent: int | None, answer: int | None) -> int:
        place = segments[-1].stop if segments else 0
        cut = slice(start, stop)
        spans = tuple(part.moved(-start) for span in sample.media_spans if (part := span.within(start, stop)))
        pieces.append(Sample(sample.ids[cut], sample.targets[cut], sample.positions[:, cut], spans, ()))
        segments.append(Segment(place, place + stop - start, parent, answer))
        return len(segments) - 1

    # Each entry has some samples, their first token not yet placed, the length they are known to share, and a parent.
    waiting: list[tuple[list[int], int, int, int | None]] = [(list(range(len(samples))), 0, 0, None)]
    while waiting:
        members, start, known, parent = waiting.pop()
        first = samples[members[0]]
        if len(members) == 1:
            add(first, start, len(first), parent, first.segments[0].answer)
            continue
        common = _common_length([prefixes[member] for member in members], known)
        if common - start >= (1 if parent is None else _LEAST_SHARED):
            start, parent = common, add(first, start, common, parent, None)
        branches: dict[object, list[int]] = {}
        for member in members:
            following = prefixes[member][common] if common < len(prefixes[member]) else ("alone", member)
            branches.setdefault(following, []).append(member)
        waiting += [(branch, start, common, parent) for branch in reversed(branches.values())]
    return replace(pack(pieces), segments=tuple(segments))
