"""The default planner for `sequence_parallel_size: auto`. Deterministic, and quick enough to run on every rank.

Given a deadline, a round is filled group by group: the costliest sample left opens a group of the least degree that
meets the deadline, and the largest samples that still fit top it up. The search is over the deadlines: a few for the
first round, which takes the long tail, and by bisection one for all the others.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cache

import numpy as np

from mmsp.planning.cost import Prices
from mmsp.planning.fixed_groups import plan_fixed
from mmsp.planning.nodes import Nodes
from mmsp.planning.types import Group, Plan, tile

_PRECISION = 0.003
_FIRST_DEADLINES = 6
_Round = list[tuple[range, list[int]]]  # Groups, whose samples are numbered by ascending cost.


class _Packer:
    def __init__(self, prices: Prices, max_tokens: int) -> None:
        self.prices, self.max_tokens, cluster = prices, max_tokens, prices.cluster
        self.order = np.argsort(prices.seconds(1), kind="stable")
        # A sample too long for the whole world is planned as if it just filled it.
        tokens = np.minimum(np.array(prices.tokens)[self.order], cluster.ranks * max_tokens)
        self.tokens, self._token_bounds = tokens.tolist(), np.maximum.accumulate(tokens).tolist()
        stride = 1 if cluster.ranks <= 128 else cluster.node_size
        self.degrees = [
            d for d in range(1, cluster.ranks + 1) if d <= cluster.node_size or d % stride == 0 or d == cluster.ranks
        ]
        self.times = cache(self._times)

    def _times(self, degree: int) -> tuple[list[float], list[float]]:
        """Each sample's seconds, and an ascending bound on them that can be searched."""
        seconds = self.prices.seconds(degree)[self.order]
        return seconds.tolist(), np.maximum.accumulate(seconds).tolist()

    def degrees_for(self, sample: int) -> list[int]:
        return self.degrees[bisect_left(self.degrees, self.tokens[sample] / self.max_tokens) :]

    def _least_degree(self, sample: int, deadline: float) -> int | None:
        least = max(self.tokens[sample] / self.max_tokens, self.times(1)[0][sample] / deadline * (1 - 1e-9))
        for degree in self.degrees[bisect_left(self.degrees, least) :]:
            if self.times(degree)[0][sample] <= deadline:
                return degree
        return None

    def _top_up(self, members: list[int], left: list[int], degree: int, deadline: float) -> list[int]:
        (seconds, bounds), tokens, token_bounds = self.times(degree), self.tokens, self._token_bounds
        time = deadline - sum(seconds[n] for n in members)
        room = degree * self.max_tokens - sum(tokens[n] for n in members)
        while place := bisect_left(left, min(bisect_right(bounds, time), bisect_right(token_bounds, room))):
            members.append(sample := left.pop(place - 1))
            time, room = time - seconds[sample], room - tokens[sample]
        return members

    def fill(self, left: list[int], deadline: float) -> _Round:
        """One round, whose samples are taken out of `left`."""
        nodes, groups = Nodes(self.prices.cluster), []
        waiting: list[int] = []
        while left and (free := nodes.largest()):
            degree = self._least_degree(left[-1], deadline)
            if degree and (ranks := nodes.take(degree)):
                groups.append((ranks, self._top_up([left.pop()], left, degree, deadline)))
                continue
            # It waits for a later round, and so do all that cannot fit what is free.
            stop = min(len(left) - 1, bisect_left(left, bisect_right(self.times(1)[1], deadline * free)))
            waiting += reversed(left[stop:])
            del left[stop:]
        left += reversed(waiting)
        return groups

    def fill_all(self, samples: list[int], rounds: int, deadline: float) -> list[_Round] | None:
        left = samples.copy()
        filled = [groups for _ in range(rounds) if left and (groups := self.fill(left, deadline))]
        return None if left else filled

    def tightest(self, samples: list[int], rounds: int, most: float) -> list[_Round] | None:
        """All of `samples` in at most `rounds`, at the earliest deadline below `most`."""
        if most <= 0 or (best := self.fill_all(samples, rounds, most)) is None:
            return None
        seconds = self.times(1)[0]
        least = sum(seconds[sample] for sample in samples) / (rounds * self.prices.cluster.ranks)
        while most > least * (1 + _PRECISION):
            middle = math.sqrt(least * most)
            if filled := self.fill_all(samples, rounds, middle):
                best, most = filled, middle
            else:
                least = middle
        return best

    def plan(self, rounds: list[_Round]) -> Plan:
        order, size = self.order.tolist(), self.prices.cluster.ranks
        return tuple(
            tile([Group(ranks, tuple(sorted(order[n] for n in members))) for ranks, members in groups], size)
            for groups in rounds
        )

    def first_deadlines(self, most: float) -> Iterator[float]:
        """The costliest sample's time at its quicker degrees, and then whatever lets memory alone limit a round."""
        longest, quickest = len(self.tokens) - 1, math.inf
        times = []
        for degree in self.degrees_for(longest):
            if (seconds := self.times(degree)[0][longest]) < quickest:
                times.append(quickest := seconds)
        times = [seconds for seconds in times if seconds < most]
        places = np.unique(np.geomspace(1, len(times), _FIRST_DEADLINES).round()).tolist() if times else []
        yield from (times[int(place) - 1] for place in places)
        yield most / self.prices.least_rounds(self.max_tokens)


def plan_auto(prices: Prices, max_tokens: int) -> Plan:
    """Never predicted slower than any fixed degree that holds the longest sample."""
    packer, model, size = _Packer(prices, max_tokens), prices.model, prices.cluster.ranks
    everything, fewest = list(range(len(prices.tokens))), prices.least_rounds(max_tokens)
    degrees = [d for d in range(1, size + 1) if size % d == 0 and (d * max_tokens >= max(prices.tokens) or d == size)]
    best = plan_fixed(prices, degrees[0], max_tokens)
    seconds = prices.of_plan(best)

    def consider(plan: Plan) -> None:
        nonlocal best, seconds
        if (predicted := prices.of_plan(plan)) < seconds:
            best, seconds = plan, predicted

    def finish(first: list[_Round], spent: float, left: list[int], rounds: int) -> None:
        budget = seconds - model.step - spent - (len(first) + rounds) * model.round
        if rounds and (rest := packer.tightest(left, rounds, budget / rounds)):
            consider(packer.plan(first + rest))

    for rounds in (fewest, fewest + 1):
        finish([], 0.0, everything, rounds)
    for deadline in packer.first_deadlines(seconds - model.step - fewest * model.round):
        left = everything.copy()
        if (first := packer.fill(left, deadline)) and left:
            for rounds in (fewest - 1, fewest):
                finish([first], deadline, left, rounds)
    for degree in degrees[1:]:
        if prices.lower_bound(max_tokens, degree) < seconds:
            consider(plan_fixed(prices, degree, max_tokens))
    return best
