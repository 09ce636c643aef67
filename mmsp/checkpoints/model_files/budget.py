"""Works out the processor's limits that keep a result within the `cutoff_len` that it was trained with."""

from typing import NamedTuple

from pydantic import BaseModel

from mmsp.data.datasets import Rows
from mmsp_processors.media.description import MediaLimits
from mmsp_processors.media.rules import FRAMES_PER_PAIR
from mmsp_processors.store.tables import Medium


class Budget(BaseModel):
    """Limits below the run's own keys. A processor cannot count a prompt's tokens, so they follow from the data."""

    image_pixels: int | None = None
    frame_pixels: int | None = None
    frames: int | None = None
    video_pixels: int | None = None  # The area of one frame of each pair, added up over a video.


class _Placed(NamedTuple):
    medium: Medium
    place: int  # Its record's place in the rows.

    @property
    def grid(self) -> int:
        """The tokens of an image or of one frame pair."""
        return self.medium.rows * self.medium.columns

    @property
    def pairs(self) -> int:
        return self.medium.frames // FRAMES_PER_PAIR


def find_budget(rows: Rows, limits: MediaLimits, cutoff_len: int, token_side: int) -> Budget:
    """Returns limits under which the largest pictures of the training `rows` keep their frames and their size."""
    found = [_Placed(medium, place) for place, media in enumerate(rows.media()) for medium in media]
    images = [each for each in found if not each.pairs]
    videos = [each for each in found if each.pairs]
    token_pixels = token_side**2
    budget = _video_budget(rows, videos, limits, cutoff_len, token_pixels) if videos else Budget()
    if images:
        largest = max(images, key=lambda each: each.grid)
        tokens = largest.grid if _has_smaller_pictures(rows, largest) else cutoff_len
        if tokens * token_pixels < limits.image_max_pixels:
            budget.image_pixels = tokens * token_pixels
    return budget


def _has_smaller_pictures(rows: Rows, found: _Placed) -> bool:
    return "smaller pictures" in rows[found.place].shortened


def _video_budget(rows: Rows, videos: list[_Placed], limits: MediaLimits, cutoff_len: int, token_pixels: int) -> Budget:
    largest = max(videos, key=lambda each: (each.grid, each.pairs))
    record = rows[largest.place]
    stream = max(record.streams, key=len)
    if _has_smaller_pictures(rows, largest):
        return Budget(frames=FRAMES_PER_PAIR, frame_pixels=largest.grid * token_pixels)

    # Where each pair has its time before it as text, it is a span of its own.
    first, *later = stream.media_spans
    is_timed = bool(later) and later[0].offset > 0
    pair_tokens = largest.grid + (later[0].start - first.stop if is_timed else 0)
    spare_tokens = 0 if record.shortened else cutoff_len - len(stream)
    pairs = max(largest.pairs + spare_tokens // pair_tokens, *(each.pairs for each in videos))
    pairs = min(pairs, limits.video_maxlen // FRAMES_PER_PAIR)

    # A video with larger frames than those still fits, since its frames then shrink.
    room = cutoff_len - len(stream.text_ids)
    untouched = max(each.pairs * _least_limit(each, limits, token_pixels) for each in videos)
    video_pixels = max(room * token_pixels, untouched)
    is_binding = video_pixels < pairs * limits.video_max_pixels
    return Budget(frames=pairs * FRAMES_PER_PAIR, video_pixels=video_pixels if is_binding else None)


def _least_limit(video: _Placed, limits: MediaLimits, token_pixels: int) -> int:
    """Returns the lowest limit on a frame's pixels that surely leaves this video's size as it was in training."""
    next_size = (video.medium.rows + 1) * (video.medium.columns + 1) * token_pixels
    may_be_scaled_down = next_size > limits.video_max_pixels
    return limits.video_max_pixels if may_be_scaled_down else video.grid * token_pixels
