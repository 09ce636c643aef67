"""The public Python interface. Everything in `__all__` keeps working in later releases."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mmsp.config import Config, load_config
from mmsp.errors import USER_ERRORS, UserError
from mmsp.train import start

if TYPE_CHECKING:
    import numpy as np

__all__ = ["USER_ERRORS", "Config", "RankShare", "load_config", "shard_sample", "train"]


def train(config: Config) -> None:
    """Trains as `mmsp train` does. It joins a launcher's world, or else starts its own ranks if it needs several."""
    os.environ.update(config.secrets)
    if status := start(config):
        raise UserError(f"Training ended with status {status}, for the reason that its ranks printed.")


@dataclass(frozen=True, eq=False)
class RankShare:
    """One rank's part of a sample."""

    places: "np.ndarray"  # [tokens]: where each stands in the whole sample.
    ids: "np.ndarray"  # [tokens]
    targets: "np.ndarray"  # [tokens]: the next token where that is supervised, else -100.
    positions: "np.ndarray"  # [3, tokens]: rope's t, h and w.
    media: list[tuple[tuple[str, ...], tuple[int, ...]]]  # Files, and which of their frame pairs to decode.


def shard_sample(config: Config, row: int = 0) -> list[RankShare]:
    """Divides a row of the first dataset among `sequence_parallel_size` ranks. It decodes nothing."""
    from mmsp.commands.assembly import open_source
    from mmsp.commands.inspection import inspect_row
    from mmsp.commands.results.finding import find_start

    config.require("dataset")
    os.environ.update(config.secrets)
    config = find_start(config).config
    with tempfile.TemporaryDirectory() as scratch:
        view = inspect_row(config, open_source(config), row, Path(scratch))
    sample = view.sample
    shares = []
    for rank in view.ranks:
        places = rank.selection.places
        media = [(item.sources, frame_pairs) for item, frame_pairs in rank.selection.frame_pairs]
        shares.append(RankShare(places, sample.ids[places], sample.targets[places], sample.positions[:, places], media))
    return shares
