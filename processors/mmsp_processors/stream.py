"""A tokenised dialogue, in the compact form in which it is kept."""

from dataclasses import dataclass, replace

import numpy as np

from mmsp_processors.media import Media


@dataclass(frozen=True)
class Span:
    """Tokens [start, stop) of a stream or sample are the tokens of `media` from `offset` on."""

    start: int
    stop: int
    media: Media
    offset: int = 0

    def moved(self, by: int) -> "Span":
        return replace(self, start=self.start + by, stop=self.stop + by)

    def within(self, start: int, stop: int) -> "Span | None":
        start, stop = max(start, self.start), min(stop, self.stop)
        return Span(start, stop, self.media, self.offset + start - self.start) if start < stop else None

    @property
    def units(self) -> range:
        """The units of the media that these tokens touch."""
        size = self.media.unit_tokens
        return range(self.offset // size, (self.offset + self.stop - self.start - 1) // size + 1)


@dataclass(frozen=True, eq=False)
class Stream:
    """One branch of a conversation. Only text tokens are listed; the spans say where media tokens stand among them."""

    text_ids: np.ndarray
    supervised: np.ndarray  # Per text token: whether the model is to predict it.
    spans: tuple[Span, ...] = ()

    def __len__(self) -> int:
        return len(self.text_ids) + sum(span.stop - span.start for span in self.spans)


@dataclass(frozen=True)
class Record:
    """One row of a dataset, tokenised: a stream for each answer to score."""

    dataset: str
    row: int
    streams: tuple[Stream, ...]
    shortened: str = ""  # How the row was made to fit, if it had to be.

    @property
    def name(self) -> str:
        return f"{self.dataset} row {self.row}"
