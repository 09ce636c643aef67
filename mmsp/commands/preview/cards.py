"""Draws a card for each rank, with its tokens and the frames that it will decode."""

import base64
import io
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np
from PIL import Image

from mmsp.commands.preview.charts import KINDS, segment_name, stretches, token_kinds
from mmsp.commands.preview.elements import colour, problem, section, text
from mmsp.commands.preview.inspection import Inspection
from mmsp.sharding.layout import token_places
from mmsp_processors.errors import RowError
from mmsp_processors.media.description import Media
from mmsp_processors.media.pixels import decode_frame_pairs
from mmsp_processors.media.rules import FRAMES_PER_PAIR, VisionRules

_THUMBNAILS = 6  # The most that a rank's card shows of one video.
_THUMBNAIL_PIXELS = 112
_GREY_OPACITY = 200  # Out of 255.


def rank_cards(view: Inspection) -> str:
    kinds = token_kinds(view)
    with ThreadPoolExecutor(4) as pool:
        frames_by_rank = list(pool.map(partial(_frames, view), range(len(view.ranks))))
    cards = []
    for rank, frames in enumerate(frames_by_rank):
        body = f"<div>{_tokens(view, kinds, rank) or 'No tokens.'}</div>"
        if frames:
            body += f"<div>{frames}</div>"
        content = f'<h4>Rank {rank}</h4><div class="pair">{body}</div>'
        cards.append(f'<div class="card" style="border-left-color:{colour(rank)}">{content}</div>')
    note = ""
    if any(frames_by_rank):
        note = "A thumbnail is the first frame of two. Its grey areas belong to another rank."
    return section("Each rank", "".join(cards), note)


def _tokens(view: Inspection, kinds: np.ndarray, rank: int) -> str:
    """Lists the rank's spans of each segment, and their tokens by kind."""
    lines = []
    for segment, grouped in groupby(sorted(view.ranks[rank].spans), lambda span: span.segment):
        spans = list(grouped)
        places = " and ".join(f"{start:,} to {stop - 1:,}" for _, start, stop in spans)
        counts = np.bincount(kinds[token_places(spans)], minlength=len(KINDS))
        badges = []
        for kind, count in zip(KINDS, counts, strict=True):
            if count:
                badges.append(f'<span class="fold {kind}">{count:,} {kind}</span>')
        heading = f"<small>{segment_name(view, segment)}, {places}</small>"
        lines.append(f'<div class="held">{heading} {" ".join(badges)}</div>')
    return "".join(lines)


def _frames(view: Inspection, rank: int) -> str:
    """Draws thumbnails of each image and video that the rank decodes."""
    selection = view.ranks[rank].selection
    is_held = np.zeros(view.ranks[rank].tower, dtype=bool)
    is_held[selection.feature_rows] = True
    parts = []
    start = 0
    for media, frame_pairs in selection.frame_pairs:
        assert view.rules is not None
        stop = start + len(frame_pairs) * media.frame_pair_tokens
        grids = is_held[start:stop].reshape(-1, media.rows, media.columns)
        parts.append(_gallery(media, frame_pairs, grids, view.rules))
        start = stop
    return "".join(parts)


def whole_gallery(media: Media, rules: VisionRules) -> str:
    grids = np.ones((media.frame_pairs, media.rows, media.columns), dtype=bool)
    return _gallery(media, range(media.frame_pairs), grids, rules)


def _gallery(media: Media, frame_pairs: Sequence[int], grids: np.ndarray, rules: VisionRules) -> str:
    """Draws one image or video. `grids` is (frame pairs, rows, columns), and says which tokens the rank holds."""
    shown = _choose_thumbnails(grids)
    shown_pairs = [frame_pairs[index] for index in shown]
    # This is the trainer's own decoding, with tokens of fewer pixels.
    patch_size = math.ceil(_THUMBNAIL_PIXELS / max(media.rows, media.columns))
    try:
        decoded = decode_frame_pairs(media, shown_pairs, replace(rules, patch_size=patch_size, merge_size=1))
        pictures = [frames[0].permute(1, 2, 0).numpy() for frames in decoded]
    except RowError as error:
        return problem(error)

    heading = text(media.sources[0].rpartition("/")[2])
    if media.frames:
        heading += f": {len(frame_pairs) * FRAMES_PER_PAIR:,} of {len(media.frames):,} frames, "
        heading += _times(media, frame_pairs)
    captions = [_times(media, [pair]) if media.frames else "" for pair in shown_pairs]
    figures = "".join(map(_thumbnail, pictures, grids[shown], captions))
    return f'<p class="note">{heading}</p><div class="frames">{figures}</div>'


def _choose_thumbnails(grids: np.ndarray) -> list[int]:
    """Chooses the frame pairs that the rank holds only in part, and fills up with evenly spread ones."""
    if len(grids) <= _THUMBNAILS:
        return list(range(len(grids)))
    held_in_part = np.flatnonzero(~grids.all((1, 2)))[:_THUMBNAILS].tolist()
    remaining = _THUMBNAILS - len(held_in_part)
    spread = np.linspace(0, len(grids) - 1, remaining + 2).astype(int)[1:-1]
    return sorted({*held_in_part, *spread.tolist()})


def _times(media: Media, frame_pairs: Sequence[int]) -> str:
    """Lists the seconds that each run of consecutive frame pairs covers."""
    offsets = np.array(frame_pairs) - np.arange(len(frame_pairs))  # They are equal within such a run.
    ranges = []
    for start, stop in stretches(offsets):
        first = media.frames[frame_pairs[start] * FRAMES_PER_PAIR]
        last = media.frames[(frame_pairs[stop - 1] + 1) * FRAMES_PER_PAIR - 1]
        ranges.append(f"{first.seconds:.1f} to {last.seconds:.1f} s")
    return ", ".join(ranges)


def _thumbnail(picture: np.ndarray, is_held: np.ndarray, caption: str) -> str:
    """Draws a picture with other ranks' tokens greyed out. `is_held` is the picture's grid of tokens."""
    image = Image.fromarray(picture)
    opacity = np.where(is_held, 0, _GREY_OPACITY).astype(np.uint8)
    image.paste("#888888", mask=Image.fromarray(opacity).resize(image.size, Image.Resampling.NEAREST))
    data = io.BytesIO()
    image.save(data, "JPEG", quality=85)
    if not is_held.all():
        caption += f"<br>{is_held.sum()} of {is_held.size} tokens"
    address = f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"
    return f'<figure><img src="{address}"><figcaption>{caption}</figcaption></figure>'
