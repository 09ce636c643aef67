"""What the cost and memory models know of a run: the model's sizes, how it is held, and the mode's costs."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from mmsp_models.sizes import ModelSizes, SaveLevel

# What one of the recurrence's FLOPs costs, in a matmul's. An estimate for GPUs, where it is bound by memory.
_RECURRENCE_SLOWNESS = 7
INPUT_STRIDE = 4  # Under `save_memory`. A larger one would save little more, beside attention's outputs.


@dataclass(frozen=True, kw_only=True)
class Sizes(ModelSizes):
    pixel_bytes: int = 0  # Of one token.
    cached_bytes: int = 0  # Of one token's features, which may come in place of its pixels.
    value_bytes: int = 2
    master_bytes: int = 4
    packed_bytes: float = 0  # Of one of the layers' weights, under QLoRA.
    optimizer_states: float = 2  # In the size of a master weight.
    recompute: bool = True
    keeps_more: bool = False  # Whether a micro-batch uses free memory to recompute less.
    input_stride: int = 1  # Only one in this many layers keeps its input.
    zero_stage: int = 3  # What is sharded: 0 nothing, 1 the optimiser, 2 gradients too, 3 weights too.
    offload_optimizer: bool = False
    offload_weights: bool = False
    offload_activations: bool = False
    saves_memory: bool = False  # Attention runs head by head.
    ep_size: int = 1  # The ranks that the experts are spread over.
    tp_size: int = 1
    pp_size: int = 1
    first_layer: int = 0  # Of a pipeline's stage,
    in_flight: int = 1  # and the micro-batches that wait there for their backward pass.

    @property
    def away(self) -> float:
        """The share of the experts that are other ranks' to run."""
        return 1 - 1 / self.ep_size

    @property
    def head_weights(self) -> int:
        return self.embedding_weights * (self.in_flight == 1)

    @property
    def layer_bytes(self) -> float:
        """Of one of the layers' weights, as it is held and sent."""
        return self.packed_bytes or self.value_bytes

    @property
    def local_layer_weights(self) -> float:
        """Those that a rank computes with."""
        return self.layer_weights - self.away * self.expert_weights

    @property
    def linear_flops(self) -> tuple[float, float]:
        """Of one token in one layer, before its mixer and after it.

        Where layers differ these are means, and linear attention counts as work before the mixer.
        """
        before, remade = self.projection_weights, 1 - 1 / self.input_stride
        passes, again = 2 + self.decoder_trains + remade, self.recomputed_flops if self.recompute else (0, 0)
        # Forward, once more for each tile, and backward, with the extra columns of a span that has a predecessor.
        recurrence = _RECURRENCE_SLOWNESS * self.delta_flops * (3 + 1.7 * (1 + remade)) / self.layers
        return 2 * before * passes + recurrence + again[0], 2 * (self.used_layer_weights - before) * passes + again[1]

    @property
    def recomputed_flops(self) -> tuple[float, float]:
        """The part of `linear_flops` that a layer spares if it keeps all. The MLP's last matrix is never recomputed."""
        before = 2 * self.projection_weights * (1 + self.offload_activations)
        after = 2 * (self.used_layer_weights - self.projection_weights - self.hidden * self.mlp)
        return before + _RECURRENCE_SLOWNESS * self.delta_flops * 1.7 / self.layers, after

    @property
    def routed_width(self) -> float:
        """The part of `mlp` that is in routed experts."""
        return self.expert_weights * self.top_k / max(1, self.experts) / (3 * self.hidden)

    def tower_passes(self, kept: SaveLevel) -> int:
        """Its work, in forward passes."""
        return 5 - kept if self.tower_trains else 1

    @property
    def delta_flops(self) -> float:
        """Of one token in the forward pass of all linear attention layers: three products with the state, and nearly as
        much again within a chunk.
        """
        return 2 * 5.5 * self.delta_layers * self.delta_heads.state_values

    def sparse_pairs(self, tokens: Any, pairs: Any) -> Any:
        """What a window or an indexer leaves of a sample's query-key pairs, for numbers or arrays."""
        reach = np.minimum(self.window, tokens)
        return np.minimum(pairs, tokens * reach - reach * (reach - 1) / 2)

    @property
    def pair_flops(self) -> float:
        """Of one query-key pair in one layer: two matmuls forward, and five backward."""
        return 14 * self.width


class ModeCosts(Protocol):
    """The part of `mmsp.attention.modes.base.Mode` that planning uses."""

    overlaps: bool
    keeps_short_samples_whole: bool

    def ulysses_size(self, sp_size: int) -> int: ...
    def imbalance(self, heads: int, sp_size: int) -> float: ...
    def traffic(self, sizes: Sizes, sp_size: int) -> tuple[float, float]: ...
    def buffer_bytes(self, sizes: Sizes, kernel_bytes: float, sp_size: int, ranks: int) -> float: ...
