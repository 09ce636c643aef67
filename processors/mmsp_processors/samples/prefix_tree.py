"""Merges samples that have a shared prefix into a tree, so that the prefix is computed once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mmsp_processors.samples.sample import NO_TARGET, Sample, Segment, pack

# Below the root, a shorter shared prefix costs more in kernel launches than it saves.
_LEAST_SHARED = 8


class _Subtree(NamedTuple):
    """Samples that are still to be placed under one parent."""

    members: list[int]  # Their indices.
    start: int  # Their first token that no segment holds yet.
    known_common: int  # They are known to share this many tokens.
    parent: int | None


def merge(samples: Sequence[Sample]) -> Sample:
    """Merges samples of one segment each into a tree.

    Equal ids and media give equal positions, so those need no comparing.
    """
    media_ids: dict[str, int] = {}
    prefixes = [_shareable_prefix(sample, media_ids) for sample in samples]
    pieces: list[Sample] = []
    segments: list[Segment] = []

    def add_segment(piece: Sample, parent: int | None, answer: int | None) -> int:
        start = segments[-1].stop if segments else 0
        pieces.append(piece)
        segments.append(Segment(start, start + len(piece), parent, answer))
        return len(segments) - 1

    stack = [_Subtree(list(range(len(samples))), start=0, known_common=0, parent=None)]
    while stack:
        members, start, known_common, parent = stack.pop()
        first = samples[members[0]]
        if len(members) == 1:
            add_segment(_piece(first, start, len(first)), parent, first.segments[0].answer)
            continue
        common = common_length([prefixes[member] for member in members], known_common)
        least_shared = 1 if parent is None else _LEAST_SHARED
        if common - start >= least_shared:
            parent = add_segment(_piece(first, start, common), parent, answer=None)
            start = common
        # The first branch goes on top, so that the segments come in depth-first order.
        for branch in reversed(_branches(members, prefixes, common)):
            stack.append(_Subtree(branch, start, common, parent))
    return replace(pack(pieces), segments=tuple(segments))


def comparable_ids(sample: Sample, media_ids: dict[str, int]) -> np.ndarray:
    """Returns the sample's ids, in which each image or video has a negative id of its own from `media_ids`."""
    ids = sample.ids.copy()
    for span in sample.media_spans:
        ids[span.start : span.stop] = media_ids.setdefault(span.media.key, -1 - len(media_ids))
    return ids


def _shareable_prefix(sample: Sample, media_ids: dict[str, int]) -> np.ndarray:
    """Returns the comparable ids before the first token with a target."""
    first_target = np.argmax(sample.targets != NO_TARGET)
    return comparable_ids(sample, media_ids)[:first_target]


def common_length(prefixes: Sequence[np.ndarray], known_common: int = 0) -> int:
    """Returns how many ids they all begin with."""
    first, *others = prefixes
    length = min(map(len, prefixes))
    for other in others:
        differences = np.flatnonzero(first[known_common:length] != other[known_common:length])
        if len(differences):
            length = known_common + int(differences[0])
    return length


def _branches(members: list[int], prefixes: Sequence[np.ndarray], common: int) -> list[list[int]]:
    """Groups samples by the token after their `common` ones. A sample with nothing more to share stands alone."""
    by_next_token: dict[object, list[int]] = {}
    for member in members:
        prefix = prefixes[member]
        key = prefix[common] if common < len(prefix) else ("alone", member)
        by_next_token.setdefault(key, []).append(member)
    return list(by_next_token.values())


def _piece(sample: Sample, start: int, stop: int) -> Sample:
    """Returns the tokens [start, stop) of a sample, without any segment."""
    spans = []
    for span in sample.media_spans:
        if part := span.within(start, stop):
            spans.append(part.moved(-start))
    tokens = slice(start, stop)
    return Sample(sample.ids[tokens], sample.targets[tokens], sample.positions[:, tokens], tuple(spans), segments=())
