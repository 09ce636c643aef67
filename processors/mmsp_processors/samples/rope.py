"""Computes Qwen-VL's multimodal rope (M-RoPE) positions for a whole stream."""

from collections.abc import Sequence

import numpy as np

from mmsp_processors.samples.stream import MediaSpan


def rope_index(length: int, spans: Sequence[MediaSpan], steps_per_second: float | None) -> np.ndarray:
    """Returns the time, row and column position of each token, as [3, length]. Text has the same value in all three."""
    positions = np.empty((3, length), dtype=np.int64)
    text_start = 0
    next_position = 0
    for span in spans:
        text_length = span.start - text_start
        positions[:, text_start : span.start] = next_position + np.arange(text_length)
        next_position += text_length
        grid = np.indices((len(span.frame_pairs), span.media.rows, span.media.columns)).reshape(3, -1)
        grid[0] = _time_steps(grid[0], span, steps_per_second)
        positions[:, span.start : span.stop] = next_position + grid
        next_position += int(grid.max()) + 1
        text_start = span.stop
    positions[:, text_start:] = next_position + np.arange(length - text_start)
    return positions


def highest_position(length: int, spans: Sequence[MediaSpan], steps_per_second: float | None) -> int:
    """Returns the maximum of `rope_index`, without building that array."""
    used_positions = length - sum(span.stop - span.start for span in spans)
    for span in spans:
        last_pair = np.array([len(span.frame_pairs) - 1])
        last_time = int(_time_steps(last_pair, span, steps_per_second)[0])
        used_positions += max(last_time + 1, span.media.rows, span.media.columns)
    return used_positions - 1


def _time_steps(frame_pairs: np.ndarray, span: MediaSpan, steps_per_second: float | None) -> np.ndarray:
    if steps_per_second is None:
        return frame_pairs
    # This is in float32, as in the model at inference, since the rounding decides where the floor falls.
    interval = np.float32(steps_per_second) * np.float32(span.media.seconds_per_unit)
    return (frame_pairs.astype(np.float32) * interval).astype(np.int64)
