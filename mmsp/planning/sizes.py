"""What the cost and memory models know of a model."""

from dataclasses import dataclass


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
