"""Implements FlexSP's planner (Wang et al., arXiv 2412.01523): HiGHS solves an integer program for each micro-batch."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from mmsp.planning.nodes import FreeRanks
from mmsp.planning.prices import Prices
from mmsp.planning.types import Assignment, Cluster, MicroBatch, Plan, tile

_BUCKETS = 16  # The program tells apart only this many lengths of sample.
_MICRO_BATCH_COUNTS = 5


def plan_by_program(prices: Prices, max_tokens: int, seconds: float) -> Plan | None:
    """Returns the best plan found in about `seconds`, if any. Its group sizes are powers of two."""
    order = np.argsort(prices.tokens, kind="stable")
    sorted_tokens = np.array(prices.tokens)[order]
    fewest = prices.least_micro_batches(max_tokens)
    counts = range(fewest, min(fewest + _MICRO_BATCH_COUNTS, len(order) + 1))

    best: Plan | None = None
    for attempt, count in enumerate(counts):
        # Each micro-batch has a fixed cost, so more of them soon cannot win.
        added_seconds = (count - fewest) * prices.model.micro_batch
        if best and prices.lower_bound(max_tokens) + added_seconds >= prices.of_plan(best):
            break
        time_limit = seconds / 2 ** (attempt + 1) / count  # Each attempt gets half of the time that is left.
        parts = _cut_evenly(order, sorted_tokens, count)
        micro_batches = [_plan_micro_batch(prices, samples, max_tokens, time_limit) for samples in parts]
        plan = tuple(groups for groups in micro_batches if groups)
        if len(plan) < len(parts):
            continue
        if best is None or prices.of_plan(plan) < prices.of_plan(best):
            best = plan
    return best


def _cut_evenly(order: np.ndarray, tokens: np.ndarray, count: int) -> list[np.ndarray]:
    """Cuts `order` into at most `count` consecutive parts, so that the largest has as few `tokens` as can be."""
    tokens_before = np.cumsum([0, *tokens])

    def boundaries(most_tokens: int) -> list[int]:
        found = [0]
        while found[-1] < len(order) and len(found) <= count:
            limit = tokens_before[found[-1]] + most_tokens
            found.append(int(np.searchsorted(tokens_before, limit, side="right")) - 1)
        return found

    low = int(tokens.max())
    high = int(tokens_before[-1])
    while low < high:
        middle = (low + high) // 2
        if boundaries(middle)[-1] == len(order):
            high = middle
        else:
            low = middle + 1
    return np.split(order, boundaries(low)[1:-1])


def bucket(tokens: Sequence[int], count: int) -> list[int]:
    """Returns the ends of `count` buckets of the ascending `tokens` that need the least padding to equal lengths."""
    size = len(tokens)
    tokens_before = np.cumsum([0, *tokens])
    starts, stops = np.ogrid[: size + 1, : size + 1]
    padded = (stops - starts) * np.array(tokens)[stops - 1]
    unpadded = tokens_before[stops] - tokens_before[starts]
    padding = np.where(starts < stops, padded - unpadded, np.inf)  # [start, stop] of one bucket.

    # Each round allows one more bucket, and notes the best start of that bucket for every stop.
    least_padding = padding[0]
    best_starts = []
    for _ in range(min(count, size) - 1):
        totals = least_padding[:, None] + padding
        best_starts.append(totals.argmin(0))
        least_padding = totals.min(0)

    ends = [size]
    for best_start in reversed(best_starts):
        ends.append(int(best_start[ends[-1]]))
    return ends[::-1]


def _plan_micro_batch(prices: Prices, samples: np.ndarray, max_tokens: int, time_limit: float) -> MicroBatch | None:
    """Returns the groups for `samples`, which ascend in length, or None if the solver finds none in time."""
    lengths = np.array(prices.tokens)[samples].tolist()
    buckets = np.split(samples, bucket(lengths, _BUCKETS)[:-1])

    ranks = prices.cluster.ranks
    sp_sizes = []  # The size of every group that a solution might use, in descending order.
    for exponent in reversed(range(ranks.bit_length())):
        sp_size = 2**exponent
        sp_sizes += [sp_size] * min(ranks // sp_size, len(samples))

    counts = _solve(prices, buckets, np.array(sp_sizes), max_tokens, time_limit)
    if counts is None:
        return None
    return _assign_ranks(prices.cluster, buckets, sp_sizes, counts)


def _solve(
    prices: Prices, buckets: list[np.ndarray], sp_sizes: np.ndarray, max_tokens: int, time_limit: float
) -> np.ndarray | None:
    """Returns [groups, buckets]: how many samples of each bucket each possible group takes.

    The variables are those counts, then whether each group is used, and last the time, which is minimised.
    """
    groups = len(sp_sizes)
    tokens = np.array(prices.tokens)
    bucket_counts = np.array([len(samples) for samples in buckets])
    bucket_lengths = np.array([tokens[samples].max() for samples in buckets])
    bucket_seconds = {}
    for sp_size in set(sp_sizes.tolist()):
        seconds = prices.seconds(sp_size)
        bucket_seconds[sp_size] = [seconds[samples].max() for samples in buckets]

    # Each constraint is a row of blocks, one for each of the three kinds of variable.
    identity = sparse.eye_array(groups, format="csr")
    group_seconds = sparse.block_diag([[bucket_seconds[sp_size]] for sp_size in sp_sizes])
    within_time = [group_seconds, None, -np.ones((groups, 1))]
    ranks_needed = sparse.kron(identity, bucket_lengths[None] / max_tokens)
    within_memory = [ranks_needed, sparse.diags_array(-sp_sizes.astype(float)), None]
    same_as_next = np.flatnonzero(sp_sizes[1:] == sp_sizes[:-1])
    equal_groups_in_order = [None, identity[same_as_next + 1] - identity[same_as_next], None]
    within_world = [None, sp_sizes[None], None]
    all_samples_taken = [sparse.kron(np.ones((1, groups)), sparse.eye_array(len(buckets))), None, None]
    matrix = sparse.block_array([within_time, within_memory, equal_groups_in_order, within_world, all_samples_taken])

    rows_at_most_zero = 2 * groups + len(same_as_next)
    lower = [-np.inf] * (rows_at_most_zero + 1) + bucket_counts.tolist()
    upper = [0] * rows_at_most_zero + [prices.cluster.ranks] + bucket_counts.tolist()

    count_variables = groups * len(buckets)
    most_taken = np.minimum(bucket_counts, sp_sizes[:, None] * max_tokens // bucket_lengths).ravel()
    is_integer = np.append(np.ones(count_variables + groups), 0)
    objective = np.append(np.zeros(count_variables + groups), 1)
    result = milp(
        objective,
        integrality=is_integer,
        bounds=Bounds(0, [*most_taken, *[1] * groups, np.inf]),
        constraints=LinearConstraint(matrix, lower, upper),
        options={"time_limit": time_limit, "mip_rel_gap": 0.005},
    )
    if result.x is None:
        return None
    return result.x[:count_variables].round().astype(int).reshape(groups, len(buckets))


def _assign_ranks(
    cluster: Cluster, buckets: list[np.ndarray], sp_sizes: list[int], counts: np.ndarray
) -> MicroBatch | None:
    """Turns a solution into a micro-batch. Returns None if its groups cannot be placed on the nodes."""
    free_ranks = FreeRanks(cluster)
    remaining = [samples.tolist() for samples in buckets]
    assignments = []
    for sp_size, group_counts in zip(sp_sizes, counts, strict=True):
        members = []
        for samples, count in zip(remaining, group_counts, strict=True):
            members += [samples.pop() for _ in range(count)]
        if not members:
            continue
        ranks = free_ranks.take(sp_size)
        if ranks is None:
            return None
        assignments.append(Assignment(ranks, tuple(sorted(members))))
    return tile(assignments, cluster.ranks)
