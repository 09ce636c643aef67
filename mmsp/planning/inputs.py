"""Defines what the cost and memory models know of a run: the model's sizes, how it is held, and the mode's costs."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from mmsp_models.sizes import ModelSizes, SaveLevel

FP32_BYTES = 4
PATCHES_PER_TOKEN = 4  # The tower merges two by two patches into a token.
INPUT_STRIDE = 4  # This is `save_memory`'s. A larger one would save little more, beside attention's outputs.

# One of the recurrence's FLOPs takes as long as this many of a matmul's. It is an estimate for GPUs, where the
# recurrence is bound by memory.
_RECURRENCE_SLOWNESS = 7
# The work of the recurrence's two passes, in plain forward passes. Both include the extra columns of a span that has a
# predecessor.
_RECURRENCE_FORWARD = 1.7
_RECURRENCE_REST = 3  # The backward pass, and each tile's second forward pass.


@dataclass(frozen=True, kw_only=True)
class Sizes(ModelSizes):
    """Adds to a model's sizes how a run stores, shards, offloads and recomputes it."""

    pixel_bytes: int = 0  # The bytes of one token's pixels.
    cached_bytes: int = 0  # The bytes of one token's cached features, which may come in place of its pixels.
    value_bytes: int = 2
    master_bytes: int = 4
    packed_bytes: float = 0  # The bytes of one quantised weight in a layer, under QLoRA.
    optimizer_states: float = 2  # The optimiser's state for a weight, in units of `master_bytes`.
    recompute: bool = True
    keeps_more: bool = False  # Whether a micro-batch uses free memory to recompute less.
    input_stride: int = 1  # Only one in this many layers saves its input.
    zero_stage: int = 3  # What is sharded: 0 nothing, 1 the optimiser, 2 gradients too, 3 weights too.
    offload_optimizer: bool = False
    offload_weights: bool = False
    offload_activations: bool = False
    saves_memory: bool = False  # Whether attention runs head by head.
    ep_size: int = 1  # The number of ranks that the experts are spread over.
    tp_size: int = 1
    pp_size: int = 1
    first_layer: int = 0  # The first layer of this pipeline stage.
    in_flight: int = 1  # The micro-batches that wait in this stage for their backward pass.

    @property
    def remote_expert_share(self) -> float:
        """Returns the share of the experts that other ranks run."""
        return 1 - 1 / self.ep_size

    @property
    def head_weights(self) -> int:
        """Returns the head's weights in this stage. Only the last stage has one micro-batch in flight, and the head."""
        is_last_stage = self.in_flight == 1
        return self.embedding_weights if is_last_stage else 0

    @property
    def layer_bytes(self) -> float:
        """Returns the bytes of one weight of a layer, as it is held and sent."""
        return self.packed_bytes or self.value_bytes

    @property
    def local_layer_weights(self) -> float:
        """Returns the weights of one layer that a rank computes with, which leaves out other ranks' experts."""
        return self.layer_weights - self.remote_expert_share * self.expert_weights

    @property
    def local_weight_bytes(self) -> float:
        """Returns the bytes of all weights that a rank computes with, if none are sharded."""
        outside_layers = (self.outer_weights + self.tower_weights) * self.value_bytes
        return outside_layers + self.layers * self.local_layer_weights * self.layer_bytes

    @property
    def forward_flops(self) -> float:
        """Returns the FLOPs of one token in the forward pass of all layers, apart from attention's pairs."""
        recurrence = _RECURRENCE_SLOWNESS * self.delta_flops * _RECURRENCE_FORWARD
        return 2 * self.layers * self.used_layer_weights + recurrence

    @property
    def default_save_level(self) -> SaveLevel:
        """Returns what the layers and the tower save where no free memory is used to recompute less."""
        return SaveLevel.LEAST if self.recompute else SaveLevel.ALL

    @property
    def linear_flops(self) -> tuple[float, float]:
        """Returns the FLOPs of one token in one layer, before its mixer and after it.

        Where layers differ these are means, and linear attention counts as work before the mixer.
        """
        rebuilt_share = 1 - 1 / self.input_stride  # These layers run once more to rebuild a dropped input.
        backward_passes = 2 if self.decoder_trains else 1  # Frozen matrices need only their input's gradient.
        passes = 1 + backward_passes + rebuilt_share
        recomputed_before, recomputed_after = self.recomputed_flops if self.recompute else (0, 0)

        recurrence_passes = _RECURRENCE_REST + _RECURRENCE_FORWARD * (1 + rebuilt_share)
        recurrence = _RECURRENCE_SLOWNESS * self.delta_flops * recurrence_passes / self.layers

        weights_after_mixer = self.used_layer_weights - self.projection_weights
        before = 2 * self.projection_weights * passes + recurrence + recomputed_before
        after = 2 * weights_after_mixer * passes + recomputed_after
        return before, after

    @property
    def recomputed_flops(self) -> tuple[float, float]:
        """Returns the part of `linear_flops` that a layer is spared if it saves everything."""
        projection_passes = 2 if self.offload_activations else 1
        projections = 2 * self.projection_weights * projection_passes
        recurrence = _RECURRENCE_SLOWNESS * self.delta_flops * _RECURRENCE_FORWARD / self.layers
        down_projection_weights = self.hidden * self.mlp  # The MLP's last matmul is never recomputed.
        after = 2 * (self.used_layer_weights - self.projection_weights - down_projection_weights)
        return projections + recurrence, after

    @property
    def routed_width(self) -> float:
        """Returns the part of `mlp` that is in routed experts."""
        used_expert_weights = self.expert_weights * self.top_k / max(1, self.experts)
        return used_expert_weights / (3 * self.hidden)  # An expert has three matrices.

    @property
    def projected_width(self) -> int:
        """Returns the width of an attention layer's q, k, v and output gate together."""
        return self.width + 2 * self.kv_width + self.gate_width

    def tower_passes(self, level: SaveLevel) -> int:
        """Returns the tower's work in a step, counted in forward passes."""
        if not self.tower_trains:
            return 1
        recomputations = SaveLevel.ALL - level
        return 3 + recomputations  # The backward pass counts as two.

    @property
    def tower_forward_flops(self) -> int:
        """Returns the FLOPs of the tower's matmuls for one token in one forward pass."""
        return 2 * PATCHES_PER_TOKEN * self.tower_weights

    @property
    def delta_flops(self) -> float:
        """Returns the FLOPs of one token in the forward pass of all linear attention layers."""
        products = 5.5  # There are three with the state, and nearly as much again within a chunk.
        return 2 * products * self.delta_layers * self.delta_heads.state_values

    def sparse_pairs(self, tokens: Any, pairs: Any) -> Any:
        """Returns the query-key pairs that a window or an indexer leaves of a sample's. It takes numbers or arrays."""
        window = np.minimum(self.window, tokens)
        missing_at_start = window * (window - 1) / 2  # The first queries have fewer keys before them.
        return np.minimum(pairs, tokens * window - missing_at_start)

    @property
    def pair_flops(self) -> float:
        """Returns the FLOPs of one query-key pair in one layer."""
        matmuls = 2 + 5  # Forward and backward.
        return 2 * matmuls * self.width


class ModeCosts(Protocol):
    """Describes the part of `mmsp.attention.modes.base.Mode` that planning uses."""

    overlaps: bool
    narrows_queries: bool
    keeps_short_samples_whole: bool

    def ulysses_size(self, sp_size: int) -> int: ...
    def imbalance(self, heads: int, sp_size: int) -> float: ...
    def traffic(self, sizes: Sizes, sp_size: int) -> tuple[float, float]: ...
    def buffer_bytes(self, sizes: Sizes, kernel_bytes: float, sp_size: int, ranks: int) -> float: ...
