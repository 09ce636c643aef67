"""Counts the temporary bytes of each phase of a pass. Phases never coincide, so the largest counts."""

from typing import NamedTuple

from mmsp.planning.inputs import FP32_BYTES, ModeCosts, Sizes
from mmsp.planning.saved_activations import saved_after_mixer
from mmsp_models.sizes import SaveLevel, logit_rows, tile_rows

_PREFILL_TILE_TENSORS = 4  # A tile, or a chunk of frames, fills about this many of its widest tensor at once.


class Phase(NamedTuple):
    """Holds the bytes that one part of a pass adds."""

    fixed: float = 0
    per_token: float = 0
    tile: float = 0  # The bytes of a full tile.
    tile_rows: int = 1  # The tokens in a full tile.

    def bytes(self, tokens: int) -> float:
        tile_share = min(1, tokens / self.tile_rows)
        return self.fixed + self.per_token * tokens + self.tile * tile_share


def backward_phases(sizes: Sizes, mode: ModeCosts, sp_size: int, ranks: int, on_cpu: bool) -> list[Phase]:
    return [
        _token_local_phase(sizes, on_cpu),
        _attention_phase(sizes, mode, sp_size, ranks, on_cpu),
        _head_phase(sizes),
        _recurrence_or_tower_phase(sizes, on_cpu),
    ]


def prefill_phase(sizes: Sizes, mode: ModeCosts, sp_size: int, on_cpu: bool) -> Phase:
    """Returns the peak of a forward pass that saves nothing."""
    value_bytes = sizes.value_bytes
    stream_width = sizes.streams * sizes.hidden
    # The embeddings and the tower's features last for the whole pass, and a layer's input for the whole layer.
    lasting = (sizes.hidden + sizes.feature_width + stream_width) * value_bytes

    heads = sizes.delta_heads
    mixer_inputs = max(sizes.projected_width, heads.qkv_width)
    mixer_results = max(sizes.width + sizes.gate_width, heads.value_width)
    # The tiles' outputs are still there when they are joined.
    before_mixer = 2 * mixer_inputs * value_bytes
    after_mixer = (mixer_results + 2 * stream_width) * value_bytes
    attention = sizes.projected_width * value_bytes + _forward_attention_bytes(sizes, mode, sp_size)
    recurrence = (heads.qkv_width + 3 * heads.value_width) * value_bytes

    widest_tensor_values = tile_rows(width=1, on_cpu=on_cpu)
    return Phase(
        per_token=lasting + max(before_mixer, after_mixer, attention, recurrence),
        tile=_PREFILL_TILE_TENSORS * widest_tensor_values * value_bytes,
        tile_rows=max(1, tile_rows(sizes.tile_width, on_cpu) // 2),
    )


def _forward_attention_bytes(sizes: Sizes, mode: ModeCosts, sp_size: int) -> float:
    """Returns one token's bytes in attention's forward pass, beside its q, k and v."""
    results = sizes.width * (FP32_BYTES + 2 * sizes.value_bytes)  # A sum in fp32, its next term, and the output.
    key_and_value = 2 * sizes.kv_width * sizes.value_bytes
    if sizes.index.heads:
        # A rank holds the keys and values of the whole sample, as they arrive and as they are joined.
        return results + 2 * sp_size * key_and_value
    traded = sizes.projected_width * sizes.value_bytes if mode.ulysses_size(sp_size) > 1 else 0
    return results + traded + 3 * key_and_value  # One hop's keys are in use, while the next one's come and go.


def _holds_projections(sizes: Sizes) -> bool:
    """Returns whether a recomputed layer's q, k and v wait for their tiles, as the matmuls gave them."""
    return sizes.recompute and not sizes.offload_activations


def _token_local_phase(sizes: Sizes, on_cpu: bool) -> Phase:
    """Returns the backward pass of the tiles after the mixer."""
    # The layer's output has a gradient, and so have the tiles' two inputs: the hidden states and the mixer's results.
    gradient_values = 2 * sizes.streams * sizes.hidden + sizes.width + sizes.gate_width
    values = gradient_values + sizes.projected_width
    if _holds_projections(sizes):
        values += sizes.projected_width
    rows = tile_rows(sizes.tile_width, on_cpu)
    tile_bytes = _gradient_sum_bytes(sizes) + _tile_bytes(sizes, rows)
    return Phase(per_token=values * sizes.value_bytes, tile=tile_bytes, tile_rows=rows)


def _gradient_sum_bytes(sizes: Sizes) -> float:
    """Returns the bytes in which the tiles' gradients of a layer's half-precision weights add up in fp32."""
    if not (sizes.decoder_trains and sizes.recompute and sizes.value_bytes < FP32_BYTES):
        return 0
    # Sharded weights already count an fp32 sum for the head, whose room is free by then.
    counted_weights = sizes.head_weights if sizes.zero_stage == 3 else 0
    return FP32_BYTES * max(0, sizes.local_layer_weights - counted_weights)


def _tile_bytes(sizes: Sizes, rows: int) -> float:
    """Returns the peak of one tile's activations and of its experts' gradients."""
    mlp_gradient = sizes.mlp * sizes.value_bytes
    row_bytes = sum(saved_after_mixer(sizes, SaveLevel.ALL)) + mlp_gradient
    if sizes.ep_size > 1:
        # Tokens travel, and a popular rank gets twice its share.
        row_bytes += (7 * sizes.routed_width + sizes.top_k * sizes.hidden) * sizes.value_bytes
    activations = rows * row_bytes

    # A tile's gradient of all the experts comes at once. It is added in fp32 when most of the tile is freed.
    expert_weights = (1 - sizes.remote_expert_share) * sizes.trained_expert_weights / sizes.layers
    while_computed = activations + expert_weights * sizes.value_bytes
    while_added = activations / 3 + expert_weights * 16 / 3
    return max(while_computed, while_added)


def _attention_phase(sizes: Sizes, mode: ModeCosts, sp_size: int, ranks: int, on_cpu: bool) -> Phase:
    values = sizes.streams * sizes.hidden + 3 * sizes.width + 12 * sizes.kv_width + sizes.gate_width
    per_token = values * sizes.value_bytes + _attention_buffer_bytes(sizes, mode, sp_size, ranks, on_cpu)
    if _holds_projections(sizes):
        per_token += sizes.projected_width * sizes.value_bytes
    return Phase(per_token=per_token)


def _attention_buffer_bytes(sizes: Sizes, mode: ModeCosts, sp_size: int, ranks: int, on_cpu: bool) -> float:
    """Returns one token's bytes in the buffers of the mode and of its kernel."""
    if sizes.index.heads:
        # A rank holds the keys and values of the whole sample, their gradients in fp32, and those as they travel.
        keys_and_values = sp_size * 2 * sizes.kv_width * (FP32_BYTES + 2 * sizes.value_bytes)
        indexer_queries = sizes.index.heads * sizes.index.head_size * sizes.value_bytes
        return keys_and_values + indexer_queries
    kernel_bytes = sizes.width * (FP32_BYTES + sizes.value_bytes)  # There is a sum in fp32, and its next term.
    if not on_cpu:
        # A GPU kernel's scratch is as large: dq in fp32, and dk and dv of every query head for a block's keys, which
        # are half a rank's.
        kernel_bytes *= 2
    return mode.buffer_bytes(sizes, kernel_bytes, sp_size, ranks)


def _head_phase(sizes: Sizes) -> Phase:
    """Returns the backward pass of the head and the last norm."""
    logits = logit_rows(sizes.vocabulary) * sizes.vocabulary
    logit_bytes = logits * (2 * FP32_BYTES + sizes.value_bytes)
    if sizes.pixel_bytes:
        return Phase(fixed=logit_bytes)  # Every token is taken to be video, so none reaches the head.
    per_token = sizes.streams * sizes.hidden * (3 * sizes.value_bytes + 4 * FP32_BYTES)
    return Phase(fixed=logit_bytes, per_token=per_token)


def _recurrence_or_tower_phase(sizes: Sizes, on_cpu: bool) -> Phase:
    """Returns the backward pass of linear attention, or of a chunk of frames in the tower."""
    values = 0
    if sizes.delta_layers:
        # The layer's input and its gradient are alive, and a second pair where n-grams are added to it.
        hidden_copies = 4 if sizes.ngram_width else 2
        qkv_and_gradients = 2 * sizes.delta_heads.qkv_width
        output_gradient_and_state_readout = 2 * sizes.delta_heads.value_width
        values = hidden_copies * sizes.streams * sizes.hidden + qkv_and_gradients + output_gradient_and_state_readout
    if _holds_projections(sizes):
        values += sizes.delta_heads.qkv_width

    tile_bytes = 0
    if sizes.pixel_bytes or sizes.delta_layers:
        # A chunk of frames, or a tile of the recurrence, fills about six of the widest tensors of a tile.
        widest_tensor_values = tile_rows(width=1, on_cpu=on_cpu)
        tile_bytes = 6 * widest_tensor_values * sizes.value_bytes
    rows = max(1, tile_rows(sizes.tile_width, on_cpu) // 2)
    return Phase(per_token=values * sizes.value_bytes, tile=tile_bytes, tile_rows=rows)
