"""Plans whose groups all have one size."""

import heapq
import math
from collections.abc import Sequence

from mmsp.planning.cost import Prices
from mmsp.planning.types import Assignment, Plan


def plan_fixed(prices: Prices, sp_size: int, max_tokens: int) -> Plan:
    """The fewest micro-batches in which each group stays within `max_tokens` a rank, with the time spread evenly."""
    groups, room, costs = prices.cluster.ranks // sp_size, sp_size * max_tokens, prices.seconds(sp_size).tolist()
    micro_batches = math.ceil(sum(min(tokens, room) for tokens in prices.tokens) / (groups * room))
    while (bins := _fill(prices.tokens, costs, micro_batches * groups, room)) is None:
        micro_batches += 1
    # A micro-batch lasts as long as its slowest group, so bins of like cost go together.
    bins.sort(key=lambda members: -sum(costs[number] for number in members))
    return tuple(
        tuple(
            Assignment(range(g * sp_size, (g + 1) * sp_size), tuple(sorted(bins[r * groups + g])))
            for g in range(groups)
        )
        for r in range(micro_batches)
    )


def _fill(tokens: Sequence[int], costs: Sequence[float], count: int, room: int) -> list[list[int]] | None:
    """Longest first, each into the least loaded bin with room. An empty bin takes any sample."""
    bins: list[list[int]] = [[] for _ in range(count)]
    ready = [(0.0, place, 0) for place in range(count)]  # By load.
    full: list[tuple[int, int, float]] = []  # By tokens: those that a longer sample did not fit.
    for number in sorted(range(len(tokens)), key=lambda number: -tokens[number]):
        while full and full[0][0] + tokens[number] <= room:
            held, place, load = heapq.heappop(full)
            heapq.heappush(ready, (load, place, held))
        while ready and ready[0][2] and ready[0][2] + tokens[number] > room:
            load, place, held = heapq.heappop(ready)
            heapq.heappush(full, (held, place, load))
        if not ready:
            return None
        load, place, held = ready[0]
        heapq.heapreplace(ready, (load + costs[number], place, held + tokens[number]))
        bins[place].append(number)
    return bins
