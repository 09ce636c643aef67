"""How much memory a rank needs: a fixed part, and a part that grows with its tokens."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mmsp.planning.inputs import ModeCosts, Sizes
from mmsp_models.sizes import SaveLevel, logit_rows, tile_rows

# The share of a device that plans may fill. The rest is for fragmentation, NCCL's buffers and the model's error.
USABLE = 0.85
HOST_USABLE = 0.9  # The rest of a host is for the system, the processes themselves, and the file cache.
_CONTEXT_BYTES = 2**30
# Of offloaded activations that come back ahead of their layer. Where they are larger, attention dwarfs the wait.
RETURNING_BYTES = 2**30
MICRO_BATCHES_AHEAD = 2  # Whose pixels wait in host memory, beside those of the one that runs.


class Phase(NamedTuple):
    """The bytes that one part of the backward pass adds. Phases never coincide."""

    fixed: float
    per_token: float
    tile: float = 0  # Of a full tile,
    tile_rows: int = 1  # which holds this many tokens.

    def bytes(self, tokens: int) -> float:
        return self.fixed + self.per_token * tokens + self.tile * min(1, tokens / self.tile_rows)


@dataclass(frozen=True)
class Memory:
    """Bytes, by part."""

    fixed: dict[str, float]
    per_token: dict[str, float]
    phases: Sequence[Phase]
    host_fixed: float
    host_per_token: float

    def parts(self, tokens: int) -> dict[str, float]:
        work = max(phase.bytes(tokens) for phase in self.phases)
        return self.fixed | {name: size * tokens for name, size in self.per_token.items()} | {"working set": work}

    def total(self, tokens: int) -> float:
        return sum(self.parts(tokens).values())

    def on_host(self, tokens: int) -> float:
        return self.host_fixed + self.host_per_token * tokens

    def most_tokens(self, device_bytes: float, more_per_token: float = 0) -> int:
        def needed(tokens: int) -> float:
            return self.total(tokens) + more_per_token * tokens

        return bisect_right(range(1, 2**40), USABLE * device_bytes, key=needed)


def _kept_after_mixer(sizes: Sizes, kept: SaveLevel) -> tuple[float, float]:
    """A token's bytes in any layer, and what a linear one adds for its gate."""
    value, stream, gate = sizes.value_bytes, sizes.streams * sizes.hidden, sizes.delta_heads.value_width
    dense = sizes.mlp - sizes.routed_width  # Routed experts are recomputed whole.
    if kept is SaveLevel.MORE:
        return (sizes.hidden * (1 + (dense > 0)) + 2 * dense + 3 * stream * (sizes.streams > 1)) * value, gate * value
    # A stock norm keeps its input in fp32, and its result before and after the weight: Qwen3.5's the first in fp32.
    norm = 4 + value + (4 if sizes.gate_width else value)
    mlp = 4 * sizes.mlp + sizes.routed_width + sizes.top_k * sizes.hidden
    return 2 * stream * norm + (mlp + 2 * stream * (sizes.streams > 1)) * value, gate * (norm + 8)


def _kept_by_kind(sizes: Sizes, kept: SaveLevel) -> tuple[float, float]:
    """A token's bytes in an attention layer, and in a linear one, whose mixer's output is recomputed too."""
    value, delta = sizes.value_bytes, sizes.delta_heads
    stream = sizes.streams * sizes.hidden * value * (kept < SaveLevel.ALL)
    attention = sizes.width * value + 4 * sizes.heads + 4 * sizes.index.budget // sizes.index.block
    if kept is SaveLevel.LEAST:
        return stream / sizes.tp_size + attention, stream / sizes.tp_size
    projected, (local, gate) = sizes.width + 2 * sizes.kv_width + sizes.gate_width, _kept_after_mixer(sizes, kept)
    if kept is SaveLevel.MORE:  # q, k and v are there as the matmuls gave them, and as the mixer took them.
        attention += 2 * projected * value
    else:
        of_heads = (sizes.width + sizes.kv_width) * (4 + value) * sizes.norms_heads
        attention += (projected + sizes.gate_width) * value + of_heads
        if sizes.streams > 1:  # The mixer's input passes a third norm, and a gate.
            local += 6 * sizes.streams * sizes.hidden * value
    return stream + local + attention, stream + local + gate + (delta.qkv_width + 2 * delta.value_width) * value


def saved_by_layer(sizes: Sizes, kept: SaveLevel) -> float:
    """A token's bytes, as a mean over the layers."""
    attention, delta = _kept_by_kind(sizes, kept)
    return (sizes.attention_layers * attention + sizes.delta_layers * delta) / sizes.layers


def saved_by_tower(sizes: Sizes, kept: SaveLevel) -> float:
    """A media token's bytes."""
    block = 2 * sizes.tower_width if kept is SaveLevel.MORE else sizes.tower_block_values
    values = 4 * (sizes.tower_blocks * block + 6 * sizes.tower_width) + sizes.pixel_bytes
    return values * sizes.value_bytes * (sizes.tower_trains and kept > 0)


def memory_model(sizes: Sizes, mode: ModeCosts, sp_size: int, ranks: int, on_cpu: bool) -> Memory:
    """For a vision-language model, every token is taken to be video; for a text model, to be supervised."""
    value, stage, trained = sizes.value_bytes, sizes.zero_stage, sizes.trained_weights
    frozen_tower = 0 if sizes.tower_trains else sizes.tower_weights
    held = sizes.weights - frozen_tower

    def share(count: float, of_experts: float, is_sharded: bool) -> float:
        return count / ranks if is_sharded else count - sizes.away * of_experts

    saving = sizes.layers * sizes.layer_weights * (value - sizes.layer_bytes)
    weights = share(held * value - saving, sizes.layers * sizes.expert_weights * sizes.layer_bytes, stage == 3)
    gradients = share(trained, sizes.trained_expert_weights, stage >= 2) * sizes.master_bytes
    # In fp32 the weights are their own master.
    copies = sizes.optimizer_states + (value < sizes.master_bytes)
    optimizer = share(trained, sizes.trained_expert_weights, stage > 0) * sizes.master_bytes * copies
    # The root's weights and two layers' with their gradients, and the head's summed in fp32.
    gathered = (sizes.outer_weights * value + 2 * sizes.local_layer_weights * sizes.layer_bytes) * (
        1 + sizes.decoder_trains
    )
    gathered += sizes.head_weights * 4 * sizes.decoder_trains
    fixed = {
        "weights": frozen_tower * value + weights * (not sizes.offload_weights),
        "gradients": gradients * (not sizes.offload_optimizer),
        "optimiser": optimizer * (not sizes.offload_optimizer),
        "gathered layers": gathered * (stage == 3),
        "runtime": _CONTEXT_BYTES,
    }
    if sizes.offload_activations:
        fixed["returning activations"] = RETURNING_BYTES
    if sizes.packed_bytes:  # With the copy and the scales that unpacking needs.
        fixed["unpacked layer"] = sizes.local_layer_weights * (value + 1)
    kept = SaveLevel.LEAST if sizes.recompute else SaveLevel.ALL
    saved = sizes.layers * saved_by_layer(sizes, kept)
    stream = sizes.streams * sizes.hidden * value / sizes.tp_size
    if sizes.input_stride > 1:  # Those that are remade wait there too, a few at a time.
        saved -= max(0, sizes.layers - math.ceil(sizes.layers / sizes.input_stride) - sizes.input_stride + 2) * stream
    beside: float = sizes.expert_layers * sizes.top_k * (6 if sizes.ep_size == 1 else 8)  # The routers' choices.
    media = max(sizes.pixel_bytes, sizes.cached_bytes) / sizes.tp_size * (not sizes.first_layer)
    # What a stage has received waits too, whole.
    beside, saved = beside + stream * sizes.tp_size * bool(sizes.first_layer), saved * sizes.in_flight
    if sizes.feature_width > sizes.hidden and (sizes.input_stride > 1 or sizes.tower_trains):
        beside += sizes.feature_width * value  # DeepStack's features wait too.
    per_token: dict[str, float] = {
        "saved activations": (_kept_by_kind(sizes, kept)[0] if sizes.offload_activations else saved)
        + beside * sizes.in_flight,
        "media": (media + saved_by_tower(sizes, kept) / sizes.tp_size) * sizes.in_flight,
    }
    host = weights * sizes.offload_weights + (gradients + optimizer) * sizes.offload_optimizer
    away = saved * sizes.offload_activations + sizes.ngram_width * value
    # A sum in fp32 and its next term. A GPU kernel's scratch is as large: dq in fp32, and for a block's keys (half a
    # rank's) dk and dv of every query head.
    kernel = sizes.width * (4 + value) * (1 if on_cpu else 2)
    buffers = mode.buffer_bytes(sizes, kernel, sp_size, ranks)
    if sizes.index.heads:  # The keys and values of the whole sample, their gradients in fp32, and those as they travel.
        buffers = sp_size * 2 * sizes.kv_width * (4 + 2 * value) + sizes.index.heads * sizes.index.head_size * value
    phases = _phases(sizes, buffers, on_cpu)
    return Memory(fixed, per_token, phases, host, (MICRO_BATCHES_AHEAD + 1) * media + away)


def _phases(sizes: Sizes, buffers: float, on_cpu: bool) -> list[Phase]:
    """The backward passes of a tile or a tower's chunk, of the mixers, and of the head with the last norm."""
    value, hidden, width = sizes.value_bytes, sizes.streams * sizes.hidden, sizes.width
    # The gradients of the layer's output and of the tiles' two inputs, and q, k and v.
    tile = (2 * hidden + 2 * width + 2 * sizes.kv_width + 2 * sizes.gate_width) * value
    # The layer's input and its gradient, q, k and v and theirs, the output's, and what reads a span's first state.
    qkv, gate = sizes.delta_heads.qkv_width, sizes.delta_heads.value_width
    delta = ((2 + 2 * bool(sizes.ngram_width)) * hidden + 2 * qkv + 2 * gate) * value * bool(sizes.delta_layers)
    attention = (hidden + 3 * width + 12 * sizes.kv_width + sizes.gate_width) * value + buffers
    if sizes.recompute and not sizes.offload_activations:  # They wait for their tiles, as the matmuls gave them.
        projected = (width + 2 * sizes.kv_width + sizes.gate_width) * value
        tile, attention, delta = tile + projected, attention + projected, delta + qkv * value
    head = 0 if sizes.pixel_bytes else hidden * (3 * value + 16)
    # The tiles' gradients of a layer's weights add up in fp32, in the room of the head's sum where that is counted.
    summed = max(0, sizes.local_layer_weights - sizes.head_weights * (sizes.zero_stage == 3))
    sums = 4 * summed * (sizes.decoder_trains and sizes.recompute and value < 4)
    logits = logit_rows(sizes.vocabulary) * sizes.vocabulary * (8 + value)
    rows = tile_rows(sizes.tile_width, on_cpu)
    # All that a tile keeps, and the MLP's gradient. Where tokens travel, a popular rank gets twice its share.
    row = sum(_kept_after_mixer(sizes, SaveLevel.ALL)) + sizes.mlp * value
    row += (sizes.ep_size > 1) * (7 * sizes.routed_width + sizes.top_k * sizes.hidden) * value
    # A tile's gradient of all the experts comes at once. It is added in fp32 when most of the tile is freed.
    experts = (1 - sizes.away) * sizes.trained_expert_weights / sizes.layers
    tile_bytes = sums + max(rows * row + experts * value, rows * row / 3 + experts * 16 / 3)
    # A chunk of frames, or a tile of the recurrence, fills about six of the widest tensors of a tile.
    chunk = 6 * tile_rows(1, on_cpu) * value * bool(sizes.pixel_bytes or sizes.delta_layers)
    phases = [Phase(0, tile, tile_bytes, rows), Phase(0, attention), Phase(logits, head)]
    return [*phases, Phase(0, delta, chunk, max(1, rows // 2))]
