"""A decoder layer whose mixer is linear attention by the gated delta rule, as in Qwen3.5."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import softplus

from mmsp_models.errors import ModelError
from mmsp_models.layers.decoder import DecoderLayer, Mixers
from mmsp_models.layers.operators import convolve
from mmsp_models.sizes import DeltaHeads


class DeltaRuleLayer(DecoderLayer):
    linear_attn: Any

    def __init__(self, stock: Any, number: int, recompute: bool, is_last: bool) -> None:
        super().__init__(stock, number, recompute, is_last)
        own = self.linear_attn
        if own.activation != "silu":
            raise ModelError(f"The model's hidden_act is {own.activation}, and mmsp's linear attention needs silu.")
        self.heads = DeltaHeads(own.num_k_heads, own.num_v_heads, own.head_k_dim, own.head_v_dim, own.conv_kernel_size)
        self.convolve = partial(convolve, fused=False)

    def before(self, hidden: Tensor, cos: Tensor, sin: Tensor, queried: slice) -> tuple[Tensor, ...]:
        """q, k and v side by side and not yet convolved, the log of each head's decay, and its rate of update."""
        own, hidden = self.linear_attn, self.mixer_input(hidden).squeeze(0)
        decay = -own.A_log.float().exp() * softplus(own.in_proj_a(hidden).float() + own.dt_bias)
        return own.in_proj_qkv(hidden), decay, own.in_proj_b(hidden).sigmoid()

    def mix(self, mixers: Mixers, scored_only: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        return (mixers.delta_rule(self, self.heads, self.convolve, *tensors, self.linear_attn.conv1d.weight),)

    def project(self, mixer_input: Callable[[], Tensor], *mixed: Tensor) -> Tensor:
        # The gate is made here, so that it never exists for all tokens at once.
        own, out = self.linear_attn, mixed[0].flatten(0, 1)
        gate = own.in_proj_z(mixer_input()).view(out.shape)
        return own.out_proj(own.norm(out, gate).view(1, -1, self.heads.value_width))
