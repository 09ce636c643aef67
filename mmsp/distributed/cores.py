"""Counts the cores that a process may use, and a rank's share of its node's."""

import os

import joblib


def usable_cores() -> int:
    """Returns the cores that this process is allowed on, or its container's quota if that is smaller."""
    return joblib.cpu_count()


def decoding_threads(stated: int, ranks_on_node: int) -> int:
    """Returns a rank's number of decoding threads. `stated` is `dataloader_num_workers`, where 0 asks for its share.

    The ranks divide the node's cores evenly. A rank that is bound to only some of the cores takes those for its own,
    and does not divide them again.
    """
    if stated:
        return stated
    if _is_bound():
        return usable_cores()
    return max(1, usable_cores() // ranks_on_node)


def _is_bound() -> bool:
    """Returns whether this process's CPU affinity is narrower than the machine."""
    if not hasattr(os, "sched_getaffinity"):  # Only Linux has it.
        return False
    return len(os.sched_getaffinity(0)) < (os.cpu_count() or 1)
