"""Counts the bytes that one token leaves in a layer or in the tower until the backward pass."""

from typing import NamedTuple

from mmsp.planning.inputs import FP32_BYTES, PATCHES_PER_TOKEN, Sizes
from mmsp_models.sizes import SaveLevel

_INDEX_BYTES = 4  # An indexer's selection is in int32.


class SavedAfterMixer(NamedTuple):
    """Holds one token's bytes in the token-local work after the mixer."""

    any_layer: float
    linear_gate: float  # A linear attention layer adds this for its output gate.


class SavedByKind(NamedTuple):
    """Holds one token's bytes in a whole layer of each kind."""

    attention: float
    linear_attention: float


def saved_after_mixer(sizes: Sizes, level: SaveLevel) -> SavedAfterMixer:
    """Returns what the work after the mixer saves. `level` is `MORE` or `ALL`, since `LEAST` saves none of it."""
    value_bytes = sizes.value_bytes
    stream_width = sizes.streams * sizes.hidden
    gate_width = sizes.delta_heads.value_width

    if level is SaveLevel.MORE:
        matmul_outputs: float = sizes.hidden  # The mixer's output projection.
        dense_mlp_width = sizes.mlp - sizes.routed_width  # Routed experts are recomputed whole.
        if dense_mlp_width > 0:
            matmul_outputs += sizes.hidden  # The MLP's down projection.
        matmul_outputs += 2 * dense_mlp_width
        if sizes.streams > 1:
            matmul_outputs += 3 * stream_width
        return SavedAfterMixer(matmul_outputs * value_bytes, gate_width * value_bytes)

    # A stock norm saves its input in fp32, and its result before and after the weight. Qwen3.5's first is in fp32 too.
    normalised_bytes = FP32_BYTES if sizes.gate_width else value_bytes
    norm_bytes = FP32_BYTES + normalised_bytes + value_bytes
    norms = 2 * stream_width * norm_bytes
    values = 4 * sizes.mlp + sizes.routed_width + sizes.top_k * sizes.hidden
    if sizes.streams > 1:
        values += 2 * stream_width
    return SavedAfterMixer(norms + values * value_bytes, gate_width * (norm_bytes + 2 * FP32_BYTES))


def saved_by_kind(sizes: Sizes, level: SaveLevel) -> SavedByKind:
    """Returns what each kind of layer saves. Attention saves its output, and linear attention recomputes it."""
    value_bytes = sizes.value_bytes
    stream_bytes = sizes.streams * sizes.hidden * value_bytes
    log_sum_exp = FP32_BYTES * sizes.heads
    selected_blocks = _INDEX_BYTES * sizes.index.budget // sizes.index.block
    attention = sizes.width * value_bytes + log_sum_exp + selected_blocks

    if level is SaveLevel.LEAST:
        input_share = stream_bytes / sizes.tp_size
        return SavedByKind(attention=input_share + attention, linear_attention=input_share)

    token_local, linear_gate = saved_after_mixer(sizes, level)
    if level is SaveLevel.MORE:
        layer_input = stream_bytes
        # q, k and v are saved as the matmuls gave them, and as the mixer took them.
        attention += 2 * sizes.projected_width * value_bytes
    else:
        layer_input = 0  # The first norm's copy stands in for it.
        attention += (sizes.projected_width + sizes.gate_width) * value_bytes
        if sizes.norms_heads:
            attention += (sizes.width + sizes.kv_width) * (FP32_BYTES + value_bytes)
        if sizes.streams > 1:
            token_local += 6 * stream_bytes  # The mixer's input passes a third norm, and a gate.

    recurrence = (sizes.delta_heads.qkv_width + 2 * sizes.delta_heads.value_width) * value_bytes
    return SavedByKind(
        attention=layer_input + token_local + attention,
        linear_attention=layer_input + token_local + linear_gate + recurrence,
    )


def saved_by_layer(sizes: Sizes, level: SaveLevel) -> float:
    """Returns the bytes that a layer saves for one token, as a mean over the layers."""
    saved = saved_by_kind(sizes, level)
    return (sizes.attention_layers * saved.attention + sizes.delta_layers * saved.linear_attention) / sizes.layers


def saved_by_tower(sizes: Sizes, level: SaveLevel) -> float:
    """Returns the bytes that the whole tower saves for one media token."""
    if not sizes.tower_trains or level is SaveLevel.LEAST:
        return 0
    input_and_attention_output = 2 * sizes.tower_width
    per_block = input_and_attention_output if level is SaveLevel.MORE else sizes.tower_block_values
    outside_blocks = 6 * sizes.tower_width
    per_patch = sizes.tower_blocks * per_block + outside_blocks
    pixel_values = sizes.pixel_bytes  # A pixel arrives as one byte, and is saved as one value.
    return (PATCHES_PER_TOKEN * per_patch + pixel_values) * sizes.value_bytes
