"""A sample as a whole: its strip, the ranks' loads, its rope positions, and its attending blocks."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

import numpy as np

from mmsp.commands.inspection import Inspection
from mmsp.commands.preview.elements import bar, box, colour, lane, section
from mmsp.config import Config
from mmsp.sharding.blocks import subtree_stops
from mmsp_models.families.layer_kinds import INDEXED, LINEAR, WINDOW
from mmsp_processors.samples.stream import MediaSpan

KINDS = ("text", "supervised", "image", "video")


def token_kinds(view: Inspection, media_spans: Sequence[MediaSpan] = ()) -> np.ndarray:
    kinds = view.supervised.astype(int)
    for span in media_spans or view.sample.media_spans:
        kinds[span.start : span.stop] = KINDS.index(span.media.kind)
    return kinds


def stretches(values: np.ndarray) -> list[tuple[int, int]]:
    """Where each run of equal values starts and stops."""
    return list(pairwise([0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)]))


def segment_name(view: Inspection, number: int) -> str:
    answer = view.sample.segments[number].answer
    if len(view.record.streams) == 1:
        return "sample"
    return "shared prefix" if answer is None else ("chosen", "rejected")[answer]


def strip(view: Inspection) -> str:
    """Each segment has the whole width, or an answer would vanish beside its video."""
    counts = zip(KINDS, np.bincount(token_kinds(view)), strict=False)
    legend = " ".join(f'<span class="key {kind}"></span>{kind} {count:,}' for kind, count in counts if count)
    kinds, lanes = token_kinds(view, view.media_runs), []
    for number, segment in enumerate(view.sample.segments):
        own, first, total = kinds[segment.start : segment.stop], segment.start, len(segment)
        name = ("" if segment.parent is None else "└ ") + f"{segment_name(view, number)}, {total:,}"
        spans = [(n, span) for n, rank in enumerate(view.ranks) for span in rank.spans if span.segment == number]
        held = [box(span.start - first, span.stop - first, total, label=str(n), fill=colour(n)) for n, span in spans]
        lanes += [lane(name, [box(*run, total, KINDS[own[run[0]]]) for run in stretches(own)]), lane("rank", held)]
    return section(f"{len(view.sample):,} tokens", "".join(lanes), legend)


def loads(view: Inspection, config: Config) -> str:
    ranks, mean = view.ranks, fmean(rank.attention for rank in view.ranks)
    columns: dict[str, list[tuple[float, str]]] = {
        "tokens": [(len(rank.selection.places), f"{len(rank.selection.places):,}") for rank in ranks],
        "targets": [(len(rank.selection.scored_rows), f"{len(rank.selection.scored_rows):,}") for rank in ranks],
        "attention": [(rank.attention, f"{rank.attention / mean:.0%}") for rank in ranks],
        "tower": [(rank.tower, f"{rank.tower:,}") for rank in ranks],
    }
    headings = "Rank", "Tokens", "Tokens that predict", "Attention, against the mean", "Tokens through the tower"
    rows = [f"<tr><th>{'</th><th>'.join(headings)}</th></tr>"]
    for number in range(len(ranks)):
        cells = [
            f'<td class="count-{name}">{bar(cells[number][0], max(cells)[0], colour(number), cells[number][1])}</td>'
            for name, cells in columns.items()
        ]
        rows.append(f"<tr><th>{number}</th>{''.join(cells)}</tr>")
    tensor, stages, experts = config.tensor_parallel_size, config.pipeline_parallel_size, config.expert_parallel_size
    notes = {
        f"With auto, each step sizes its own groups. This is a group of {len(ranks)}.": not config.sp_size,
        f"Each rank here stands for {tensor} GPUs, which divide its heads and its frames.": tensor > 1,
        f"These tokens pass {stages} pipeline stages, of which only the first decodes.": stages > 1,
        f"In each layer with experts, tokens also travel among {experts} ranks.": experts > 1,
    }
    note = " ".join(line for line, holds in notes.items() if holds)
    return section("Work", f'<table class="loads">{"".join(rows)}</table>', note)


def rope(view: Inspection) -> str:
    """Each line is a band from the least to the largest position in a sliver of the stream."""
    positions, total = view.sample.positions, len(view.sample)
    starts, top = np.unique(np.linspace(0, total - 1, 600).astype(int)), max(1, positions.max())
    shapes = []
    for axis in (2, 1, 0):
        low, high = (100 - 100 * end.reduceat(positions[axis], starts) / top for end in (np.minimum, np.maximum))
        points = [*zip(starts, low, strict=True), *zip(starts[::-1], high[::-1], strict=True)]
        listed = " ".join(f"{100 * x / total:.2f},{y:.2f}" for x, y in points)
        shapes.append(f'<polygon points="{listed}" fill="{colour(axis)}" stroke="{colour(axis)}"/>')
    legend = " ".join(f'<span class="key" style="background:{colour(n)}"></span>{name}' for n, name in enumerate("thw"))
    picture = f'<svg class="chart rope" viewBox="0 0 100 100" preserveAspectRatio="none">{"".join(shapes)}</svg>'
    note = f"{legend} &nbsp; Time, height and width, from 0 to {top:,}. Equal in text."
    return section("Rope positions", picture, note)


def block_map(view: Inspection) -> str:
    sample, total, shapes, kind = view.sample, len(view.sample), [], view.layers.widest
    if kind == LINEAR:
        return ""
    stops, reach = subtree_stops(sample.segments), view.layers.window if kind == WINDOW else len(view.sample)
    for number, rank in enumerate(view.ranks):
        for segment, start, stop in rank.spans:
            path = [keys for keys, end in zip(sample.segments, stops, strict=True) if keys.stop <= start < end]
            # `skipped` tokens lie between the keys and the queries, and not on their path.
            skipped, following = 0, sample.segments[segment].stop
            for keys in reversed([*path, sample.segments[segment]]):
                skipped += following - keys.stop
                rows = np.linspace(start, stop, 17)
                left, right = (np.clip(rows - skipped - back, keys.start, keys.stop) for back in (reach, 0))
                points = [*zip(left, rows, strict=True), *zip(right[::-1], rows[::-1], strict=True)]
                listed = " ".join(f"{x:.0f},{y:.0f}" for x, y in points)
                shapes.append(f'<polygon points="{listed}" fill="{colour(number)}"/>')
                following = keys.start
    note = "Queries down, keys across, coloured by the rank that holds the queries."
    note += " The ranks of a Ulysses group each compute some heads of all its rows." if view.ulysses_size > 1 else ""
    note += f" The indexer scores all of this, and attention sees {view.layers.window:,} keys of a row." * (
        kind == INDEXED
    )
    picture = (
        f'<svg class="chart map{" sparse" * (kind == INDEXED)}" viewBox="0 0 {total} {total}">{"".join(shapes)}</svg>'
    )
    return section(f"The mask of layers with {kind}", picture, note)
