"""How many cores a process may use, and a rank's share of its node's."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import joblib
import psutil


def usable_cores() -> int:
    """The cores that this process is allowed on, or its container's quota if that is smaller."""
    return joblib.cpu_count()


def decoding_threads(stated: int, ranks_on_node: int) -> int:
    """`stated` is `dataloader_num_workers`, where 0 asks for the rank's share of the node's cores."""
    return stated or _share(ranks_on_node)


@cache
def _share(ranks_on_node: int) -> int:
    own = together = usable_cores()
    if ranks_on_node > 1 and sys.platform == "linux":
        # A rank that is bound to its own cores must not divide those again, but it still shares the container's quota.
        # joblib counts for the calling thread, so a thread that is allowed on every rank's cores asks.
        with suppress(OSError, psutil.Error), ThreadPoolExecutor(1) as thread:
            thread.submit(os.sched_setaffinity, 0, _cores_of_all_ranks(ranks_on_node)).result()
            together = thread.submit(usable_cores).result()
    return max(1, min(own, together // ranks_on_node))


def _cores_of_all_ranks(ranks_on_node: int) -> set[int]:
    """Their launcher is the nearest ancestor with a child for each rank. Shell scripts may stand in between."""
    rank = psutil.Process()
    families = (ancestor.children() for ancestor in rank.parents())
    ranks = next((children for children in families if len(children) >= ranks_on_node), [rank])
    return {core for process in ranks for core in process.cpu_affinity()}
