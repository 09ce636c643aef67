"""How long a step takes. A group's time is the sum of its samples', which is what makes plans quick to search."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mmsp.planning.plan import Cluster, Group, Plan, Round, Workload


@dataclass(frozen=True)
class CostModel:
    """Seconds on one rank for forward and backward, through all layers."""

    pair: float
    token: float
    # Of all of a token's traffic, if it were divided among the ranks as its compute is: by degree, and by whether the
    # group spans nodes.
    traffic: Callable[[int, bool], float]
    scored: float = 0.0
    media: float = 0.0
    media_pair: float = 0.0
    round: float = 0.0
    step: float = 0.0
    overlapped: bool = False  # Traffic hides behind attention.
    whole_below: int = 0  # Samples this short stay on one rank of their group, and send nothing.
    imbalance: Callable[[int], float] = lambda degree: 1.0  # The busiest rank's attention against the mean.
    waits: bool = False  # Sharded weights make ranks wait for each other in tower, decoder and head.


class Prices:
    """The cost of one step's samples."""

    def __init__(self, model: CostModel, samples: Sequence[Workload], cluster: Cluster) -> None:
        self.model, self.cluster = model, cluster
        self._columns = np.array(samples, dtype=np.float64).reshape(-1, len(Workload._fields)).T
        self.tokens: list[int] = [sample.tokens for sample in samples]
        self._phases: dict[tuple[int, bool], np.ndarray] = {}

    def phases(self, degree: int, spans_nodes: bool) -> np.ndarray:
        """[3, samples]: seconds in the tower, the decoder and the head."""
        if (degree, spans_nodes) not in self._phases:
            model, (tokens, pairs, scored, media, media_pairs) = self.model, self._columns
            attention = model.pair * model.imbalance(degree) * pairs
            traffic = (tokens > model.whole_below) * tokens * (model.traffic(degree, spans_nodes) if degree > 1 else 0)
            decoder = model.token * tokens + (
                np.maximum(attention, traffic) if model.overlapped else attention + traffic
            )
            tower = model.media * media + model.media_pair * media_pairs
            self._phases[degree, spans_nodes] = np.stack([tower, decoder, model.scored * scored]) / degree
        return self._phases[degree, spans_nodes]

    def seconds(self, degree: int) -> np.ndarray:
        """[samples], in a group that spans nodes only if it must."""
        return self.phases(degree, degree > self.cluster.node_size).sum(0)

    def of_group(self, group: Group) -> np.ndarray:
        node = self.cluster.node_size
        return self.phases(len(group.ranks), group.ranks[0] // node != group.ranks[-1] // node)[:, group.samples].sum(1)

    def of_round(self, groups: Round) -> float:
        times = np.array([self.of_group(group) for group in groups if group.samples])
        return self.model.round + float(times.max(0).sum() if self.model.waits else times.sum(1).max())

    def of_plan(self, plan: Plan) -> float:
        return self.model.step + sum(map(self.of_round, plan))

    def least_rounds(self, max_tokens: int) -> int:
        room = self.cluster.ranks * max_tokens
        return math.ceil(sum(min(tokens, room) for tokens in self.tokens) / room)

    def lower_bound(self, max_tokens: int, degree: int | None = None) -> float:
        """No plan is faster; with `degree`, none of that fixed degree. Each sample costs its cheapest rank-seconds."""
        degrees = [degree] if degree else range(1, self.cluster.ranks + 1)
        fits = np.array(self.tokens)[None] <= np.array(degrees)[:, None] * max_tokens
        times = np.where(fits | ~fits.any(0), [self.seconds(d) for d in degrees], np.inf)
        work = (times * np.array(degrees)[:, None]).min(0).sum() / self.cluster.ranks
        return self.model.step + self.least_rounds(max_tokens) * self.model.round + max(work, times.min(0).max())
