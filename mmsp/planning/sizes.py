"""What the cost and memory models know of a model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    """A model's shape, and how a run holds it."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int
    vocabulary: int  # 1 for a value head.
    layer_weights: int
    outer_weights: int  # Embedding and head.
    trained_weights: int
    tower_weights: int = 0
    projector_weights: int = 0  # Those of the tower's that merge patches into tokens.
    tower_width: int = 0
    tower_blocks: int = 0
    tower_full_blocks: int = 0  # Those that attend over a whole unit.
    pixel_bytes: int = 0  # Of one token.
    cached_bytes: int = 0  # Of one token's features, which may come in place of its pixels.
    value_bytes: int = 2
    master_bytes: int = 4
    optimizer_states: int = 2
    decoder_trains: bool = True  # Whether its own matrices get gradients.
    tower_trains: bool = False
    tower_blocks_train: bool = False  # Otherwise at most its projector does.
    recompute: bool = True
    zero_stage: int = 3  # What is sharded: 0 nothing, 1 the optimiser, 2 gradients too, 3 weights too.
    offload_optimizer: bool = False
    offload_weights: bool = False
    offload_activations: bool = False
    saves_memory: bool = False  # Attention and a trained tower run in pieces.
    trades_heads: bool = False
    gathered_ranks: float = 0  # The largest group whose keys a rank holds all at once.

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def weights(self) -> int:
        return self.layers * self.layer_weights + self.outer_weights + self.tower_weights

    @property
    def projection_weights(self) -> int:
        """Of a layer's q, k and v."""
        return self.hidden * (self.width + 2 * self.kv_width)

    @property
    def linear_flops(self) -> tuple[float, float]:
        """Of one token in one layer, before attention and after it.

        What comes before is recomputed twice. What comes after is recomputed once, less the MLP's last matrix.
        """
        before, after, passes = (
            self.projection_weights,
            self.layer_weights - self.projection_weights,
            2 + self.decoder_trains,
        )
        again = after - self.hidden * self.mlp
        return 2 * before * (passes + 2 * self.recompute), 2 * (after * passes + again * self.recompute)

    @property
    def pair_flops(self) -> float:
        """Of one query-key pair in one layer: two matmuls forward, and five backward."""
        return 14 * self.width
