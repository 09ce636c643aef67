"""Gives the rows on one image or video the same frames and size, where `cutoff_len` has shrunk them unequally."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from mmsp_processors.media.description import MediaLimits
from mmsp_processors.samples.stream import Fit
from mmsp_processors.text.truncation import narrowest

Ceilings = dict[tuple[str, int], MediaLimits]  # By dataset and row, for the row's first image or video.


class RowFit(NamedTuple):
    dataset: str
    row: int
    fit: Fit


def shared_ceilings(rows: Iterable[RowFit], evaluation: Collection[str]) -> Ceilings:
    """Returns the limits under which all rows of a group fit. The `evaluation` datasets never affect the others."""
    groups = defaultdict(list)
    for row in rows:
        apart = row.dataset if row.dataset in evaluation else None
        groups[apart, row.fit.group].append(row)
    ceilings: Ceilings = {}
    for group in groups.values():
        if len({row.fit.media for row in group}) > 1:
            ceiling = narrowest([row.fit.ceiling for row in group if row.fit.ceiling])
            ceilings |= {(row.dataset, row.row): ceiling for row in group}
    return ceilings
