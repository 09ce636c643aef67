"""Finds the tokens and the frames of a packed sample that a rank holds. Nothing is decoded here."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mmsp.sharding.layout import Span, join_indices, token_places
from mmsp_processors.media.description import Media
from mmsp_processors.samples.sample import NO_TARGET, Sample
from mmsp_processors.samples.stream import MediaSpan

FramePairs = tuple[tuple[Media, tuple[int, ...]], ...]  # Each image or video, with the ascending numbers of some pairs.


@dataclass(frozen=True, eq=False)
class Selection:
    """Describes one rank's part of a sample. Rows count the rank's own tokens, in the order of the stream."""

    places: np.ndarray  # Where each row stands in the sample.
    scored_rows: np.ndarray  # The rows that have a target.
    answers: np.ndarray  # The answer that each scored row belongs to.
    answer_places: np.ndarray  # Where each scored row stands among its answer's targets.
    frame_pairs: FramePairs  # What to decode and encode, each once.
    media_rows: np.ndarray  # The rows that are media tokens.
    feature_rows: np.ndarray  # The row of each media token in the features of `frame_pairs`.
    # Where other ranks encode some frames, this says which of `media_rows` the `feature_rows` are for.
    filled_rows: np.ndarray | None = None

    def without_frames(self) -> "Selection":
        """Returns the same tokens, whose media features are all left to other ranks."""
        nothing = np.empty(0, dtype=np.int64)
        return replace(self, frame_pairs=(), feature_rows=nothing, filled_rows=nothing)

    def with_frames_of(self, place: int, ranks: int) -> "Selection":
        """Returns the same tokens with the frames that the rank at `place` encodes, of `ranks` that all hold them."""
        sizes = np.array([media.frame_pair_tokens for media, numbers in self.frame_pairs for _ in numbers], dtype=int)
        # A frame pair goes to the rank in whose even share of the features its middle lies.
        middles = np.cumsum(sizes) - sizes / 2
        owners = middles * ranks // max(1, sizes.sum())

        frame_pairs = []
        remaining_owners = iter(owners)
        for media, numbers in self.frame_pairs:
            local_numbers = tuple(number for number in numbers if next(remaining_owners) == place)
            if local_numbers:
                frame_pairs.append((media, local_numbers))

        first_feature = sizes[owners < place].sum()
        stop_feature = sizes[owners <= place].sum()
        filled_rows = np.flatnonzero((first_feature <= self.feature_rows) & (self.feature_rows < stop_feature))
        return replace(
            self,
            frame_pairs=tuple(frame_pairs),
            feature_rows=self.feature_rows[filled_rows] - first_feature,
            filled_rows=filled_rows,
        )


def select_tokens(sample: Sample, spans: Sequence[Span], all_media: bool = False) -> Selection:
    """Returns the part of the sample in a rank's `spans`. With `all_media`, the rank encodes all its frames."""
    places = token_places(spans)
    has_target = sample.targets != NO_TARGET
    scored_rows = np.flatnonzero(has_target[places])

    segments = [sample.segments[span.segment] for span in spans]
    lengths = [span.length for span in spans]
    answers = np.repeat(np.array([segment.answer or 0 for segment in segments], dtype=np.int64), lengths)
    segment_starts = np.repeat(np.array([segment.start for segment in segments], dtype=np.int64), lengths)
    # All targets of an answer lie in its last segment, so they are counted from that one's start.
    target_places = np.flatnonzero(has_target)
    targets_before_row = np.searchsorted(target_places, places[scored_rows])
    targets_before_segment = np.searchsorted(target_places, segment_starts[scored_rows])

    media_spans = _media_within(sample.media_spans, spans)
    media_places = join_indices([np.arange(media_span.start, media_span.stop) for media_span in media_spans])
    frame_pairs = _frame_pairs(sample.media_spans if all_media else media_spans)
    return Selection(
        places=places,
        scored_rows=scored_rows,
        answers=answers[scored_rows],
        answer_places=targets_before_row - targets_before_segment,
        frame_pairs=frame_pairs,
        media_rows=np.searchsorted(places, media_places),
        feature_rows=_feature_rows(media_spans, frame_pairs),
    )


def _media_within(media_spans: Sequence[MediaSpan], spans: Sequence[Span]) -> list[MediaSpan]:
    """Returns the parts of the `media_spans` that lie in a rank's `spans`."""
    starts = [media_span.start for media_span in media_spans]
    stops = [media_span.stop for media_span in media_spans]
    parts = []
    for span in spans:
        overlapping = media_spans[bisect_right(stops, span.start) : bisect_left(starts, span.stop)]
        for media_span in overlapping:
            part = media_span.within(span.start, span.stop)
            if part:
                parts.append(part)
    return parts


def _frame_pairs(media_spans: Sequence[MediaSpan]) -> FramePairs:
    """Returns the frame pairs that the spans touch, each once."""
    media_by_key: dict[str, Media] = {}
    numbers_by_key: dict[str, set[int]] = defaultdict(set)
    for media_span in media_spans:
        key = media_span.media.key
        media_by_key.setdefault(key, media_span.media)
        numbers_by_key[key].update(media_span.frame_pairs)
    return tuple((media, tuple(sorted(numbers_by_key[key]))) for key, media in media_by_key.items())


def _feature_rows(media_spans: Sequence[MediaSpan], frame_pairs: FramePairs) -> np.ndarray:
    """Returns the row of each of the spans' tokens in the features of `frame_pairs`, which lie end to end."""
    encoded = {}
    row = 0
    for media, numbers in frame_pairs:
        encoded[media.key] = row, numbers
        row += len(numbers) * media.frame_pair_tokens

    rows = []
    for media_span in media_spans:
        first_row, numbers = encoded[media_span.media.key]
        first_pair = media_span.frame_pairs.start
        skipped_pairs = first_pair - bisect_left(numbers, first_pair)  # These earlier ones are not encoded here.
        start = first_row + media_span.offset - skipped_pairs * media_span.media.frame_pair_tokens
        rows.append(start + np.arange(media_span.stop - media_span.start))
    return join_indices(rows)
