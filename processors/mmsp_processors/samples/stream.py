"""Defines a tokenised row in the compact form that is stored: text ids, and spans in place of media tokens."""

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
        """Returns the part of the span that lies in [start, stop), if there is any."""
        start = max(start, self.start)
        stop = min(stop, self.stop)
        if start >= stop:
            return None
        return MediaSpan(start, stop, self.media, self.offset + start - self.start)

    @property
    def frame_pairs(self) -> range:
        """The frame pairs of the media that these tokens touch."""
        size = self.media.frame_pair_tokens
        last_token = self.offset + self.stop - self.start - 1
        return range(self.offset // size, last_token // size + 1)


@dataclass(frozen=True, eq=False)
class Stream:
    """One branch of a conversation. Only text tokens are listed; the spans say where media tokens stand among them."""

    text_ids: np.ndarray
    supervised: np.ndarray  # Whether the model is to predict each text token.
    media_spans: tuple[MediaSpan, ...] = ()

    def __len__(self) -> int:
        return len(self.text_ids) + sum(span.stop - span.start for span in self.media_spans)

    @property
    def targets(self) -> int:
        """The number of tokens that are predicted. The first token cannot be."""
        return int(np.count_nonzero(self.supervised[1:]))

    @property
    def key(self) -> bytes:
        """A digest that is equal for streams with the same tokens, supervision and media."""
        spans = repr([(span.start, span.stop, span.offset, span.media.key) for span in self.media_spans]).encode()
        return hashlib.sha256(self.text_ids.astype("<i4").tobytes() + self.supervised.tobytes() + spans).digest()[:16]

    def first(self, tokens: int) -> "Stream":
        """Returns the stream's first `tokens`, within which all of its media must lie."""
        dropped = len(self) - tokens
        text_length = len(self.text_ids) - dropped
        return Stream(self.text_ids[:text_length], self.supervised[:text_length], self.media_spans)


class Fit(NamedTuple):
    """Says how a row's first image or video was made to fit `cutoff_len`."""

    group: str  # It is equal for the rows that should share that image or video.
    media: str  # The `Media.key` of the result.
    ceiling: MediaLimits | None  # None if nothing had to shrink.


class BoxScale(NamedTuple):
    """Says how the boxes in an answer map back to its dataset's coordinates. The fields are stored in this order."""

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

    def with_answers(self, answers: Sequence[Sequence[int] | np.ndarray]) -> "Record":
        """Returns this question with a stream for each answer, in place of its label. Their tokens are supervised.

        It joins the ids themselves, so that a model scores exactly what was sampled, control tokens too.
        """
        (asked,) = self.streams
        prompt = asked.text_ids[~asked.supervised]
        streams = []
        for tokens in answers:
            ids = np.concatenate([prompt, np.array(tokens, dtype=prompt.dtype)])
            streams.append(Stream(ids, np.arange(len(ids)) >= len(prompt), asked.media_spans))
        return replace(self, streams=tuple(streams))

    @property
    def media(self) -> list[Media]:
        """The row's images and videos, without repeats."""
        by_key = {span.media.key: span.media for stream in self.streams for span in stream.media_spans}
        return list(by_key.values())

    @property
    def shared_length(self) -> int:
        """An upper bound on the row's tokens when a pair shares its prompt. Prompts that differ both count in full."""
        total = sum(map(len, self.streams))
        first = self.streams[0]
        last = self.streams[-1]
        if first is last or first.media_spans != last.media_spans:
            return total
        if not np.array_equal(first.text_ids[~first.supervised], last.text_ids[~last.supervised]):
            return total
        prompt_length = len(first) - int(first.supervised.sum())
        return total - (prompt_length - 1)  # The prompt's last token has a target, so it stands in each answer.

    @property
    def prefix_key(self) -> str:
        """A digest that is equal for rows that agree through their first image or video. It is empty for text."""
        stream = self.streams[0]
        if not stream.media_spans:
            return ""
        span = stream.media_spans[0]
        text_before = stream.text_ids[: span.start].astype("<i4").tobytes()
        return hashlib.sha256(text_before + span.media.key.encode()).hexdigest()[:32]
