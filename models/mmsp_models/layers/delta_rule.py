"""Defines a decoder layer whose mixer is linear attention by the gated delta rule, as in Qwen3.5."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from mmsp_models.errors import ModelError
from mmsp_models.layers.convolution import convolve
from mmsp_models.layers.decoder import DecoderLayer, Use
from mmsp_models.layers.mixers import Mixers
from mmsp_models.layers.operators import decay_and_rate
from mmsp_models.layers.products import shared_input
from mmsp_models.sizes import DeltaHeads


class DeltaRuleLayer(DecoderLayer):
    linear_attn: Any

    def __init__(self, stock: Any, number: int, recompute: bool, is_last: bool) -> None:
        super().__init__(stock, number, recompute, is_last)
        attention = self.linear_attn
        if attention.activation != "silu":
            raise ModelError(
                f"The model's hidden_act is {attention.activation}, and mmsp's linear attention needs silu."
            )
        self.heads = DeltaHeads(
            key_heads=attention.num_k_heads,
            value_heads=attention.num_v_heads,
            key_size=attention.head_k_dim,
            value_size=attention.head_v_dim,
            convolution_width=attention.conv_kernel_size,
        )
        self.convolve = partial(convolve, fused=False)

    def before(self, hidden: Tensor, cos: Tensor, sin: Tensor, queried: slice) -> tuple[Tensor, ...]:
        """Returns q, k and v side by side and not yet convolved, the log of each head's decay, and its update rate."""
        attention = self.linear_attn
        hidden = shared_input(self.mixer_input(hidden).squeeze(0))
        a = attention.in_proj_a(hidden)
        b = attention.in_proj_b(hidden)
        log_decay, beta = self.form_of(decay_and_rate)(a, b, attention.A_log, attention.dt_bias)
        return attention.in_proj_qkv(hidden), log_decay, beta

    def uses(self) -> dict[str, Use]:
        heads = self.heads.value_heads
        return super().uses() | {"decay": Use(decay_and_rate, ((heads,), (heads,)), (heads, heads))}

    def mix(self, mixers: Mixers, scored_only: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        return (mixers.delta_rule(self, self.heads, self.convolve, *tensors, self.linear_attn.conv1d.weight),)

    def project(self, mixer_input: Callable[[], Tensor], *mixed: Tensor) -> Tensor:
        attention = self.linear_attn
        out = mixed[0].flatten(0, 1)
        # The gate is made here, so that it never exists for all tokens at once.
        gate = attention.in_proj_z(mixer_input()).view(out.shape)
        gated = attention.norm(out, gate)
        return attention.out_proj(gated.view(1, -1, self.heads.value_width))
