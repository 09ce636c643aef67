"""FlexSP's planner (Wang et al., arXiv 2412.01523): an integer program for each micro-batch, solved by HiGHS."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from mmsp.planning.cost import Prices
from mmsp.planning.nodes import FreeRanks
from mmsp.planning.types import Assignment, MicroBatch, Plan, tile

_BUCKETS = 16
_MICRO_BATCH_COUNTS = 5


def plan_by_program(prices: Prices, max_tokens: int, seconds: float) -> Plan | None:
    """The best plan found in about `seconds`, if any. Its sizes are powers of two."""
    order, fewest = np.argsort(prices.tokens, kind="stable"), prices.least_micro_batches(max_tokens)
    best: Plan | None = None
    for number, count in enumerate(range(fewest, min(fewest + _MICRO_BATCH_COUNTS, len(order) + 1))):
        # Each micro-batch has a fixed cost, so more of them soon cannot win.
        added = (count - fewest) * prices.model.micro_batch
        if best and prices.lower_bound(max_tokens) + added >= prices.of_plan(best):
            break
        parts = _cut_evenly(order, np.array(prices.tokens)[order], count)
        micro_batches = [_solve(prices, part, max_tokens, seconds / 2 ** (number + 1) / count) for part in parts]
        plan = tuple(groups for groups in micro_batches if groups)
        if len(plan) == len(parts) and (best is None or prices.of_plan(plan) < prices.of_plan(best)):
            best = plan
    return best


def _cut_evenly(order: np.ndarray, tokens: np.ndarray, count: int) -> list[np.ndarray]:
    """At most `count` consecutive parts, the largest with as few tokens as can be."""
    ends = np.cumsum([0, *tokens])

    def cuts(most: int) -> list[int]:
        found = [0]
        while found[-1] < len(order) and len(found) <= count:
            found.append(int(np.searchsorted(ends, ends[found[-1]] + most, side="right")) - 1)
        return found

    low, high = int(tokens.max()), int(ends[-1])
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if cuts(middle)[-1] == len(order) else (middle + 1, high)
    return np.split(order, cuts(low)[1:-1])


def bucket(tokens: Sequence[int], count: int) -> list[int]:
    """Where each bucket of the ascending `tokens` ends, such that rounding up to its longest adds the least."""
    values, sums, size = np.array(tokens), np.cumsum([0, *tokens]), len(tokens)
    starts, stops = np.ogrid[: size + 1, : size + 1]
    added = np.where(starts < stops, (stops - starts) * values[stops - 1] - (sums[stops] - sums[starts]), np.inf)
    best, choices = added[0], []
    for _ in range(min(count, size) - 1):
        choices.append((best[:, None] + added).argmin(0))
        best = (best[:, None] + added).min(0)
    ends = [size]
    for choice in reversed(choices):
        ends.append(int(choice[ends[-1]]))
    return ends[::-1]


def _solve(prices: Prices, part: np.ndarray, max_tokens: int, seconds: float) -> MicroBatch | None:
    """Variables: for each possible group, how many of each bucket it takes and whether it exists; then the time."""
    size, tokens = prices.cluster.ranks, np.array(prices.tokens)
    buckets = np.split(part, bucket(tokens[part].tolist(), _BUCKETS)[:-1])
    counts, lengths = np.array([len(b) for b in buckets]), np.array([tokens[b].max() for b in buckets])
    powers = [2**power for power in reversed(range(size.bit_length()))]
    sp_sizes = np.array([d for d in powers for _ in range(min(size // d, len(part)))])
    by_sp_size = {d: [prices.seconds(d)[b].max() for b in buckets] for d in powers}
    groups, width = len(sp_sizes), len(buckets)
    alike = np.flatnonzero(sp_sizes[1:] == sp_sizes[:-1])
    identity = sparse.eye_array(groups, format="csr")
    matrix = sparse.block_array(
        [
            [sparse.block_diag([[by_sp_size[d]] for d in sp_sizes]), None, -np.ones((groups, 1))],
            [sparse.kron(identity, lengths[None] / max_tokens), sparse.diags_array(-sp_sizes.astype(float)), None],
            [None, identity[alike + 1] - identity[alike], None],  # Equal groups are used in order.
            [None, sp_sizes[None], None],
            [sparse.kron(np.ones((1, groups)), sparse.eye_array(width)), None, None],
        ]
    )
    zeros = 2 * groups + len(alike)
    constraints = LinearConstraint(matrix, [*[-np.inf] * (zeros + 1), *counts], [*[0] * zeros, size, *counts])
    most = np.minimum(counts, sp_sizes[:, None] * max_tokens // lengths).ravel()
    whole = np.append(np.ones(groups * (width + 1)), 0)
    bounds = Bounds(0, [*most, *[1] * groups, np.inf])
    options = {"time_limit": seconds, "mip_rel_gap": 0.005}
    result = milp(1 - whole, integrality=whole, bounds=bounds, constraints=constraints, options=options)
    if result.x is None:
        return None
    nodes, waiting, chosen = FreeRanks(prices.cluster), [b.tolist() for b in buckets], []
    takings = result.x[: groups * width].round().astype(int).reshape(groups, width)
    for sp_size, taken in zip(sp_sizes.tolist(), takings, strict=True):
        if samples := [left.pop() for left, count in zip(waiting, taken, strict=True) for _ in range(count)]:
            if (ranks := nodes.take(sp_size)) is None:
                return None
            chosen.append(Assignment(ranks, tuple(sorted(samples))))
    return tile(chosen, size)
