"""The default planner for `sequence_parallel_size: auto`. Deterministic, and quick enough to run on every rank.

Given a deadline, a micro-batch is filled group by group: the costliest sample left opens a group of the least size that
meets the deadline, and the largest samples that still fit top it up. The search is over the deadlines: a few for the
first micro-batch, which takes the long tail, and by bisection one for all the others.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cache

import numpy as np

from mmsp.planning.cost import Prices
from mmsp.planning.fixed_groups import plan_fixed
from mmsp.planning.nodes import FreeRanks
from mmsp.planning.types import Assignment, Plan, tile

_PRECISION = 0.003
_FIRST_DEADLINES = 6
_MicroBatch = list[tuple[range, list[int]]]  # Groups, whose samples are numbered by ascending cost.


class _Packer:
    def __init__(self, prices: Prices, max_tokens: int) -> None:
        self.prices, self.max_tokens, cluster = prices, max_tokens, prices.cluster
        self.order = np.argsort(prices.seconds(1), kind="stable")
        # A sample too long for the whole world is planned as if it just filled it.
        tokens = np.minimum(np.array(prices.tokens)[self.order], cluster.ranks * max_tokens)
        self.tokens, self._token_bounds = tokens.tolist(), np.maximum.accumulate(tokens).tolist()
        stride = 1 if cluster.ranks <= 128 else cluster.node_size
        sizes = range(1, cluster.ranks + 1)
        self.sp_sizes = [size for size in sizes if size <= cluster.node_size or size % stride == 0 or size == sizes[-1]]
        self.times = cache(self._times)

    def _times(self, sp_size: int) -> tuple[list[float], list[float]]:
        """Each sample's seconds, and an ascending bound on them that can be searched."""
        seconds = self.prices.seconds(sp_size)[self.order]
        return seconds.tolist(), np.maximum.accumulate(seconds).tolist()

    def sp_sizes_for(self, sample: int) -> list[int]:
        return self.sp_sizes[bisect_left(self.sp_sizes, self.tokens[sample] / self.max_tokens) :]

    def _least_sp_size(self, sample: int, deadline: float) -> int | None:
        least = max(self.tokens[sample] / self.max_tokens, self.times(1)[0][sample] / deadline * (1 - 1e-9))
        for sp_size in self.sp_sizes[bisect_left(self.sp_sizes, least) :]:
            if self.times(sp_size)[0][sample] <= deadline:
                return sp_size
        return None

    def _top_up(self, members: list[int], left: list[int], sp_size: int, deadline: float) -> list[int]:
        (seconds, bounds), tokens, token_bounds = self.times(sp_size), self.tokens, self._token_bounds
        time = deadline - sum(seconds[n] for n in members)
        room = sp_size * self.max_tokens - sum(tokens[n] for n in members)
        while place := bisect_left(left, min(bisect_right(bounds, time), bisect_right(token_bounds, room))):
            members.append(sample := left.pop(place - 1))
            time, room = time - seconds[sample], room - tokens[sample]
        return members

    def fill(self, left: list[int], deadline: float) -> _MicroBatch:
        """One micro-batch, whose samples are taken out of `left`."""
        nodes, groups = FreeRanks(self.prices.cluster), []
        waiting: list[int] = []
        while left and (free := nodes.largest()):
            sp_size = self._least_sp_size(left[-1], deadline)
            if sp_size and (ranks := nodes.take(sp_size)):
                groups.append((ranks, self._top_up([left.pop()], left, sp_size, deadline)))
                continue
            # It waits for a later micro-batch, and so do all that cannot fit what is free.
            stop = min(len(left) - 1, bisect_left(left, bisect_right(self.times(1)[1], deadline * free)))
            waiting += reversed(left[stop:])
            del left[stop:]
        left += reversed(waiting)
        return groups

    def fill_all(self, samples: list[int], micro_batches: int, deadline: float) -> list[_MicroBatch] | None:
        left = samples.copy()
        filled = [groups for _ in range(micro_batches) if left and (groups := self.fill(left, deadline))]
        return None if left else filled

    def tightest(self, samples: list[int], micro_batches: int, most: float) -> list[_MicroBatch] | None:
        """All of `samples` in at most `micro_batches`, at the earliest deadline below `most`."""
        if most <= 0 or (best := self.fill_all(samples, micro_batches, most)) is None:
            return None
        seconds = self.times(1)[0]
        least = sum(seconds[sample] for sample in samples) / (micro_batches * self.prices.cluster.ranks)
        while most > least * (1 + _PRECISION):
            middle = math.sqrt(least * most)
            if filled := self.fill_all(samples, micro_batches, middle):
                best, most = filled, middle
            else:
                least = middle
        return best

    def plan(self, micro_batches: list[_MicroBatch]) -> Plan:
        order, size = self.order.tolist(), self.prices.cluster.ranks
        return tuple(
            tile([Assignment(ranks, tuple(sorted(order[n] for n in members))) for ranks, members in groups], size)
            for groups in micro_batches
        )

    def first_deadlines(self, most: float) -> Iterator[float]:
        """The costliest sample's time at its quicker sizes, and then whatever lets memory alone limit a micro-batch."""
        longest, quickest = len(self.tokens) - 1, math.inf
        times = []
        for sp_size in self.sp_sizes_for(longest):
            if (seconds := self.times(sp_size)[0][longest]) < quickest:
                times.append(quickest := seconds)
        times = [seconds for seconds in times if seconds < most]
        places = np.unique(np.geomspace(1, len(times), _FIRST_DEADLINES).round()).tolist() if times else []
        yield from (times[int(place) - 1] for place in places)
        yield most / self.prices.least_micro_batches(self.max_tokens)


def plan_auto(prices: Prices, max_tokens: int) -> Plan:
    """Never predicted slower than any fixed size that holds the longest sample."""
    packer, model, size = _Packer(prices, max_tokens), prices.model, prices.cluster.ranks
    everything, fewest = list(range(len(prices.tokens))), prices.least_micro_batches(max_tokens)
    sp_sizes = [d for d in range(1, size + 1) if size % d == 0 and (d * max_tokens >= max(prices.tokens) or d == size)]
    best = plan_fixed(prices, sp_sizes[0], max_tokens)
    seconds = prices.of_plan(best)

    def consider(plan: Plan) -> None:
        nonlocal best, seconds
        if (predicted := prices.of_plan(plan)) < seconds:
            best, seconds = plan, predicted

    def finish(first: list[_MicroBatch], spent: float, left: list[int], micro_batches: int) -> None:
        budget = seconds - model.step - spent - (len(first) + micro_batches) * model.micro_batch
        if micro_batches and (rest := packer.tightest(left, micro_batches, budget / micro_batches)):
            consider(packer.plan(first + rest))

    for micro_batches in (fewest, fewest + 1):
        finish([], 0.0, everything, micro_batches)
    for deadline in packer.first_deadlines(seconds - model.step - fewest * model.micro_batch):
        left = everything.copy()
        if (first := packer.fill(left, deadline)) and left:
            for micro_batches in (fewest - 1, fewest):
                finish([first], deadline, left, micro_batches)
    for sp_size in sp_sizes[1:]:
        if prices.lower_bound(max_tokens, sp_size) < seconds:
            consider(plan_fixed(prices, sp_size, max_tokens))
    return best
