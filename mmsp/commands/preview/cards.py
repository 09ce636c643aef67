"""What each rank holds: its tokens, and the frames that it will decode."""

import base64
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby

import numpy as np
from PIL import Image

from mmsp.commands.inspection import Inspection
from mmsp.commands.preview.charts import KINDS, segment_name, stretches, token_kinds
from mmsp.commands.preview.elements import colour, problem, section, text
from mmsp.sharding.layout import token_places
from mmsp_processors.errors import RowError
from mmsp_processors.media.description import Media
from mmsp_processors.media.pixels import decode_frame_pairs
from mmsp_processors.media.rules import FRAMES_PER_PAIR

_THUMBNAILS = 6  # Of one video on one rank.
_THUMBNAIL_PIXELS = 112


def _holdings(view: Inspection, kinds: np.ndarray, number: int) -> str:
    """For each segment, the rank's stretches of it and their tokens by kind."""
    lines = []
    for segment, listed in groupby(sorted(view.ranks[number].spans), lambda span: span.segment):
        spans = list(listed)
        counts = np.bincount(kinds[token_places(spans)], minlength=len(KINDS))
        places = " and ".join(f"{start:,} to {stop - 1:,}" for _, start, stop in spans)
        folds = (
            f'<span class="fold {kind}">{count:,} {kind}</span>'
            for kind, count in zip(KINDS, counts, strict=True)
            if count
        )
        lines.append(
            f'<div class="held"><small>{segment_name(view, segment)}, {places}</small> {" ".join(folds)}</div>'
        )
    return "".join(lines)


def _times(media: Media, frame_pairs: Sequence[int]) -> str:
    consecutive = stretches(np.array(frame_pairs) - np.arange(len(frame_pairs)))
    ranges = [(frame_pairs[start], frame_pairs[stop - 1] + 1) for start, stop in consecutive]
    ends = [(media.frames[start * FRAMES_PER_PAIR], media.frames[stop * FRAMES_PER_PAIR - 1]) for start, stop in ranges]
    return ", ".join(f"{first.seconds:.1f} to {last.seconds:.1f} s" for first, last in ends)


def _thumbnail(picture: np.ndarray, held: np.ndarray, caption: str) -> str:
    """`held` is the grid of tokens; the others are greyed out."""
    image = Image.fromarray(picture)
    mask = Image.fromarray(np.where(held, 0, 200).astype(np.uint8)).resize(image.size, Image.Resampling.NEAREST)
    image.paste("#888888", mask=mask)
    data = io.BytesIO()
    image.save(data, "JPEG", quality=85)
    caption += "" if held.all() else f"<br>{held.sum()} of {held.size} tokens"
    address = f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"
    return f'<figure><img src="{address}"><figcaption>{caption}</figcaption></figure>'


def _frames(view: Inspection, number: int) -> str:
    selection, parts, first = view.ranks[number].selection, [], 0
    held = np.zeros(view.ranks[number].tower, dtype=bool)
    held[selection.feature_rows] = True
    for media, frame_pairs in selection.frame_pairs:
        assert view.rules is not None
        grids = held[first : first + len(frame_pairs) * media.frame_pair_tokens].reshape(-1, media.rows, media.columns)
        first += grids.size
        split = np.flatnonzero(~grids.all((1, 2)))[:_THUMBNAILS].tolist()
        spread = np.linspace(0, len(frame_pairs) - 1, _THUMBNAILS - len(split) + 2).astype(int)[1:-1]
        shown = sorted({*split, *spread.tolist()})
        shown = list(range(len(frame_pairs))) if len(frame_pairs) <= _THUMBNAILS else shown
        # The trainer's own decoding, with tokens of fewer pixels.
        small = replace(view.rules, patch_size=-(-_THUMBNAIL_PIXELS // max(media.rows, media.columns)), merge_size=1)
        try:
            decoded = decode_frame_pairs(media, [frame_pairs[place] for place in shown], small)
            pictures = [frames[0].permute(1, 2, 0).numpy() for frames in decoded]
        except RowError as error:
            parts.append(problem(error))
            continue
        about = text(media.sources[0].rpartition("/")[2])
        if media.frames:
            about += f": {len(frame_pairs) * FRAMES_PER_PAIR:,} of {len(media.frames):,} frames, "
            about += _times(media, frame_pairs)
        captions = [_times(media, [frame_pairs[place]]) if media.frames else "" for place in shown]
        figures = "".join(map(_thumbnail, pictures, grids[shown], captions))
        parts.append(f'<p class="note">{about}</p><div class="frames">{figures}</div>')
    return "".join(parts)


def rank_cards(view: Inspection) -> str:
    kinds, cards = token_kinds(view), []
    with ThreadPoolExecutor(4) as pool:
        frames = list(pool.map(lambda number: _frames(view, number), range(len(view.ranks))))
    for number in range(len(view.ranks)):
        spans = _holdings(view, kinds, number)
        body = f"<div>{spans or 'No tokens.'}</div>" + (f"<div>{frames[number]}</div>" if frames[number] else "")
        content = f'<h4>Rank {number}</h4><div class="pair">{body}</div>'
        cards.append(f'<div class="card" style="border-left-color:{colour(number)}">{content}</div>')
    note = "A thumbnail is the first frame of two. Its grey areas belong to another rank." * any(frames)
    return section("Each rank", "".join(cards), note)
