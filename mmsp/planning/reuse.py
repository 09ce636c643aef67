"""Decides for which prompts the update takes attention's results from the prefill, and what that saves."""

from typing import NamedTuple

from mmsp.planning.hardware import HOST_BYTES, Profile
from mmsp.planning.inputs import FP32_BYTES, ModeCosts, Sizes

_SHARE_OF_SPARE_MEMORY = 0.5  # The rest is for a forecast's error.
_COPIES = 4  # The results go to the host and back, and on each way through a pinned buffer.


class Reuse(NamedTuple):
    """The default reuses nothing."""

    least_tokens: float = 0  # A shorter prompt's attention is computed again faster than it is copied.
    tokens_per_rank: int = 0  # A rank's host memory has room for the results of this many tokens.
    token_bytes: int = 0

    @property
    def copying_seconds(self) -> float:
        """The seconds in which a token's results go to the host and come back."""
        return _COPIES * self.token_bytes / HOST_BYTES


def plan_reuse(sizes: Sizes, mode: ModeCosts, profile: Profile, spare_bytes: float) -> Reuse:
    """`spare_bytes` is the host memory that a rank does not need otherwise."""
    layers = sizes.dense_layers - 1  # The last layer attends only from scored tokens.
    if layers < 1 or not mode.narrows_queries:
        return Reuse()
    token_bytes = layers * (sizes.width * sizes.value_bytes + sizes.heads * FP32_BYTES)
    reuse = Reuse(0, int(_SHARE_OF_SPARE_MEMORY * max(0, spare_bytes) / token_bytes), token_bytes)
    pair_seconds = layers * 4 * sizes.width / profile.attention_flops  # The forward pass has two matmuls.
    mean_keys = reuse.copying_seconds / pair_seconds
    return reuse._replace(least_tokens=2 * mean_keys)
