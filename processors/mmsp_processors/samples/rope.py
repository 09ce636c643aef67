"""Computes Qwen-VL's multimodal rope (M-RoPE) positions for a whole stream."""

from collections.abc import Sequence

import numpy as np

from mmsp_processors.samples.stream import MediaSpan


def rope_index(length: int, spans: Sequence[MediaSpan], steps_per_second: float | None) -> np.ndarray:
    """[3, length]: the time, row and column position of each token. Text has the same value in all three."""
    positions = np.empty((3, length), dtype=np.int64)
    done = following = 0
    for span in spans:
        positions[:, done : span.start] = following + np.arange(span.start - done)
        following += span.start - done
        grid = np.indices((len(span.frame_pairs), span.media.rows, span.media.columns)).reshape(3, -1)
        grid[0] = _time_steps(grid[0], span, steps_per_second)
        positions[:, span.start : span.stop] = following + grid
        following += int(grid.max()) + 1
        done = span.stop
    positions[:, done:] = following + np.arange(length - done)
    return positions


def highest_position(length: int, spans: Sequence[MediaSpan], steps_per_second: float | None) -> int:
    """The maximum of `rope_index`, computed without building that array."""
    for span in spans:
        last = int(_time_steps(np.array([len(span.frame_pairs) - 1]), span, steps_per_second)[0])
        length += max(last + 1, span.media.rows, span.media.columns) - (span.stop - span.start)
    return length - 1


def _time_steps(frame_pairs: np.ndarray, span: MediaSpan, steps_per_second: float | None) -> np.ndarray:
    if steps_per_second is None:
        return frame_pairs
    # In float32, as the model computes it at inference: the rounding decides where the floor falls.
    interval = np.float32(steps_per_second) * np.float32(span.media.seconds_per_unit)
    return (frame_pairs.astype(np.float32) * interval).astype(np.int64)
