"""Plans groups of any sizes, for `sequence_parallel_size: auto`. It is deterministic, and quick enough for every rank.

Given a deadline, a micro-batch is filled group by group: the costliest sample left opens a group of the least size that
meets the deadline, and the largest samples that still fit top it up. The search is over the deadlines: a few for the
first micro-batch, which takes the long tail, and by bisection one for all the others.
"""

import math
from bisect import bisect_left, bisect_right
from functools import cache
from typing import NamedTuple

import numpy as np

from mmsp.planning.fixed_groups import plan_fixed
from mmsp.planning.nodes import FreeRanks
from mmsp.planning.prices import Prices
from mmsp.planning.types import Assignment, Cluster, Plan, tile

_PRECISION = 0.003  # Bisection stops when it knows the deadline to this relative error.
_FIRST_DEADLINES = 6
_MOST_RANKS_FOR_EVERY_SIZE = 128  # In a larger world, a group that spans nodes takes whole ones.
_MicroBatch = list[tuple[range, list[int]]]  # Each group's ranks, and its samples as `_Packer` numbers them.


class _Times(NamedTuple):
    seconds: list[float]  # Each sample's seconds in a group of one size.
    bounds: list[float]  # Their running maximum, which ascends and so can be searched.


def _group_sizes(cluster: Cluster) -> list[int]:
    """Returns the group sizes that are worth trying, in ascending order."""
    sizes = range(1, cluster.ranks + 1)
    if cluster.ranks <= _MOST_RANKS_FOR_EVERY_SIZE:
        return list(sizes)
    node_size = cluster.node_size
    return [size for size in sizes if size <= node_size or size % node_size == 0 or size == cluster.ranks]


class _Packer:
    """Packs samples into micro-batches that meet a deadline. It numbers the samples by ascending cost on one rank."""

    def __init__(self, prices: Prices, max_tokens: int) -> None:
        self._prices = prices
        self._max_tokens = max_tokens
        self._order = np.argsort(prices.seconds(sp_size=1), kind="stable")
        # A sample too long for the whole world is planned as if it just filled it.
        tokens = np.minimum(np.array(prices.tokens)[self._order], prices.cluster.ranks * max_tokens)
        self._tokens = tokens.tolist()
        self._token_bounds = np.maximum.accumulate(tokens).tolist()
        self._sp_sizes = _group_sizes(prices.cluster)
        self._times = cache(self._compute_times)

    def _compute_times(self, sp_size: int) -> _Times:
        seconds = self._prices.seconds(sp_size)[self._order]
        return _Times(seconds.tolist(), np.maximum.accumulate(seconds).tolist())

    def _sp_sizes_from(self, least: float) -> list[int]:
        return self._sp_sizes[bisect_left(self._sp_sizes, least) :]

    def _least_sp_size(self, sample: int, deadline: float) -> int | None:
        """Returns the size of the smallest group that holds the sample and meets the deadline, if there is one."""
        least_for_memory = self._tokens[sample] / self._max_tokens
        # No group does better than a linear speed-up. The factor allows for rounding.
        least_for_time = self._times(1).seconds[sample] / deadline * (1 - 1e-9)
        for sp_size in self._sp_sizes_from(max(least_for_memory, least_for_time)):
            if self._times(sp_size).seconds[sample] <= deadline:
                return sp_size
        return None

    def _fill_group(self, remaining: list[int], sp_size: int, deadline: float) -> list[int]:
        """Takes the costliest sample out of `remaining`, and then the costliest that still fit beside it."""
        seconds, second_bounds = self._times(sp_size)
        members = [remaining.pop()]
        seconds_left = deadline - seconds[members[0]]
        tokens_left = sp_size * self._max_tokens - self._tokens[members[0]]
        while True:
            first_too_slow = bisect_right(second_bounds, seconds_left)
            first_too_long = bisect_right(self._token_bounds, tokens_left)
            fitting = bisect_left(remaining, min(first_too_slow, first_too_long))
            if not fitting:
                return members
            sample = remaining.pop(fitting - 1)
            members.append(sample)
            seconds_left -= seconds[sample]
            tokens_left -= self._tokens[sample]

    def fill(self, remaining: list[int], deadline: float) -> _MicroBatch:
        """Returns one micro-batch, and takes its samples out of `remaining`, which ascends."""
        free_ranks = FreeRanks(self._prices.cluster)
        groups: _MicroBatch = []
        postponed: list[int] = []
        while remaining:
            largest_group = free_ranks.largest()
            if not largest_group:
                break
            sp_size = self._least_sp_size(remaining[-1], deadline)
            ranks = free_ranks.take(sp_size) if sp_size else None
            if ranks:
                groups.append((ranks, self._fill_group(remaining, len(ranks), deadline)))
                continue
            # The costliest sample waits for a later micro-batch, and so do all that are too slow for the free ranks.
            first_too_slow = bisect_right(self._times(1).bounds, deadline * largest_group)
            staying = min(len(remaining) - 1, bisect_left(remaining, first_too_slow))
            postponed += reversed(remaining[staying:])
            del remaining[staying:]
        remaining += reversed(postponed)
        return groups

    def _fill_all(self, samples: list[int], count: int, deadline: float) -> list[_MicroBatch] | None:
        """Returns at most `count` micro-batches that hold all the samples, or None if some are left over."""
        remaining = samples.copy()
        micro_batches = []
        for _ in range(count):
            if not remaining:
                break
            groups = self.fill(remaining, deadline)
            if groups:
                micro_batches.append(groups)
        return None if remaining else micro_batches

    def tightest(self, samples: list[int], count: int, latest: float) -> list[_MicroBatch] | None:
        """Packs the samples into at most `count` micro-batches, at the earliest deadline up to `latest` that works."""
        if latest <= 0:
            return None
        best = self._fill_all(samples, count, latest)
        if best is None:
            return None
        seconds = self._times(1).seconds
        earliest = sum(seconds[sample] for sample in samples) / (count * self._prices.cluster.ranks)
        while latest > earliest * (1 + _PRECISION):
            middle = math.sqrt(earliest * latest)
            micro_batches = self._fill_all(samples, count, middle)
            if micro_batches:
                best = micro_batches
                latest = middle
            else:
                earliest = middle
        return best

    def plan(self, micro_batches: list[_MicroBatch]) -> Plan:
        """Returns the micro-batches as a plan, with the samples under their numbers in the step."""
        order = self._order.tolist()
        plan = []
        for groups in micro_batches:
            assignments = []
            for ranks, members in groups:
                samples = sorted(order[member] for member in members)
                assignments.append(Assignment(ranks, tuple(samples)))
            plan.append(tile(assignments, self._prices.cluster.ranks))
        return tuple(plan)

    def first_deadlines(self, budget: float) -> list[float]:
        """Returns the deadlines to try for the first micro-batch, if all micro-batches together have `budget` seconds.

        They are some of the costliest sample's times in ever larger groups, and then an even share of the budget, at
        which memory alone limits a micro-batch.
        """
        costliest = len(self._tokens) - 1
        quickest = math.inf
        times = []
        for sp_size in self._sp_sizes_from(self._tokens[costliest] / self._max_tokens):
            seconds = self._times(sp_size).seconds[costliest]
            if seconds < min(quickest, budget):
                quickest = seconds
                times.append(seconds)
        deadlines = []
        if times:
            positions = np.unique(np.geomspace(1, len(times), _FIRST_DEADLINES).round())
            deadlines = [times[int(position) - 1] for position in positions]
        return [*deadlines, budget / self._prices.least_micro_batches(self._max_tokens)]


def _fixed_sizes(prices: Prices, max_tokens: int) -> list[int]:
    """Returns the divisors of the world that hold the longest sample, in ascending order, and the world itself."""
    ranks = prices.cluster.ranks
    longest = max(prices.tokens)
    smaller = [size for size in range(1, ranks) if ranks % size == 0 and size * max_tokens >= longest]
    return [*smaller, ranks]


def plan_auto(prices: Prices, max_tokens: int) -> Plan:
    """Returns a plan that is never predicted slower than one of any fixed size that holds the longest sample."""
    packer = _Packer(prices, max_tokens)
    model = prices.model
    all_samples = list(range(len(prices.tokens)))
    fewest = prices.least_micro_batches(max_tokens)
    smallest_size, *larger_sizes = _fixed_sizes(prices, max_tokens)
    best_plan = plan_fixed(prices, smallest_size, max_tokens)
    best_seconds = prices.of_plan(best_plan)

    def consider(plan: Plan) -> None:
        nonlocal best_plan, best_seconds
        seconds = prices.of_plan(plan)
        if seconds < best_seconds:
            best_plan = plan
            best_seconds = seconds

    def complete(begun: list[_MicroBatch], spent_seconds: float, remaining: list[int], count: int) -> None:
        """Considers the `begun` micro-batches followed by `count` more, if those can be quick enough to win."""
        if not count:
            return
        budget = best_seconds - model.step - spent_seconds - (len(begun) + count) * model.micro_batch
        rest = packer.tightest(remaining, count, latest=budget / count)
        if rest:
            consider(packer.plan(begun + rest))

    # All micro-batches have one deadline.
    for count in (fewest, fewest + 1):
        complete(begun=[], spent_seconds=0.0, remaining=all_samples, count=count)

    # The first micro-batch has a deadline of its own.
    for deadline in packer.first_deadlines(best_seconds - model.step - fewest * model.micro_batch):
        remaining = all_samples.copy()
        first = packer.fill(remaining, deadline)
        if first and remaining:
            for count in (fewest - 1, fewest):
                complete(begun=[first], spent_seconds=deadline, remaining=remaining, count=count)

    for sp_size in larger_sizes:
        if prices.lower_bound(max_tokens, sp_size) < best_seconds:
            consider(plan_fixed(prices, sp_size, max_tokens))
    return best_plan
