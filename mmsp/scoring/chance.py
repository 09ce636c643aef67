"""Says how far chance could move a mean score, or the difference between two.

The rows about one video tend to be right or wrong together, so whole groups of rows are resampled.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

LEVEL = 0.95
_TAIL = (1 - LEVEL) / 2
_RESAMPLES = 2000
_ROUNDING = 1e-12


class Estimate(NamedTuple):
    value: float  # The mean over the rows.
    interval: tuple[float, float] | None  # One group alone has none.
    rows: int
    groups: int


def _by_group(values: np.ndarray, groups: Sequence[Hashable]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sum of each group's values, and the number of its rows."""
    numbers: dict[Hashable, int] = {}
    group_of_row = [numbers.setdefault(group, len(numbers)) for group in groups]
    return np.bincount(group_of_row, weights=values), np.bincount(group_of_row)


def estimate(scores: Sequence[float], groups: Sequence[Hashable]) -> Estimate:
    """Returns the mean of the rows' scores, with its percentile bootstrap interval."""
    values = np.array(scores, dtype=float)
    sums, sizes = _by_group(values, groups)
    mean = float(values.mean())
    if len(sums) == 1:
        return Estimate(mean, None, len(values), 1)
    if not values.any() or (values == 1).all():
        # No resample differs from these, which would claim certainty. This is the exact bound for that many groups.
        bound = _TAIL ** (1 / len(sums))
        return Estimate(mean, (bound, 1.0) if mean else (0.0, 1 - bound), len(values), len(sums))
    random = np.random.RandomState(0)
    means = []
    for _ in range(_RESAMPLES):
        drawn = random.randint(len(sums), size=len(sums))
        means.append(sums[drawn].sum() / sizes[drawn].sum())
    low, high = np.quantile(means, [_TAIL, 1 - _TAIL]).tolist()
    return Estimate(mean, (low, high), len(values), len(sums))


def p_value(differences: Sequence[float], groups: Sequence[Hashable]) -> float:
    """Returns how often two equally good models would differ this much, given their differences on the same rows.

    It is a paired permutation test, which swaps the two models' answers for a random half of the groups.
    """
    sums, _ = _by_group(np.array(differences, dtype=float), groups)
    observed = abs(sums.sum())
    random = np.random.RandomState(0)
    as_large = 1  # The observed difference counts among them.
    for _ in range(_RESAMPLES):
        signs = 2 * random.randint(2, size=len(sums)) - 1
        if abs(sums @ signs) >= observed - _ROUNDING:
            as_large += 1
    return as_large / (_RESAMPLES + 1)
