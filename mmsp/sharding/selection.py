"""Which tokens and which frames of a packed sample a rank holds. Pure: nothing is decoded."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmsp.sharding.layout import Run, token_places
from mmsp_processors.media.description import Media
from mmsp_processors.samples.sample import NO_TARGET, Sample
from mmsp_processors.samples.stream import Span


@dataclass(frozen=True, eq=False)
class Piece:
    """Rows count the rank's own tokens, in the order of the stream."""

    places: np.ndarray  # Where each row stands in the sample.
    scored_rows: np.ndarray  # The rows that have a target,
    answers: np.ndarray  # and the answer that each adds to.
    units: tuple[tuple[Media, tuple[int, ...]], ...]  # What to decode and encode, each unit once.
    media_rows: np.ndarray  # The rows that are media tokens,
    feature_rows: np.ndarray  # and the row of each in the features of `units`.


def take_piece(sample: Sample, runs: Sequence[Run], all_media: bool = False) -> Piece:
    places = token_places(runs)
    scored_rows = np.flatnonzero(sample.targets[places] != NO_TARGET)
    answers = [sample.segments[run.segment].answer or 0 for run in runs]
    answers_by_row = np.repeat(np.array(answers, dtype=np.int64), [run.stop - run.start for run in runs])
    spans = _spans_within(sample.spans, runs)
    units = _units(sample.spans if all_media else spans)
    first_rows, count = {}, 0
    for media, chosen in units:
        first_rows[media.key] = count, chosen
        count += len(chosen) * media.unit_tokens
    feature_rows = []
    for span in spans:
        first, chosen = first_rows[span.media.key]
        skipped = span.units.start - bisect_left(chosen, span.units.start)
        feature_rows.append(first + span.offset - skipped * span.media.unit_tokens + np.arange(span.stop - span.start))
    media_rows = np.searchsorted(places, _joined([np.arange(span.start, span.stop) for span in spans]))
    return Piece(places, scored_rows, answers_by_row[scored_rows], units, media_rows, _joined(feature_rows))


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, dtype=np.int64), *parts])


def _spans_within(spans: Sequence[Span], runs: Sequence[Run]) -> list[Span]:
    starts, stops = [span.start for span in spans], [span.stop for span in spans]
    return [
        part
        for run in runs
        for span in spans[bisect_right(stops, run.start) : bisect_left(starts, run.stop)]
        if (part := span.within(run.start, run.stop))
    ]


def _units(spans: Sequence[Span]) -> tuple[tuple[Media, tuple[int, ...]], ...]:
    wanted: dict[str, tuple[Media, set[int]]] = {}
    for span in spans:
        wanted.setdefault(span.media.key, (span.media, set()))[1].update(span.units)
    return tuple((media, tuple(sorted(units))) for media, units in wanted.values())
