"""Joins tokenised prompts and answers into a stream, and puts spans in place of the media's pad tokens."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from mmsp_processors.errors import RowError
from mmsp_processors.media.description import Media
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.samples.stream import MediaSpan, Stream
from mmsp_processors.text.cutting import Piece


def text_stream(pieces: Sequence[Piece]) -> Stream:
    ids = np.fromiter(chain.from_iterable(piece.ids for piece in pieces), dtype=np.int32)
    flag_bytes = b"".join(bytes([piece.supervised]) * len(piece.ids) for piece in pieces)
    return Stream(ids, np.frombuffer(flag_bytes, dtype=bool))


def media_stream(pieces: Sequence[Piece], spans: Sequence[MediaSpan], rules: VisionRules) -> Stream:
    """Returns the stream with one of `spans`, which all start at 0, in place of each pad token."""
    stream = text_stream(pieces)
    if not spans:
        return stream
    ids = stream.text_ids
    is_pad = (ids == rules.image_token_id) | (ids == rules.video_token_id)
    if is_pad.sum() != len(spans):
        raise RowError("the chat template drops or repeats one of its images or videos")
    placed = []
    added_tokens = 0
    for pad_index, span in zip(np.flatnonzero(is_pad).tolist(), spans, strict=True):
        placed.append(span.moved(pad_index + added_tokens))
        added_tokens += span.stop - 1
    return Stream(ids[~is_pad], stream.supervised[~is_pad], tuple(placed))


def pair_seconds(media: Media) -> list[float]:
    """Returns the time of each frame pair of a video, which is halfway between its frames."""
    pairs = zip(media.frames[::2], media.frames[1::2], strict=True)
    return [(first.seconds + second.seconds) / 2 for first, second in pairs]


def spell_media(media: Media, rules: VisionRules, pairs: range | None = None) -> tuple[str, list[MediaSpan]]:
    """Returns the text that marks the media in a prompt, and a span from 0 for each pad token in that text.

    With `pairs`, only those frame pairs are spelt, as a video of their own would be.
    """
    pairs = range(media.frame_pairs) if pairs is None else pairs
    mark = f"<|vision_start|><|{media.kind}_pad|><|vision_end|>"
    size = media.frame_pair_tokens
    if not (rules.timestamps and media.frames):
        return mark, [MediaSpan(0, len(pairs) * size, media, offset=pairs.start * size)]
    times = pair_seconds(media)[pairs.start : pairs.stop]
    text = "".join(f"<{seconds:.1f} seconds>{mark}" for seconds in times)
    return text, [MediaSpan(0, size, media, offset=number * size) for number in pairs]
