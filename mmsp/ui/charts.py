"""A sample as a whole: its strip, the ranks' loads, its rope positions, and its attending blocks."""

from itertools import pairwise
from statistics import fmean

import numpy as np

from mmsp.sharding.blocks import subtree_stops
from mmsp.ui.elements import bar, box, colour, lane, section
from mmsp.ui.inspection import Inspection

_KINDS = ("text", "supervised", "image", "video")


def token_kinds(view: Inspection) -> np.ndarray:
    kinds = view.supervised.astype(int)
    for span in view.sample.media_spans:
        kinds[span.start : span.stop] = _KINDS.index(span.media.kind)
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
    total, kinds = len(view.sample), token_kinds(view)
    counts = zip(_KINDS, np.bincount(kinds), strict=False)
    legend = " ".join(f'<span class="key {kind}"></span>{kind} {count:,}' for kind, count in counts if count)
    spans = [(number, span) for number, rank in enumerate(view.ranks) for span in rank.spans]
    lanes = [
        lane("tokens", [box(start, stop, total, _KINDS[kinds[start]]) for start, stop in stretches(kinds)]),
        lane("rank", [box(span.start, span.stop, total, label=str(n), fill=colour(n)) for n, span in spans]),
    ]
    if len(view.sample.segments) > 1:
        for number, segment in enumerate(view.sample.segments):
            name = ("" if segment.parent is None else "└ ") + segment_name(view, number)
            lanes.append(lane(name, [box(segment.start, segment.stop, total, "segment", f"{len(segment):,}")]))
    return section(f"{total:,} tokens", "".join(lanes), legend)


def loads(view: Inspection) -> str:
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
    return section("Work", f'<table class="loads">{"".join(rows)}</table>')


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
    sample, total, shapes = view.sample, len(view.sample), []
    stops = subtree_stops(sample.segments)
    for number, rank in enumerate(view.ranks):
        for segment, start, stop in rank.spans:
            first = sample.segments[segment].start
            shapes.append(f'<path d="M{first} {start}H{start}L{stop} {stop}H{first}Z" fill="{colour(number)}"/>')
            for keys, end in zip(sample.segments, stops, strict=True):
                if keys.stop <= start < end:
                    outline = f"M{keys.start} {start}H{keys.stop}V{stop}H{keys.start}Z"
                    shapes.append(f'<path d="{outline}" fill="{colour(number)}"/>')
    note = "Queries down, keys across, coloured by the rank that holds the queries."
    note += " The ranks of a Ulysses group each compute some heads of all its rows." if view.ulysses_size > 1 else ""
    picture = f'<svg class="chart map" viewBox="0 0 {total} {total}">{"".join(shapes)}</svg>'
    return section("Attention mask", picture, note)
