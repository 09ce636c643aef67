"""Holds the completions of a step's rows with their rewards, and gives their advantages."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_DEVIATION_FLOOR = 1e-4


@dataclass(frozen=True)
class Group:
    """One row's completions. All fields are plain values, so that JSON holds them."""

    dataset: str
    row: int
    tokens: list[list[int]]
    texts: list[str]
    entropies: list[float]  # The sum over each completion's tokens.
    rewards: dict[str, list[float]]  # By the reward's name. A value is NaN where the reward does not apply.
    totals: list[float]  # The weighted sums. One is NaN if no reward applies.

    @property
    def varies(self) -> bool:
        """Whether the rewards tell any two completions apart."""
        return len({total for total in self.totals if not np.isnan(total)}) > 1


def weighted_sums(values: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    """Adds up the rewards along the last axis."""
    return np.where(np.isnan(values).all(-1), np.nan, np.nansum(values * weights, axis=-1))


def deviations(totals: np.ndarray, axis: int | None) -> np.ndarray:
    """Returns the sample deviation of the rewards that exist, which is 0 for fewer than two."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nan_to_num(np.nanstd(totals, axis=axis, ddof=1, keepdims=True))


def advantages(groups: Sequence[Group], scale: str) -> np.ndarray:
    """Returns [rows, completions]. Equal rewards give exactly 0, whatever their mean rounds to."""
    totals = np.array([group.totals for group in groups], dtype=np.float64)
    varies = np.array([group.varies for group in groups])
    centred = np.zeros_like(totals)
    centred[varies] = np.nan_to_num(totals[varies] - np.nanmean(totals[varies], axis=1, keepdims=True))
    if scale == "none":
        return centred
    return centred / (deviations(totals, axis=1 if scale == "group" else None) + _DEVIATION_FLOOR)


def log_lines(groups: Sequence[Group], all_advantages: np.ndarray) -> Iterator[dict[str, Any]]:
    for group, of_group in zip(groups, all_advantages.tolist(), strict=True):
        for sample, advantage in enumerate(of_group):
            yield {
                "dataset": group.dataset,
                "row": group.row,
                "completion": group.texts[sample],
                "completion_ids": group.tokens[sample],
                "rewards": {name: _or_none(values[sample]) for name, values in group.rewards.items()},
                "reward": _or_none(group.totals[sample]),
                "advantage": advantage,
            }


def _or_none(value: float) -> float | None:
    return None if np.isnan(value) else value
