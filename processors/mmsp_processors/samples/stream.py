"""A tokenised row in the compact form that is stored: its text ids, and spans in place of its media tokens."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from mmsp_processors.media.description import Media, MediaLimits


@dataclass(frozen=True)
class MediaSpan:
    """Tokens [start, stop) of a stream or sample are the tokens of `media` from `offset` on."""

    start: int
    stop: int
    media: Media
    offset: int = 0

    def moved(self, by: int) -> "MediaSpan":
        return replace(self, start=self.start + by, stop=self.stop + by)

    def within(self, start: int, stop: int) -> "MediaSpan | None":
        start, stop = max(start, self.start), min(stop, self.stop)
        return MediaSpan(start, stop, self.media, self.offset + start - self.start) if start < stop else None

    @property
    def frame_pairs(self) -> range:
        """The frame pairs of the media that these tokens touch."""
        size = self.media.frame_pair_tokens
        return range(self.offset // size, (self.offset + self.stop - self.start - 1) // size + 1)


@dataclass(frozen=True, eq=False)
class Stream:
    """One branch of a conversation. Only text tokens are listed; the spans say where media tokens stand among them."""

    text_ids: np.ndarray
    supervised: np.ndarray  # Per text token: whether the model is to predict it.
    media_spans: tuple[MediaSpan, ...] = ()

    def __len__(self) -> int:
        return len(self.text_ids) + sum(span.stop - span.start for span in self.media_spans)

    @property
    def targets(self) -> int:
        """How many tokens are predicted. The first cannot be."""
        return int(np.count_nonzero(self.supervised[1:]))

    @property
    def key(self) -> bytes:
        """A digest that is equal for streams with the same tokens, supervision and media."""
        spans = repr([(span.start, span.stop, span.offset, span.media.key) for span in self.media_spans]).encode()
        return hashlib.sha256(self.text_ids.astype("<i4").tobytes() + self.supervised.tobytes() + spans).digest()[:16]

    def first(self, tokens: int) -> "Stream":
        """All of its media must lie within those tokens."""
        text = len(self.text_ids) - (len(self) - tokens)
        return Stream(self.text_ids[:text], self.supervised[:text], self.media_spans)


class Fit(NamedTuple):
    """How a row's first image or video was made to fit `cutoff_len`."""

    group: str  # Equal for the rows that should share it.
    media: str  # Its `Media.key`.
    ceiling: MediaLimits | None  # None if it is whole.


class BoxScale(NamedTuple):
    """How the boxes in an answer to a question map back to the coordinates of its dataset."""

    factors: Sequence[float]  # For x and for y.
    decimals: int
    unmarked: Literal["none", "boxes", "all"]
    originals: Mapping[str, Sequence[str]]  # The row's own numbers, by those that were written for them.


@dataclass(frozen=True)
class Record:
    """One row of a dataset, tokenised: a stream for each answer to score."""

    dataset: str
    row: int
    streams: tuple[Stream, ...]
    shortened: str = ""  # How the row was made to fit, if it had to be.
    desirable: bool = True  # KTO's label.
    box_scale: BoxScale | None = None
    fit: Fit | None = None  # It is not stored.

    @property
    def name(self) -> str:
        return f"{self.dataset} row {self.row}"

    @property
    def media(self) -> list[Media]:
        """The row's images and videos, without repeats."""
        return list({span.media.key: span.media for stream in self.streams for span in stream.media_spans}.values())

    @property
    def shared_length(self) -> int:
        """An upper bound on the row's tokens when a pair shares its prompt. Prompts that differ both count in full."""
        total, first, last = sum(map(len, self.streams)), self.streams[0], self.streams[-1]
        prompts = [stream.text_ids[~stream.supervised] for stream in (first, last)]
        if first is last or first.media_spans != last.media_spans or not np.array_equal(*prompts):
            return total
        return total - (len(first) - int(first.supervised.sum()) - 1)

    @property
    def prefix_key(self) -> str:
        """A digest that is equal for rows with a shared prefix through their first image or video. Empty for text."""
        stream = self.streams[0]
        if not stream.media_spans:
            return ""
        before = stream.text_ids[: stream.media_spans[0].start].astype("<i4").tobytes()
        return hashlib.sha256(before + stream.media_spans[0].media.key.encode()).hexdigest()[:32]
