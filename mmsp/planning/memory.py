"""How much memory a rank needs: a fixed part, and a part that grows with its tokens."""

from dataclasses import dataclass

from mmsp.planning.sizes import Sizes

# The share of a device that plans may fill. The rest is for fragmentation, NCCL's buffers and the model's error.
USABLE = 0.85
_CONTEXT_BYTES = 2**30
# What one layer's backward pass holds at its peak, in values of the hidden size a token, beside what it saved.
_WORKING_SET = 12


@dataclass(frozen=True)
class Memory:
    """Bytes, by part."""

    fixed: dict[str, float]
    per_token: dict[str, float]
    host_fixed: float
    host_per_token: float

    def parts(self, tokens: int) -> dict[str, float]:
        return self.fixed | {name: size * tokens for name, size in self.per_token.items()}

    def total(self, tokens: int) -> float:
        return sum(self.parts(tokens).values())

    def most_tokens(self, device_bytes: float) -> int:
        return max(0, int((USABLE * device_bytes - self.total(0)) / sum(self.per_token.values())))


def memory_model(sizes: Sizes, ranks: int, tile_values: int, logit_values: int) -> Memory:
    """For a vision-language model, every token is taken to be video."""
    value, stage, trained = sizes.value_bytes, sizes.zero_stage, sizes.trained_weights
    frozen_tower = 0 if sizes.tower_trains else sizes.tower_weights
    held = sizes.weights - frozen_tower
    weights = held * value / (ranks if stage == 3 else 1)
    gradients = trained * sizes.master_bytes / (ranks if stage >= 2 else 1)
    # In fp32 the weights are their own master.
    optimizer = (
        trained * sizes.master_bytes * (sizes.optimizer_states + (value < sizes.master_bytes)) / (ranks if stage else 1)
    )
    # The root's weights and two layers' with their gradients, and the head's, half of the root's, summed in fp32.
    gathered = (sizes.outer_weights + 2 * sizes.layer_weights) * value * (1 + sizes.decoder_trains)
    gathered += sizes.outer_weights // 2 * 4 * sizes.decoder_trains
    fixed = {
        "weights": frozen_tower * value + weights * (not sizes.offload_weights),
        "gradients": gradients * (not sizes.offload_optimizer),
        "optimiser": optimizer * (not sizes.offload_optimizer),
        "gathered layers": gathered * (stage == 3),
        "tiles and logits": _CONTEXT_BYTES + max(6 * tile_values * value, logit_values * (8 + value)),
    }
    whole_layer = 8 * sizes.hidden + 4 * sizes.mlp
    saved = sizes.layers * ((sizes.hidden + sizes.width if sizes.recompute else whole_layer) * value + 4 * sizes.heads)
    working = _WORKING_SET * sizes.hidden * (value + 4) / 2 + 12 * sizes.key_width * value
    tower = (
        4 * sizes.tower_width * value * (sizes.tower_blocks * (2 if sizes.recompute else 20) + 30)
        + sizes.pixel_bytes * value
    )
    away = saved * sizes.offload_activations
    saved -= away - 2 * away // sizes.layers  # One layer's are on their way back while another's are used.
    per_token = {
        "saved activations": saved,
        "one layer's work": working,
        "media": sizes.pixel_bytes + tower * (sizes.tower_trains and not sizes.chunks_tower),
    }
    host = weights * sizes.offload_weights + (gradients + optimizer) * sizes.offload_optimizer
    return Memory(fixed, per_token, host, 4 * sizes.pixel_bytes + away)
