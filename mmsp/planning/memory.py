"""How much memory a rank needs: a fixed part, and a part that grows with its tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mmsp.planning.inputs import ModeCosts, Sizes
from mmsp_models.sizes import Kept, logit_rows, tile_rows

# The share of a device that plans may fill. The rest is for fragmentation, NCCL's buffers and the model's error.
USABLE = 0.85
_CONTEXT_BYTES = 2**30
# Of offloaded activations that come back ahead of their layer. Where they are larger, attention dwarfs the wait.
RETURNING_BYTES = 2**30
MICRO_BATCHES_AHEAD = 2  # Whose pixels wait in host memory, beside those of the one that runs.


@dataclass(frozen=True)
class Memory:
    """Bytes, by part."""

    fixed: dict[str, float]
    per_token: dict[str, float]
    phases: Sequence[tuple[float, float]]  # What each phase adds, fixed and per token. Phases never coincide.
    host_fixed: float
    host_per_token: float

    def parts(self, tokens: int) -> dict[str, float]:
        work = max(fixed + size * tokens for fixed, size in self.phases)
        return self.fixed | {name: size * tokens for name, size in self.per_token.items()} | {"working set": work}

    def total(self, tokens: int) -> float:
        return sum(self.parts(tokens).values())

    def on_host(self, tokens: int) -> float:
        return self.host_fixed + self.host_per_token * tokens

    def most_tokens(self, device_bytes: float, more_per_token: float = 0) -> int:
        room, always = USABLE * device_bytes - sum(self.fixed.values()), sum(self.per_token.values()) + more_per_token
        return max(0, int(min((room - fixed) / (always + size) for fixed, size in self.phases)))


def _kept_by_kind(sizes: Sizes, kept: Kept) -> tuple[float, float]:
    """A token's bytes in an attention layer, and in a linear one, whose mixer's output is recomputed too."""
    value, stream, delta = sizes.value_bytes, sizes.streams * sizes.hidden, sizes.delta_heads
    attention = (stream + sizes.width) * value + 4 * sizes.heads + 4 * sizes.index.budget // sizes.index.block
    if kept is Kept.LEAST:
        return attention, stream * value
    # q, k and v are there as the matmuls gave them, and as the mixer took them.
    projected = sizes.width + 2 * sizes.kv_width + sizes.gate_width
    mixers = 2 * projected * value, (2 * delta.qkv_width + 3 * delta.value_width) * value
    local = (2 * sizes.hidden + 2 * (sizes.mlp - sizes.routed_width) + 2 * stream * (sizes.streams > 1)) * value
    if kept is Kept.ALL:
        # Each of the stock norms keeps its input in fp32, and its result before and after the weight.
        norm = 4 + 2 * value
        local = 2 * stream * norm + (4 * sizes.mlp + 2 * sizes.top_k * sizes.hidden + sizes.routed_width) * value
        local += 6 * stream * value * (sizes.streams > 1)
        of_heads = (sizes.width + sizes.kv_width) * (4 + value) * sizes.norms_heads
        mixers = (projected + 2 * sizes.gate_width) * value + of_heads, mixers[1] + delta.value_width * (norm + 8)
    return attention + mixers[0] + local, stream * value + mixers[1] + local


def kept_by_layer(sizes: Sizes, kept: Kept) -> float:
    """A token's bytes, as a mean over the layers."""
    attention, delta = _kept_by_kind(sizes, kept)
    return (sizes.attention_layers * attention + sizes.delta_layers * delta) / sizes.layers


def kept_by_tower(sizes: Sizes, kept: Kept) -> float:
    """A media token's bytes."""
    widths = sizes.tower_blocks * (2 if kept is Kept.MORE else 24) + 30
    return (4 * sizes.tower_width * widths + sizes.pixel_bytes) * sizes.value_bytes * (sizes.tower_trains and kept > 0)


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
    # The root's weights and two layers' with their gradients, and the head's, half of the root's, summed in fp32.
    gathered = (sizes.outer_weights * value + 2 * sizes.own_layer_weights * sizes.layer_bytes) * (
        1 + sizes.decoder_trains
    )
    gathered += sizes.outer_weights // 2 * 4 * sizes.decoder_trains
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
        fixed["unpacked layer"] = sizes.own_layer_weights * (value + 1)
    kept = Kept.LEAST if sizes.recompute else Kept.ALL
    saved, stream = sizes.layers * kept_by_layer(sizes, kept), sizes.streams * sizes.hidden * value
    if sizes.input_stride > 1:  # Those that are remade wait there too, a few at a time.
        saved -= max(0, sizes.layers - math.ceil(sizes.layers / sizes.input_stride) - sizes.input_stride + 2) * stream
    routes = sizes.expert_layers * sizes.top_k * (6 if sizes.ep_size == 1 else 8)  # The routers' choices.
    media = max(sizes.pixel_bytes, sizes.cached_bytes)
    per_token: dict[str, float] = {
        "saved activations": (_kept_by_kind(sizes, kept)[0] if sizes.offload_activations else saved) + routes,
        "media": media + kept_by_tower(sizes, kept),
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


def _phases(sizes: Sizes, buffers: float, on_cpu: bool) -> list[tuple[float, float]]:
    """The backward passes of a tile or a tower's chunk, of the mixers, and of the head with the last norm."""
    value, hidden, width = sizes.value_bytes, sizes.streams * sizes.hidden, sizes.width
    # The gradients of the layer's output and of the tiles' two inputs, and q, k and v.
    tile = (2 * hidden + 2 * width + 2 * sizes.kv_width + 2 * sizes.gate_width) * value
    # The layer's input and its gradient, q, k and v and theirs, the output's, and what reads a span's first state.
    delta = (
        (2 + 2 * bool(sizes.ngram_width)) * hidden + 2 * sizes.delta_heads.qkv_width + 2 * sizes.delta_heads.value_width
    ) * value
    attention = (hidden + 3 * width + 12 * sizes.kv_width + sizes.gate_width) * value + buffers
    if sizes.recompute and not sizes.offload_activations:  # They wait for their tiles, as the matmuls gave them.
        projected = (width + 2 * sizes.kv_width + sizes.gate_width) * value
        tile, attention, delta = tile + projected, attention + projected, delta + sizes.delta_heads.qkv_width * value
    head = 0 if sizes.pixel_bytes else hidden * (3 * value + 16)
    # The tiles' gradients of a layer's weights add up in fp32, in the room of the head's sum where that is counted.
    summed = max(0, sizes.own_layer_weights - sizes.outer_weights // 2 * (sizes.zero_stage == 3))
    sums = 4 * summed * (sizes.decoder_trains and sizes.recompute and value < 4)
    logits = logit_rows(sizes.vocabulary) * sizes.vocabulary * (8 + value)
    # A tile's gradient of all the experts comes at once, and then in fp32. Where tokens travel, a popular rank is
    # taken to get twice its share.
    sums += (1 - sizes.away) * sizes.trained_expert_weights / sizes.layers * (value + 4)
    tile_bytes = (6 if sizes.ep_size == 1 else 12) * tile_rows(1, on_cpu) * value + sums
    return [(tile_bytes, max(tile, delta * bool(sizes.delta_layers))), (0, attention), (logits, head)]
