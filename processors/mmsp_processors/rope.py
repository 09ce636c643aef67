"""Rope positions of a whole stream."""

from collections.abc import Sequence

import numpy as np

from mmsp_processors.stream import Span


def rope_index(length: int, spans: Sequence[Span], steps_per_second: float | None) -> np.ndarray:
    """[3, length]: the time, row and column position of each token. Text has the same value in all three."""
    positions = np.empty((3, length), dtype=np.int64)
    done = following = 0
    for span in spans:
        positions[:, done : span.start] = following + np.arange(span.start - done)
        following += span.start - done
        grid = np.indices((len(span.units), span.media.rows, span.media.columns)).reshape(3, -1)
        if steps_per_second is not None:
            # In float32, as the model computes it at inference: the rounding decides where the floor falls.
            interval = np.float32(steps_per_second) * np.float32(span.media.seconds_per_unit)
            grid[0] = grid[0].astype(np.float32) * interval
        positions[:, span.start : span.stop] = following + grid
        following += int(grid.max()) + 1
        done = span.stop
    positions[:, done:] = following + np.arange(length - done)
    return positions
