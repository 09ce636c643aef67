"""Counts the cores that a process may use, and a rank's share of its node's."""

import os
from collections.abc import Sequence

import joblib


def usable_cores() -> int:
    """Returns the cores that this process is allowed on, or its container's quota if that is smaller."""
    return joblib.cpu_count()


def affinity() -> set[int]:
    """Returns the numbers of the cores that this process is allowed on."""
    if hasattr(os, "sched_getaffinity"):  # Only Linux has it.
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def share_of_cores(usable: int, local: set[int], of_node: Sequence[set[int]]) -> int:
    """Divides a rank's `usable` cores. `local` is its affinity, and `of_node` holds those of all its node's ranks.

    A rank that is bound to cores of its own shares those with nobody, but all ranks share a container's quota.
    """
    is_held_by_quota = usable < len(local)
    rivals = of_node if is_held_by_quota else [other for other in of_node if other & local]
    return max(1, usable // max(1, len(rivals)))
