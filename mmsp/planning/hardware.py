"""What a cluster can do, and the cost model that follows for a model on it."""

import math
from dataclasses import dataclass

from mmsp.planning.cost import CostModel
from mmsp.planning.plan import Cluster

PROFILE_VERSION = 1


@dataclass(frozen=True)
class Profile:
    """Rates are per rank and second, as achieved inside a training step."""

    name: str
    linear_flops: float
    attention_flops: float
    tower_flops: float
    bytes_in_node: float
    bytes_between_nodes: float
    updates: float  # Parameters through the optimiser.
    layer_seconds: float  # A layer's launches and latencies in one round.
    memory_bytes: float


# Estimates from data sheets and published kernel speeds, in bf16, with one network card a GPU. None is measured.
PROFILES = {
    "a100": Profile("a100", 200e12, 180e12, 140e12, 120e9, 20e9, 4e10, 2e-3, 80 * 2**30),
    "h100": Profile("h100", 550e12, 340e12, 330e12, 250e9, 40e9, 8e10, 2e-3, 79 * 2**30),
    "cpu": Profile("cpu", 7e10, 6e10, 5e10, 1e9, 1e8, 3e8, 1e-2, 16 * 2**30),
}


@dataclass(frozen=True)
class Sizes:
    """A model's shape, and how a run holds it."""

    layers: int
    hidden: int
    heads: int
    key_heads: int
    head_size: int
    mlp: int
    vocabulary: int  # 1 for a value head.
    layer_weights: int
    outer_weights: int  # Embedding and head.
    trained_weights: int
    tower_weights: int = 0
    tower_width: int = 0
    tower_blocks: int = 0
    tower_full_blocks: int = 0  # Those that attend over a whole unit.
    pixel_bytes: int = 0  # Of one token.
    value_bytes: int = 2
    master_bytes: int = 4
    optimizer_states: int = 2
    decoder_trains: bool = True  # Whether its own matrices get gradients.
    tower_trains: bool = False
    recompute: bool = True
    zero_stage: int = 3  # What is sharded: 0 nothing, 1 the optimiser, 2 gradients too, 3 weights too.
    offload_optimizer: bool = False
    offload_weights: bool = False
    offload_activations: bool = False
    chunks_tower: bool = False

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def key_width(self) -> int:
        return self.key_heads * self.head_size

    @property
    def mlp_weights(self) -> int:
        return 3 * self.hidden * self.mlp

    @property
    def weights(self) -> int:
        return self.layers * self.layer_weights + self.outer_weights + self.tower_weights

    def linear_flops(self, weights: float) -> float:
        """Of one token through that many of a layer's weights. Recomputation skips the MLP's last matrix."""
        recomputed = self.recompute * (1 - self.hidden * self.mlp / self.layer_weights)
        return 2 * weights * (2 + self.decoder_trains + recomputed)

    @property
    def pair_flops(self) -> float:
        """Of one query-key pair in one layer: two matmuls forward, and five backward."""
        return 14 * self.width


def cost_model(
    sizes: Sizes, profile: Profile, cluster: Cluster, mode: str, team_size: int, max_tokens: int
) -> CostModel:
    def team(degree: int) -> int:
        return {"ulysses": degree, "usp": math.gcd(degree, team_size)}.get(mode, 1)

    def traffic(degree: int, spans_nodes: bool) -> float:
        members, keys, node = (
            team(degree),
            2 * sizes.key_width * max(1, team(degree) / sizes.key_heads),
            cluster.node_size,
        )
        slow = profile.bytes_between_nodes if spans_nodes else profile.bytes_in_node
        traded = (members - 1) / members * (6 * sizes.width + 3 * keys)
        circulated = 2.25 * (degree / members - 1) * keys
        fast = profile.bytes_in_node if members < degree and node % members == 0 else slow
        return sizes.layers * sizes.value_bytes * (traded / fast + circulated / slow)

    def imbalance(degree: int) -> float:
        return 2 - 1 / degree if mode == "ring" else math.ceil(sizes.heads / team(degree)) * team(degree) / sizes.heads

    # The last layer's attention and MLP run only at scored tokens.
    per_token = sizes.linear_flops(sizes.layers * sizes.layer_weights - sizes.mlp_weights)
    per_scored = sizes.linear_flops(sizes.mlp_weights) + 2 * sizes.hidden * sizes.vocabulary * (
        3 + sizes.decoder_trains
    )
    tower_passes = 3 + sizes.recompute if sizes.tower_trains else 1
    link = (
        profile.bytes_in_node if cluster.ranks <= cluster.node_size else profile.bytes_between_nodes * cluster.node_size
    )
    spread = (cluster.ranks - 1) / cluster.ranks / min(link, profile.bytes_in_node)
    gathered = 2 * (sizes.weights - sizes.tower_weights * (not sizes.tower_trains)) * sizes.value_bytes * spread
    reduced = sizes.trained_weights * 4 * spread
    updated = sizes.trained_weights / (cluster.ranks if sizes.zero_stage else 1) / profile.updates
    return CostModel(
        pair=max(1, sizes.layers - 1) * sizes.pair_flops / profile.attention_flops,
        token=per_token / profile.linear_flops,
        traffic=traffic,
        scored=per_scored / profile.linear_flops,
        media=tower_passes * 2 * 4 * sizes.tower_weights / profile.tower_flops,
        media_pair=tower_passes * 4 * 16 * sizes.tower_width * sizes.tower_full_blocks / profile.attention_flops,
        round=sizes.layers * profile.layer_seconds
        + gathered * (sizes.zero_stage == 3)
        + reduced * (sizes.zero_stage >= 2),
        step=updated + 2 * reduced * (sizes.zero_stage < 2),
        overlapped=mode not in ("ulysses", "usp"),
        whole_below=max_tokens // 8 if mode in ("zigzag-ring", "ring", "llama3") else 0,
        imbalance=imbalance,
        waits=sizes.zero_stage == 3,
    )
