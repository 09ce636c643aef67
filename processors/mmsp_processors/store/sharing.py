"""Gives the rows on one image or video the same frames and size, where `cutoff_len` has shrunk them unequally."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from mmsp_processors.media.description import MediaLimits
from mmsp_processors.samples.stream import Fit
from mmsp_processors.text.truncation import narrowest

Ceilings = dict[tuple[str, int], MediaLimits]  # The limits on a row's first image or video, by dataset and row.


class RowFit(NamedTuple):
    dataset: str
    row: int
    fit: Fit


def shared_ceilings(rows: Iterable[RowFit], evaluation: Collection[str]) -> Ceilings:
    """Returns the limits under which all rows of a group fit. The `evaluation` datasets never affect the others."""
    groups = defaultdict(list)
    for row in rows:
        evaluation_dataset = row.dataset if row.dataset in evaluation else None
        groups[evaluation_dataset, row.fit.group].append(row)
    ceilings: Ceilings = {}
    for group in groups.values():
        is_unequal = len({row.fit.media for row in group}) > 1
        if is_unequal:
            ceiling = narrowest([row.fit.ceiling for row in group if row.fit.ceiling])
            ceilings |= {(row.dataset, row.row): ceiling for row in group}
    return ceilings
