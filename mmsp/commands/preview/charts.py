"""Draws a sample as a whole: its tokens, the ranks' loads, its rope positions and its attention mask."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean

import numpy as np

from mmsp.commands.preview.elements import bar, box, colour, lane, section
from mmsp.commands.preview.inspection import Inspection
from mmsp.config import Config
from mmsp.sharding.blocks import subtree_stops
from mmsp.sharding.layout import Span
from mmsp_models.families.layer_kinds import INDEXED, LINEAR, WINDOW
from mmsp_processors.samples.sample import Segment
from mmsp_processors.samples.stream import MediaSpan

KINDS = ("text", "supervised", "image", "video")
_ROPE_AXES = ("t", "h", "w")
_ROPE_SLIVERS = 600
_MASK_EDGE_POINTS = 17  # The points along each side of a span's area in the mask.


def token_kinds(view: Inspection, media_spans: Sequence[MediaSpan] = ()) -> np.ndarray:
    """Returns each token's index in `KINDS`. `media_spans` take the place of the sample's own."""
    kinds = view.supervised.astype(int)
    for span in media_spans or view.sample.media_spans:
        kinds[span.start : span.stop] = KINDS.index(span.media.kind)
    return kinds


def stretches(values: np.ndarray) -> list[tuple[int, int]]:
    """Returns where each run of equal values starts and stops."""
    changes = np.flatnonzero(np.diff(values)) + 1
    return list(pairwise([0, *changes.tolist(), len(values)]))


def segment_name(view: Inspection, number: int) -> str:
    if len(view.record.streams) == 1:
        return "sample"
    answer = view.sample.segments[number].answer
    if answer is None:
        return "shared prefix"
    return ("chosen", "rejected")[answer] if view.label is None else f"completion {answer + 1}"


def strip(view: Inspection) -> str:
    """Draws each segment's tokens by kind and by rank.

    Each segment has the whole width, or an answer would vanish beside its video.
    """
    counts = zip(KINDS, np.bincount(token_kinds(view)), strict=False)
    legend = " ".join(f'<span class="key {kind}"></span>{kind} {count:,}' for kind, count in counts if count)
    all_kinds = token_kinds(view, view.media_runs)
    lanes = []
    for number, segment in enumerate(view.sample.segments):
        kinds = all_kinds[segment.start : segment.stop]
        boxes = [box(start, stop, len(segment), KINDS[kinds[start]]) for start, stop in stretches(kinds)]
        branch = "" if segment.parent is None else "└ "
        lanes.append(lane(f"{branch}{segment_name(view, number)}, {len(segment):,}", boxes))
        lanes.append(lane("rank", _rank_boxes(view, number)))
    return section(f"{len(view.sample):,} tokens", "".join(lanes), legend)


def _rank_boxes(view: Inspection, segment_number: int) -> list[str]:
    segment = view.sample.segments[segment_number]
    boxes = []
    for number, rank in enumerate(view.ranks):
        for span in rank.spans:
            if span.segment == segment_number:
                start = span.start - segment.start
                stop = span.stop - segment.start
                boxes.append(box(start, stop, len(segment), label=str(number), fill=colour(number)))
    return boxes


def loads(view: Inspection, config: Config, has_experts: bool) -> str:
    """Draws a table of each rank's work."""
    ranks = view.ranks
    columns: dict[str, list[float]] = {
        "tokens": [len(rank.selection.places) for rank in ranks],
        "targets": [len(rank.selection.scored_rows) for rank in ranks],
        "attention": [rank.attention for rank in ranks],
        "tower": [rank.tower for rank in ranks],
    }
    mean_attention = fmean(columns["attention"])
    headings = "Rank", "Tokens", "Tokens that predict", "Attention, against the mean", "Tokens through the tower"
    rows = [f"<tr><th>{'</th><th>'.join(headings)}</th></tr>"]
    for number in range(len(ranks)):
        cells = []
        for name, values in columns.items():
            value = values[number]
            label = f"{value / mean_attention:.0%}" if name == "attention" else f"{value:,}"
            cells.append(f'<td class="count-{name}">{bar(value, max(values), colour(number), label)}</td>')
        rows.append(f"<tr><th>{number}</th>{''.join(cells)}</tr>")
    note = " ".join(_notes_on_parallelism(config, len(ranks), has_experts))
    return section("Work", f'<table class="loads">{"".join(rows)}</table>', note)


def _notes_on_parallelism(config: Config, ranks: int, has_experts: bool) -> Iterator[str]:
    if not config.sp_size:
        yield f"With auto, each step sizes its own groups. This is a group of {ranks}."
    if config.tensor_parallel_size > 1:
        yield f"Each rank here stands for {config.tensor_parallel_size} GPUs, which divide its heads and its frames."
    if config.pipeline_parallel_size > 1:
        yield f"These tokens pass {config.pipeline_parallel_size} pipeline stages, of which only the first decodes."
    if has_experts and config.expert_parallel_size > 1:
        yield f"In each layer with experts, tokens also travel among {config.expert_parallel_size} ranks."


def rope(view: Inspection) -> str:
    """Draws each axis of the rope positions as a band, from the least to the largest in each sliver of the sample."""
    positions = view.sample.positions
    length = len(view.sample)
    highest = max(1, positions.max())
    starts = np.unique(np.linspace(0, length - 1, _ROPE_SLIVERS).astype(int))
    bands = []
    for axis in reversed(range(len(_ROPE_AXES))):
        # The chart is 100 units high, and its y runs downwards.
        low = 100 - 100 * np.minimum.reduceat(positions[axis], starts) / highest
        high = 100 - 100 * np.maximum.reduceat(positions[axis], starts) / highest
        outline = [*zip(starts, low, strict=True), *zip(starts[::-1], high[::-1], strict=True)]
        points = " ".join(f"{100 * x / length:.2f},{y:.2f}" for x, y in outline)
        bands.append(f'<polygon points="{points}" fill="{colour(axis)}" stroke="{colour(axis)}"/>')
    keys = [
        f'<span class="key" style="background:{colour(axis)}"></span>{name}' for axis, name in enumerate(_ROPE_AXES)
    ]
    picture = f'<svg class="chart rope" viewBox="0 0 100 100" preserveAspectRatio="none">{"".join(bands)}</svg>'
    note = f"{' '.join(keys)} &nbsp; Time, height and width, from 0 to {highest:,}. Equal in text."
    return section("Rope positions", picture, note)


def block_map(view: Inspection) -> str:
    """Draws the attention mask of the layers that see the most. Linear attention has none."""
    kind = view.layers.widest
    if kind == LINEAR:
        return ""
    length = len(view.sample)
    window = view.layers.window if kind == WINDOW else length
    polygons = []
    for number, rank in enumerate(view.ranks):
        for span in rank.spans:
            for points in _attended_areas(view.sample.segments, span, window):
                polygons.append(f'<polygon points="{points}" fill="{colour(number)}"/>')

    note = "Queries down, keys across, coloured by the rank that holds the queries."
    classes = "chart map"
    if view.ulysses_size > 1:
        note += " The ranks of a Ulysses group each compute some heads of all its rows."
    if kind == INDEXED:
        note += f" The indexer scores all of this, and attention sees {view.layers.window:,} keys of a row."
        classes += " sparse"
    picture = f'<svg class="{classes}" viewBox="0 0 {length} {length}">{"".join(polygons)}</svg>'
    return section(f"The mask of layers with {kind}", picture, note)


def _attended_areas(segments: Sequence[Segment], span: Span, window: int) -> Iterator[str]:
    """Yields the outline of the keys that a span's queries see in each segment of their path, as SVG points."""
    subtrees = zip(segments, subtree_stops(segments), strict=True)
    ancestors = [segment for segment, subtree_stop in subtrees if segment.stop <= span.start < subtree_stop]
    path = [*ancestors, segments[span.segment]]
    queries = np.linspace(span.start, span.stop, _MASK_EDGE_POINTS)
    off_path = 0  # The tokens that lie between the keys and the queries, and not on their path.
    next_start = path[-1].stop
    for keys in reversed(path):
        off_path += next_start - keys.stop
        left = np.clip(queries - off_path - window, keys.start, keys.stop)
        right = np.clip(queries - off_path, keys.start, keys.stop)
        outline = [*zip(left, queries, strict=True), *zip(right[::-1], queries[::-1], strict=True)]
        yield " ".join(f"{x:.0f},{y:.0f}" for x, y in outline)
        next_start = keys.start
