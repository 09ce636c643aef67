"""Predicts how long a step's samples, micro-batches and plans take.

A group's time is the sum of its samples' times, which is what makes plans quick to search.
"""

import math
from collections.abc import Sequence

import numpy as np

from mmsp.planning.cost import CostModel
from mmsp.planning.types import Assignment, Cluster, MicroBatch, Plan, Workload


class Prices:
    """Applies a cost model to one step's samples."""

    def __init__(
        self, model: CostModel, samples: Sequence[Workload], cluster: Cluster, room_taken: Sequence[int] = ()
    ) -> None:
        """`room_taken` holds the tokens that each sample counts as in a micro-batch, if that is not its length."""
        self.model = model
        self.cluster = cluster
        self.tokens: list[int] = list(room_taken) or [sample.tokens for sample in samples]
        self._columns = np.array(samples, dtype=np.float64).reshape(-1, len(Workload._fields)).T
        # Layouts cut even a short sample if it is much of a rank's share.
        tokens_per_rank = sum(sample.tokens for sample in samples) / cluster.ranks
        self._whole_below = min(model.whole_below, tokens_per_rank / 2)
        self._phases: dict[tuple[int, bool], np.ndarray] = {}

    def phases(self, sp_size: int, spans_nodes: bool) -> np.ndarray:
        """Returns [3, samples]: each sample's seconds in the tower, the decoder and the head."""
        if (sp_size, spans_nodes) not in self._phases:
            self._phases[sp_size, spans_nodes] = self._compute_phases(sp_size, spans_nodes)
        return self._phases[sp_size, spans_nodes]

    def _compute_phases(self, sp_size: int, spans_nodes: bool) -> np.ndarray:
        model = self.model
        tokens, pairs, scored, media, media_pairs = self._columns
        is_cut = tokens > self._whole_below

        attention = model.pair * model.imbalance(sp_size) * pairs + model.sparse(tokens, pairs)
        traffic_per_token = model.traffic(sp_size, spans_nodes) if sp_size > 1 else 0
        traffic = np.where(is_cut, tokens * traffic_per_token, 0)
        mixing = np.maximum(attention, traffic) if model.overlapped else attention + traffic
        # All ranks of the group wait for the relay, so the division below must not shorten it.
        relay = np.where(is_cut, model.relay(sp_size, spans_nodes) * sp_size, 0)

        tower = model.media * media + model.media_pair * media_pairs
        decoder = model.token * tokens + mixing + relay
        head = model.scored * scored
        return np.stack([tower, decoder, head]) / sp_size

    def seconds(self, sp_size: int) -> np.ndarray:
        """Returns [samples]: each sample's seconds in a group that spans nodes only if it must."""
        return self.phases(sp_size, spans_nodes=sp_size > self.cluster.node_size).sum(0)

    def of_group(self, group: Assignment) -> np.ndarray:
        """Returns [3]: the group's seconds in the tower, the decoder and the head."""
        first_node = group.ranks[0] // self.cluster.node_size
        last_node = group.ranks[-1] // self.cluster.node_size
        phases = self.phases(len(group.ranks), spans_nodes=first_node != last_node)
        return phases[:, group.samples].sum(1)

    def of_micro_batch(self, groups: MicroBatch) -> float:
        """Returns the seconds of a micro-batch without a pipeline."""
        times = np.array([self.of_group(group) for group in groups if group.samples])  # [groups, 3]
        if self.model.waits:
            slowest_in_each_phase = times.max(0)
            return self.model.micro_batch + float(slowest_in_each_phase.sum())
        return self.model.micro_batch + float(times.sum(1).max())

    def by_stage(self, groups: MicroBatch) -> np.ndarray:
        """Returns [stages]: a micro-batch's seconds in each stage of a pipeline."""
        tower, decoder, head = np.max([self.of_group(group) for group in groups], axis=0)
        times = (self.model.micro_batch + decoder) * np.array(self.model.stages) / sum(self.model.stages)
        times[0] += tower
        times[-1] += head
        return times

    def of_plan(self, plan: Plan) -> float:
        """Returns the seconds of a step that follows the plan."""
        if len(self.model.stages) == 1:
            return self.model.step + sum(self.of_micro_batch(groups) for groups in plan)
        times = np.array([self.by_stage(groups) for groups in plan])  # [micro-batches, stages]
        busiest_stage = times[:, times.sum(0).argmax()]
        # The busiest stage works throughout, except while the longest micro-batch is in the others.
        bubble = (times.sum(1) - busiest_stage).max()
        return self.model.step + float(busiest_stage.sum() + bubble)

    def least_micro_batches(self, max_tokens: int) -> int:
        """Returns the fewest micro-batches that have room for the step, with `max_tokens` on a rank."""
        capacity = self.cluster.ranks * max_tokens
        total = sum(min(tokens, capacity) for tokens in self.tokens)
        return math.ceil(total / capacity)

    def lower_bound(self, max_tokens: int, sp_size: int | None = None) -> float:
        """Returns a time that no plan beats, or with `sp_size` no plan of that fixed group size.

        Each sample is charged the fewest rank-seconds that it takes in any group that holds it.
        """
        sp_sizes = [sp_size] if sp_size else range(1, self.cluster.ranks + 1)
        group_ranks = np.array(sp_sizes)[:, None]
        fits = np.array(self.tokens)[None] <= group_ranks * max_tokens  # [group sizes, samples]
        fits_nowhere = ~fits.any(0)
        times = np.where(fits | fits_nowhere, [self.seconds(size) for size in sp_sizes], np.inf)

        evenly_spread = (times * group_ranks).min(0).sum() / self.cluster.ranks
        slowest_sample = times.min(0).max()
        overhead = self.model.step + self.least_micro_batches(max_tokens) * self.model.micro_batch
        return overhead + max(evenly_spread, slowest_sample)
