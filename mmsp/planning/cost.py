"""How long a step takes. A group's time is the sum of its samples', which is what makes plans quick to search."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from mmsp.planning.hardware import HOST_BYTES, HOST_UPDATES, Profile
from mmsp.planning.inputs import ModeCosts, Sizes
from mmsp.planning.types import Assignment, Cluster, MicroBatch, Plan, Workload
from mmsp.planning.weight_traffic import pipeline_bytes, tensor_bytes, token_bytes, weight_bytes
from mmsp_models.sizes import SaveLevel


@dataclass(frozen=True)
class CostModel:
    """Seconds on one rank for forward and backward, through all layers, if they are all recomputed."""

    pair: float
    token: float
    # Of all of a token's traffic, if it were divided among the ranks as its compute is: by the group's size, and by
    # whether it spans nodes.
    traffic: Callable[[int, bool], float]
    # Of passing one sample's linear attention states from rank to rank, whatever its length.
    relay: Callable[[int, bool], float] = lambda sp_size, spans_nodes: 0.0
    # Of the layers with a window or an indexer's budget, from a sample's tokens and pairs.
    near: Callable[[np.ndarray, np.ndarray], np.ndarray] = lambda tokens, pairs: 0 * tokens
    scored: float = 0.0
    media: float = 0.0
    media_pair: float = 0.0
    micro_batch: float = 0.0
    step: float = 0.0
    overlapped: bool = False  # Traffic hides behind attention.
    whole_below: int = 0  # Samples this short stay on one rank of their group, and send nothing.
    imbalance: Callable[[int], float] = lambda sp_size: 1.0  # The busiest rank's attention against the mean.
    waits: bool = False  # Sharded weights or experts make ranks wait for each other in tower, decoder and head.
    stages: tuple[int, ...] = (1,)  # The layers in each stage of a pipeline.


def cost_model(sizes: Sizes, profile: Profile, whole: Cluster, mode: ModeCosts, max_tokens: int) -> CostModel:
    """`sizes` are a rank's share within its tensor group."""
    cluster = whole.of_one_part(sizes.tp_size, sizes.pp_size)

    def traffic(sp_size: int, spans_nodes: bool) -> float:
        (traded, circulated), members = mode.traffic(sizes, sp_size), mode.ulysses_size(sp_size)
        slow = profile.bytes_between_nodes if spans_nodes else profile.bytes_in_node
        fast = profile.bytes_in_node if members < sp_size and cluster.node_size % members == 0 else slow
        layers = sizes.attention_layers if sizes.index.heads else sizes.dense_layers  # A window sends next to nothing.
        return layers * sizes.value_bytes * (traded / fast + circulated / slow)

    def relay(sp_size: int, spans_nodes: bool) -> float:
        states = 2 * 2 * (sp_size - 1) * sizes.delta_layers  # Out along a zigzag and back, and their gradients.
        link = profile.bytes_between_nodes if spans_nodes else profile.bytes_in_node
        return states * 4 * sizes.delta_heads.state_values / link

    def near(tokens: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        slowness = sizes.index.token_cost / sizes.window if sizes.index.heads else 1
        flops = slowness * sizes.pair_flops * sizes.sparse_pairs(tokens, pairs) + sizes.index.pair_flops * pairs
        return (sizes.sparse_layers - (not sizes.dense_layers)) * flops / profile.attention_flops

    # The last layer's attention and MLP run only at scored tokens.
    before, after = sizes.linear_flops
    per_token = sizes.layers * (before + after) - after
    per_scored = after + 2 * sizes.hidden * sizes.vocabulary * (3 + sizes.decoder_trains)
    tower_passes: float = sizes.tower_passes(SaveLevel.LEAST if sizes.recompute else SaveLevel.ALL)
    # Weights go round a ring that has a network card for each of a node's ranks in it.
    node, ep_size = cluster.node_size, sizes.ep_size
    cards = (node, max(1, node / ep_size)) if cluster.ranks > node else (math.inf, math.inf)
    links = [min(profile.bytes_between_nodes * count, profile.bytes_in_node) for count in cards]
    each_micro_batch, each_step = (np.array(weight_bytes(sizes, cluster.ranks)).T / links).sum(1).tolist()
    to_experts = token_bytes(sizes) / (profile.bytes_between_nodes if node % ep_size else profile.bytes_in_node)
    to_peers = tensor_bytes(sizes) / (
        profile.bytes_between_nodes if whole.node_size % sizes.tp_size else profile.bytes_in_node
    )
    to_stages = pipeline_bytes(sizes) / (
        profile.bytes_between_nodes if whole.ranks > whole.node_size else profile.bytes_in_node
    )
    tower_passes /= sizes.tp_size  # Its ranks divide the frames.
    holders, updates = cluster.ranks if sizes.zero_stage else 1, profile.updates
    updated = sizes.trained_weights / holders / (min(updates, HOST_UPDATES) if sizes.offload_optimizer else updates)
    # Offloaded, gradients leave in each micro-batch, and weights come in their own type for both of its passes.
    moved: float = (
        sizes.trained_weights * sizes.offload_optimizer + 2 * sizes.trained_weights * sizes.offload_weights
    ) * sizes.master_bytes
    moved += 2 * (sizes.weights - sizes.trained_weights) * sizes.layer_bytes * sizes.offload_weights
    each_micro_batch += moved / holders / HOST_BYTES
    return CostModel(
        pair=(sizes.dense_layers and max(1, sizes.dense_layers - 1)) * sizes.pair_flops / profile.attention_flops,
        token=per_token / profile.linear_flops + to_experts + to_peers + to_stages,
        traffic=traffic,
        relay=relay,
        near=near,
        scored=per_scored / profile.linear_flops,
        media=tower_passes * 2 * 4 * sizes.tower_weights / profile.tower_flops,
        media_pair=tower_passes * 4 * 16 * sizes.tower_width * sizes.tower_full_blocks / profile.attention_flops,
        micro_batch=sizes.layers * profile.layer_seconds + each_micro_batch,
        step=(updated + each_step) / sizes.pp_size,
        overlapped=mode.overlaps and not sizes.index.heads,
        whole_below=max_tokens // 8 if mode.keeps_short_samples_whole else 0,
        imbalance=partial(mode.imbalance, sizes.heads),
        waits=sizes.zero_stage == 3 or ep_size > 1,
    )


class Prices:
    """The cost of one step's samples."""

    def __init__(self, model: CostModel, samples: Sequence[Workload], cluster: Cluster) -> None:
        self.model, self.cluster = model, cluster
        self._columns = np.array(samples, dtype=np.float64).reshape(-1, len(Workload._fields)).T
        self.tokens: list[int] = [sample.tokens for sample in samples]
        # Layouts cut even a short sample if it is much of a rank's share.
        self._whole_below = min(model.whole_below, sum(self.tokens) / cluster.ranks / 2)
        self._phases: dict[tuple[int, bool], np.ndarray] = {}

    def phases(self, sp_size: int, spans_nodes: bool) -> np.ndarray:
        """[3, samples]: seconds in the tower, the decoder and the head."""
        if (sp_size, spans_nodes) not in self._phases:
            model, (tokens, pairs, scored, media, media_pairs) = self.model, self._columns
            attention = model.pair * model.imbalance(sp_size) * pairs + model.near(tokens, pairs)
            sent = tokens * (tokens > self._whole_below)
            traffic = sent * (model.traffic(sp_size, spans_nodes) if sp_size > 1 else 0)
            mixing = np.maximum(attention, traffic) if model.overlapped else attention + traffic
            decoder = model.token * tokens + mixing + (sent > 0) * model.relay(sp_size, spans_nodes) * sp_size
            tower = model.media * media + model.media_pair * media_pairs
            self._phases[sp_size, spans_nodes] = np.stack([tower, decoder, model.scored * scored]) / sp_size
        return self._phases[sp_size, spans_nodes]

    def seconds(self, sp_size: int) -> np.ndarray:
        """[samples], in a group that spans nodes only if it must."""
        return self.phases(sp_size, sp_size > self.cluster.node_size).sum(0)

    def of_group(self, group: Assignment) -> np.ndarray:
        node = self.cluster.node_size
        return self.phases(len(group.ranks), group.ranks[0] // node != group.ranks[-1] // node)[:, group.samples].sum(1)

    def of_micro_batch(self, groups: MicroBatch) -> float:
        times = np.array([self.of_group(group) for group in groups if group.samples])
        return self.model.micro_batch + float(times.max(0).sum() if self.model.waits else times.sum(1).max())

    def by_stage(self, groups: MicroBatch) -> np.ndarray:
        """A micro-batch's seconds in each stage of a pipeline."""
        tower, decoder, head = np.max([self.of_group(group) for group in groups], axis=0)
        times = (self.model.micro_batch + decoder) * np.array(self.model.stages) / sum(self.model.stages)
        times[[0, -1]] += tower, head
        return times

    def of_plan(self, plan: Plan) -> float:
        if len(self.model.stages) == 1:
            return self.model.step + sum(map(self.of_micro_batch, plan))
        # The busiest stage works throughout, except while the longest micro-batch is in the others.
        times = np.array([self.by_stage(groups) for groups in plan])
        busiest = times[:, times.sum(0).argmax()]
        return self.model.step + float(busiest.sum() + (times.sum(1) - busiest).max())

    def least_micro_batches(self, max_tokens: int) -> int:
        room = self.cluster.ranks * max_tokens
        return math.ceil(sum(min(tokens, room) for tokens in self.tokens) / room)

    def lower_bound(self, max_tokens: int, sp_size: int | None = None) -> float:
        """No plan is faster; with `sp_size`, none with that fixed size. Each sample costs its cheapest rank-seconds."""
        sp_sizes = [sp_size] if sp_size else range(1, self.cluster.ranks + 1)
        fits = np.array(self.tokens)[None] <= np.array(sp_sizes)[:, None] * max_tokens
        times = np.where(fits | ~fits.any(0), [self.seconds(d) for d in sp_sizes], np.inf)
        work = (times * np.array(sp_sizes)[:, None]).min(0).sum() / self.cluster.ranks
        fixed = self.model.step + self.least_micro_batches(max_tokens) * self.model.micro_batch
        return fixed + max(work, times.min(0).max())
