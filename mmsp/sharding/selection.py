"""Which tokens and which frames of a packed sample a rank holds. Pure: nothing is decoded."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, islice

import numpy as np

from mmsp.sharding.layout import Span, token_places
from mmsp_processors.media.description import Media
from mmsp_processors.samples.sample import NO_TARGET, Sample
from mmsp_processors.samples.stream import MediaSpan


@dataclass(frozen=True, eq=False)
class Selection:
    """Rows count the rank's own tokens, in the order of the stream."""

    places: np.ndarray  # Where each row stands in the sample.
    scored_rows: np.ndarray  # The rows that have a target.
    answers: np.ndarray  # The answer that each of those belongs to.
    answer_places: np.ndarray  # Where each of those stands among its answer's targets.
    frame_pairs: tuple[tuple[Media, tuple[int, ...]], ...]  # What to decode and encode, each once.
    media_rows: np.ndarray  # The rows that are media tokens,
    feature_rows: np.ndarray  # and the row of each in the features of `frame_pairs`.
    filled_rows: np.ndarray | None = None  # Where other ranks encode some: which of `media_rows` those are for.

    def without_frames(self) -> "Selection":
        """Returns the same tokens, whose media features are all left to other ranks."""
        nothing = np.empty(0, dtype=np.int64)
        return replace(self, frame_pairs=(), feature_rows=nothing, filled_rows=nothing)

    def with_frames_of(self, place: int, ranks: int) -> "Selection":
        """For one of several ranks that hold these same tokens."""
        sizes = np.array([media.frame_pair_tokens for media, chosen in self.frame_pairs for _ in chosen], dtype=int)
        owners = (np.cumsum(sizes) - sizes / 2) * ranks // max(1, sizes.sum())
        first, stop, is_own = sizes[owners < place].sum(), sizes[owners <= place].sum(), iter(owners == place)
        own = [(media, tuple(compress(chosen, [*islice(is_own, len(chosen))]))) for media, chosen in self.frame_pairs]
        filled = np.flatnonzero((first <= self.feature_rows) & (self.feature_rows < stop))
        frame_pairs = tuple((media, chosen) for media, chosen in own if chosen)
        return replace(
            self, frame_pairs=frame_pairs, feature_rows=self.feature_rows[filled] - first, filled_rows=filled
        )


def select_tokens(sample: Sample, spans: Sequence[Span], all_media: bool = False) -> Selection:
    places = token_places(spans)
    has_target = sample.targets != NO_TARGET
    scored_rows = np.flatnonzero(has_target[places])
    segments = [sample.segments[span.segment] for span in spans]
    lengths = [span.stop - span.start for span in spans]
    answers = np.repeat(np.array([segment.answer or 0 for segment in segments], dtype=np.int64), lengths)
    # All targets of an answer lie in its last segment, so they are counted from that one's start.
    starts = np.repeat(np.array([segment.start for segment in segments], dtype=np.int64), lengths)
    targets = np.flatnonzero(has_target)
    answer_places = np.searchsorted(targets, places[scored_rows]) - np.searchsorted(targets, starts[scored_rows])
    media_spans = _spans_within(sample.media_spans, spans)
    frame_pairs = _frame_pairs(sample.media_spans if all_media else media_spans)
    first_rows, count = {}, 0
    for media, chosen in frame_pairs:
        first_rows[media.key] = count, chosen
        count += len(chosen) * media.frame_pair_tokens
    feature_rows = []
    for medium in media_spans:
        first, chosen = first_rows[medium.media.key]
        skipped = medium.frame_pairs.start - bisect_left(chosen, medium.frame_pairs.start)
        start = first + medium.offset - skipped * medium.media.frame_pair_tokens
        feature_rows.append(start + np.arange(medium.stop - medium.start))
    media_rows = np.searchsorted(places, _joined([np.arange(medium.start, medium.stop) for medium in media_spans]))
    return Selection(
        places=places,
        scored_rows=scored_rows,
        answers=answers[scored_rows],
        answer_places=answer_places,
        frame_pairs=frame_pairs,
        media_rows=media_rows,
        feature_rows=_joined(feature_rows),
    )


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, dtype=np.int64), *parts])


def _spans_within(media_spans: Sequence[MediaSpan], spans: Sequence[Span]) -> list[MediaSpan]:
    starts, stops = [medium.start for medium in media_spans], [medium.stop for medium in media_spans]
    return [
        part
        for span in spans
        for medium in media_spans[bisect_right(stops, span.start) : bisect_left(starts, span.stop)]
        if (part := medium.within(span.start, span.stop))
    ]


def _frame_pairs(media_spans: Sequence[MediaSpan]) -> tuple[tuple[Media, tuple[int, ...]], ...]:
    wanted: dict[str, tuple[Media, set[int]]] = {}
    for medium in media_spans:
        wanted.setdefault(medium.media.key, (medium.media, set()))[1].update(medium.frame_pairs)
    return tuple((media, tuple(sorted(frame_pairs))) for media, frame_pairs in wanted.values())
