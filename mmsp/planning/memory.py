"""Predicts the memory that a rank needs: a fixed part, and a part that grows with its tokens."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mmsp.planning.inputs import FP32_BYTES, ModeCosts, Sizes
from mmsp.planning.saved_activations import saved_by_kind, saved_by_layer, saved_by_tower
from mmsp.planning.working_set import Phase, backward_phases, prefill_phase

# Plans may fill this share of a device. The rest is for fragmentation, NCCL's buffers and the model's error.
USABLE = 0.85
HOST_USABLE = 0.9  # The rest of a host is for the system, the processes themselves, and the file cache.
# This many bytes of offloaded activations come back ahead of their layer. Where they are more, attention dwarfs the
# wait.
RETURNING_BYTES = 2**30
MICRO_BATCHES_AHEAD = 2  # Their pixels wait in host memory, beside those of the micro-batch that runs.
_CONTEXT_BYTES = 2**30


@dataclass(frozen=True)
class Memory:
    """Holds a rank's bytes on the device, under the names that the user sees, and its bytes on the host."""

    fixed: dict[str, float]
    per_token: dict[str, float]
    phases: Sequence[Phase]
    host_fixed: float
    host_per_token: float

    def parts(self, tokens: int) -> dict[str, float]:
        """Returns the bytes of each part on the device, at the peak of a micro-batch with `tokens` on the rank."""
        growing = {name: size * tokens for name, size in self.per_token.items()}
        working_set = max(phase.bytes(tokens) for phase in self.phases)
        return self.fixed | growing | {"working set": working_set}

    def total(self, tokens: int) -> float:
        return sum(self.parts(tokens).values())

    def on_host(self, tokens: int) -> float:
        return self.host_fixed + self.host_per_token * tokens

    def most_tokens(self, device_bytes: float, more_per_token: float = 0) -> int:
        """Returns the most tokens that fit in the usable share of a device, if each needs `more_per_token` besides."""

        def needed(tokens: int) -> float:
            return self.total(tokens) + more_per_token * tokens

        return bisect_right(range(1, 2**40), USABLE * device_bytes, key=needed)


class _ModelState(NamedTuple):
    """Holds the bytes that the engine keeps for one rank, whether on the device or on the host."""

    weights: float
    gradients: float
    optimizer: float


def memory_model(sizes: Sizes, mode: ModeCosts, sp_size: int, ranks: int, on_cpu: bool) -> Memory:
    """Returns the memory of one of `ranks` that hold the same part of the model.

    For a vision-language model every token is taken to be video, and for a text model to be supervised.
    """
    state = _model_state(sizes, ranks)
    saved = _saved_in_all_layers(sizes) * sizes.in_flight
    media_input = _media_input_bytes(sizes)
    level = sizes.default_save_level

    # Offloading leaves one layer's activations on the device.
    saved_on_device = saved_by_kind(sizes, level).attention if sizes.offload_activations else saved
    per_token = {
        "saved activations": saved_on_device + _never_offloaded_bytes(sizes) * sizes.in_flight,
        "media": (media_input + saved_by_tower(sizes, level) / sizes.tp_size) * sizes.in_flight,
    }

    host_activations: float = sizes.ngram_width * sizes.value_bytes
    if sizes.offload_activations:
        host_activations += saved

    return Memory(
        fixed=_fixed_on_device(sizes, state),
        per_token=per_token,
        phases=backward_phases(sizes, mode, sp_size, ranks, on_cpu),
        host_fixed=_state_on_host(sizes, state),
        host_per_token=(MICRO_BATCHES_AHEAD + 1) * media_input + host_activations,
    )


def prefill_memory(
    sizes: Sizes, mode: ModeCosts, sp_size: int, ranks: int, on_cpu: bool, holds_weights: bool
) -> Memory:
    """Returns the memory of a pass without gradients, beside all that the engine keeps between two steps.

    With `holds_weights`, all sharded weights stay gathered.
    """
    state = _model_state(sizes, ranks)
    without_gradients = replace(sizes, decoder_trains=False, offload_activations=False)
    fixed = _fixed_on_device(without_gradients, state)
    if holds_weights:
        fixed["gathered layers"] = sizes.local_weight_bytes - _frozen_tower_weights(sizes) * sizes.value_bytes
    media_input = _media_input_bytes(sizes)
    return Memory(
        fixed=fixed,
        per_token={"media": media_input},
        phases=[prefill_phase(sizes, mode, sp_size, on_cpu)],
        host_fixed=_state_on_host(sizes, state),
        host_per_token=(MICRO_BATCHES_AHEAD + 1) * media_input + sizes.ngram_width * sizes.value_bytes,
    )


def _state_on_host(sizes: Sizes, state: _ModelState) -> float:
    total = 0.0
    if sizes.offload_weights:
        total += state.weights
    if sizes.offload_optimizer:
        total += state.gradients + state.optimizer
    return total


def _frozen_tower_weights(sizes: Sizes) -> int:
    """Returns the tower's weights if it is frozen. They are then outside the engine, and whole on every device."""
    return 0 if sizes.tower_trains else sizes.tower_weights


def _model_state(sizes: Sizes, ranks: int) -> _ModelState:
    def local_share(total: float, in_experts: float, is_sharded: bool) -> float:
        if is_sharded:
            return total / ranks
        return total - sizes.remote_expert_share * in_experts

    unpacked_bytes = (sizes.weights - _frozen_tower_weights(sizes)) * sizes.value_bytes
    spared_by_packing = sizes.layers * sizes.layer_weights * (sizes.value_bytes - sizes.layer_bytes)
    expert_bytes = sizes.layers * sizes.expert_weights * sizes.layer_bytes
    weights = local_share(unpacked_bytes - spared_by_packing, expert_bytes, is_sharded=sizes.zero_stage == 3)

    with_gradient = local_share(sizes.trained_weights, sizes.trained_expert_weights, is_sharded=sizes.zero_stage >= 2)
    updated = local_share(sizes.trained_weights, sizes.trained_expert_weights, is_sharded=sizes.zero_stage >= 1)
    optimizer_copies = sizes.optimizer_states
    if sizes.value_bytes < sizes.master_bytes:
        optimizer_copies += 1  # Only half-precision weights need a master copy.
    return _ModelState(
        weights=weights,
        gradients=with_gradient * sizes.master_bytes,
        optimizer=updated * sizes.master_bytes * optimizer_copies,
    )


def _fixed_on_device(sizes: Sizes, state: _ModelState) -> dict[str, float]:
    engine_weights = 0.0 if sizes.offload_weights else state.weights
    fixed = {
        "weights": _frozen_tower_weights(sizes) * sizes.value_bytes + engine_weights,
        "gradients": 0.0 if sizes.offload_optimizer else state.gradients,
        "optimiser": 0.0 if sizes.offload_optimizer else state.optimizer,
        "gathered layers": _gathered_bytes(sizes) if sizes.zero_stage == 3 else 0.0,
        "runtime": _CONTEXT_BYTES,
    }
    if sizes.offload_activations:
        fixed["returning activations"] = RETURNING_BYTES
    if sizes.packed_bytes:
        # The extra byte is for the copy and the scales that unpacking needs.
        fixed["unpacked layer"] = sizes.local_layer_weights * (sizes.value_bytes + 1)
    return fixed


def _gathered_bytes(sizes: Sizes) -> float:
    """Returns the bytes of the sharded weights that are whole at one time: the embedding, the head and two layers."""
    weights = sizes.outer_weights * sizes.value_bytes + 2 * sizes.local_layer_weights * sizes.layer_bytes
    if not sizes.decoder_trains:
        return weights
    gradients = weights
    head_gradient_sum = sizes.head_weights * FP32_BYTES
    return weights + gradients + head_gradient_sum


def _saved_in_all_layers(sizes: Sizes) -> float:
    """Returns the bytes that the layers save for one token of one micro-batch."""
    saved = sizes.layers * saved_by_layer(sizes, sizes.default_save_level)
    if sizes.input_stride == 1:
        return saved
    saved_inputs = math.ceil(sizes.layers / sizes.input_stride)
    rebuilt_inputs = sizes.input_stride - 2  # Inputs that are rebuilt wait too, a few at a time.
    dropped_inputs = max(0, sizes.layers - saved_inputs - rebuilt_inputs)
    input_bytes = sizes.streams * sizes.hidden * sizes.value_bytes / sizes.tp_size
    return saved - dropped_inputs * input_bytes


def _never_offloaded_bytes(sizes: Sizes) -> float:
    """Returns one token's bytes that wait on the device for the backward pass, beside what the layers save."""
    bytes_per_routing_choice = 6 if sizes.ep_size == 1 else 8
    total = sizes.expert_layers * sizes.top_k * bytes_per_routing_choice
    if sizes.first_layer:
        total += sizes.streams * sizes.hidden * sizes.value_bytes  # What a later stage has received waits whole.
    has_deepstack = sizes.feature_width > sizes.hidden
    if has_deepstack and (sizes.input_stride > 1 or sizes.tower_trains):
        total += sizes.feature_width * sizes.value_bytes
    return total


def _media_input_bytes(sizes: Sizes) -> float:
    """Returns the bytes of one token's pixels or cached features, which only the first pipeline stage gets."""
    if sizes.first_layer:
        return 0.0
    return max(sizes.pixel_bytes, sizes.cached_bytes) / sizes.tp_size
