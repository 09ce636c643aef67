"""Plans steps whose groups all have one size."""

import heapq
import math
from collections.abc import Sequence

from mmsp.planning.prices import Prices
from mmsp.planning.types import Assignment, Plan


def plan_fixed(prices: Prices, sp_size: int, max_tokens: int) -> Plan:
    """Returns the fewest micro-batches that keep every rank within `max_tokens`, with the time spread evenly."""
    groups = prices.cluster.ranks // sp_size
    capacity = sp_size * max_tokens
    costs = prices.seconds(sp_size).tolist()

    total_tokens = sum(min(tokens, capacity) for tokens in prices.tokens)
    micro_batches = math.ceil(total_tokens / (groups * capacity))
    while (bins := _fill_bins(prices.tokens, costs, micro_batches * groups, capacity)) is None:
        micro_batches += 1
    # A micro-batch lasts as long as its slowest group, so bins of like cost go together.
    bins.sort(key=lambda samples: -sum(costs[sample] for sample in samples))

    plan = []
    for first_bin in range(0, len(bins), groups):
        assignments = []
        for group, samples in enumerate(bins[first_bin : first_bin + groups]):
            ranks = range(group * sp_size, (group + 1) * sp_size)
            assignments.append(Assignment(ranks, tuple(sorted(samples))))
        plan.append(tuple(assignments))
    return tuple(plan)


def _fill_bins(tokens: Sequence[int], costs: Sequence[float], count: int, capacity: int) -> list[list[int]] | None:
    """Puts each sample, longest first, into the least loaded of `count` bins that has room for it.

    An empty bin takes any sample. Returns None if a sample fits in no bin.
    """
    bins: list[list[int]] = [[] for _ in range(count)]
    open_bins = [(0.0, index, 0) for index in range(count)]  # A heap of (cost, index, tokens).
    # A heap of (tokens, index, cost), for the bins that had no room for a longer sample.
    full_bins: list[tuple[int, int, float]] = []

    for sample in sorted(range(len(tokens)), key=lambda sample: -tokens[sample]):
        most_tokens = capacity - tokens[sample]  # A bin with more has no room for this sample.
        while full_bins and full_bins[0][0] <= most_tokens:
            bin_tokens, index, bin_cost = heapq.heappop(full_bins)
            heapq.heappush(open_bins, (bin_cost, index, bin_tokens))
        while True:
            if not open_bins:
                return None
            bin_cost, index, bin_tokens = heapq.heappop(open_bins)
            if bin_tokens == 0 or bin_tokens <= most_tokens:
                break
            heapq.heappush(full_bins, (bin_tokens, index, bin_cost))
        bins[index].append(sample)
        heapq.heappush(open_bins, (bin_cost + costs[sample], index, bin_tokens + tokens[sample]))
    return bins
