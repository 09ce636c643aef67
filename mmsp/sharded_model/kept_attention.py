"""Keeps the prefill's attention results on the host, and finds the tokens of the same step's later passes in them."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mmsp.attention.cached.reusing import LSE_TOKENS, Keep, Known, Results
from mmsp.planning.reuse import Reuse
from mmsp.sharding.layout import Layout, Span
from mmsp_processors.samples.prefix_tree import common_length, comparable_ids
from mmsp_processors.samples.sample import Sample


@dataclass(frozen=True, eq=False)
class _Piece:
    """The results for one span of a sample's root, which is the segment that holds its video."""

    root_ids: np.ndarray
    places: range  # They count from the root's start.
    results: Results = field(default_factory=dict)


class _InRoot(NamedTuple):
    segment: int
    first_row: int  # Where the span begins among the rank's tokens.
    root_ids: np.ndarray
    places: range


class KeptAttention:
    """Belongs to one model. It keeps nothing outside `for_one_step`, since the weights change between steps."""

    def __init__(self, reuse: Reuse) -> None:
        self._reuse = reuse
        self._room = 0
        self._pieces: list[_Piece] = []
        self._media_ids: dict[str, int] = {}

    @contextmanager
    def for_one_step(self) -> Iterator[None]:
        self._room = self._reuse.tokens_per_rank
        try:
            yield
        finally:
            self._room = 0
            self._pieces = []
            self._media_ids = {}

    def _roots(self, sample: Sample, spans: tuple[Span, ...]) -> Iterator[_InRoot]:
        """Yields each of the spans that lies in a long root."""
        ids = comparable_ids(sample, self._media_ids)
        first_row = 0
        for span in spans:
            root = sample.segments[span.segment]
            if root.parent is None and len(root) >= self._reuse.least_tokens:
                places = range(span.start - root.start, span.stop - root.start)
                yield _InRoot(span.segment, first_row, ids[root.start : root.stop], places)
            first_row += span.length

    def keeper(self, sample: Sample, spans: tuple[Span, ...], layout: Layout) -> Keep | None:
        """Returns what keeps the results of a prefill in which this rank holds `spans`, as far as there is room.

        Only a root that is cut for all ranks is kept. A later pass may cut any other, or give it to another rank.
        """
        if not self._room:
            return None
        cut_for_all = set.intersection(*({span.segment for span in of_rank} for of_rank in layout))
        pieces = {}
        for segment, first_row, root_ids, places in self._roots(sample, spans):
            if segment in cut_for_all and len(places) <= self._room:
                self._room -= len(places)
                pieces[first_row] = _Piece(root_ids, places)
        self._pieces += pieces.values()

        def keep(layer: Hashable, out: Tensor, lse: Tensor) -> None:
            for first_row, piece in pieces.items():
                of_out = out.narrow(0, first_row, len(piece.places))
                of_lse = lse.narrow(LSE_TOKENS, first_row, len(piece.places))
                piece.results[layer] = of_out.to("cpu", copy=True), of_lse.to("cpu", copy=True)

        return keep

    def find(self, sample: Sample, spans: tuple[Span, ...]) -> list[Known]:
        """Returns the rows whose tokens, with all before them, have been through this rank's prefill."""
        if not self._pieces:
            return []
        found = []
        for _, first_row, root_ids, places in self._roots(sample, spans):
            for piece in self._pieces:
                start = max(places.start, piece.places.start)
                stop = min(places.stop, piece.places.stop)
                if start < stop:
                    stop = min(stop, common_length([root_ids, piece.root_ids]))
                if start < stop:
                    row = first_row + start - places.start
                    found.append(Known(range(row, row + stop - start), piece.results, first=start - piece.places.start))
        return found
