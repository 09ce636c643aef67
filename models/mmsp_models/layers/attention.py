"""Defines decoder layers with softmax attention: plain as in Llama and Qwen, or gated as in Qwen3.5."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from mmsp_models.errors import ModelError
from mmsp_models.layers.decoder import DecoderLayer, Use
from mmsp_models.layers.mixers import Mixers
from mmsp_models.layers.operators import rotate, sigmoid_gate
from mmsp_models.layers.products import shared_input

# A stock attention module would hand these to its attention function, beside q, k, v and their scale.
_OPTIONS = ("attn_logit_softcapping", "softcap", "sinks")


class AttentionLayer(DecoderLayer):
    self_attn: Any

    def __init__(self, stock: Any, number: int, recompute: bool, is_last: bool) -> None:
        for option in _OPTIONS:
            if getattr(stock.self_attn, option, None) is not None:
                raise ModelError(f"The model's attention has {option} set, which mmsp's attention does not compute.")
        super().__init__(stock, number, recompute, is_last)
        self.rotate = rotate
        self._window = getattr(stock.self_attn, "sliding_window", None)

    def before(self, hidden: Tensor, cos: Tensor, sin: Tensor, queried: slice) -> tuple[Tensor, ...]:
        return self.project_inputs(self.mixer_input(hidden).squeeze(0), cos, sin, queried)

    def project_inputs(self, hidden: Tensor, cos: Tensor, sin: Tensor, queried: slice) -> tuple[Tensor, ...]:
        """Returns q, k, v and any gate as [tokens, heads, head size]. q and the gate are zero outside `queried`."""
        attention = self.self_attn
        hidden = shared_input(hidden)
        rows_before = queried.start
        rows_after = len(hidden) - queried.stop
        skips_rows = rows_before > 0 or rows_after > 0

        q, *gates = self._queries(hidden[queried] if skips_rows else hidden)
        k = attention.k_proj(hidden).unflatten(1, (-1, attention.head_dim))
        v = attention.v_proj(hidden).unflatten(1, (-1, attention.head_dim))
        if hasattr(attention, "q_norm"):
            q = attention.q_norm(q)
            k = attention.k_norm(k)
        q = self.rotate(q, cos[0, queried], sin[0, queried])
        if skips_rows:
            padding = (0, 0, 0, 0, rows_before, rows_after)
            q = pad(q, padding)
            gates = [pad(gate, padding) for gate in gates]
        k = self.rotate(k, cos[0], sin[0])
        return q, k, v, *gates

    def _queries(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """Returns q before its norm and rope, followed by the output gate if the layer has one."""
        return (self.self_attn.q_proj(hidden).unflatten(1, (-1, self.self_attn.head_dim)),)

    def mix(self, mixers: Mixers, scored_only: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        q, k, v, *gates = tensors
        out = mixers.attention(
            self, q, k, v, scale=self.self_attn.scaling, scored_only=scored_only, window=self._window
        )
        return out, *gates

    def project(self, mixer_input: Callable[[], Tensor], *mixed: Tensor) -> Tensor:
        return self.self_attn.o_proj(mixed[0].flatten(1)[None])


class GatedAttentionLayer(AttentionLayer):
    """Multiplies each head's output by a gate, which comes from `q_proj` and bypasses the mixer."""

    def _queries(self, hidden: Tensor) -> tuple[Tensor, ...]:
        return self.self_attn.q_proj(hidden).unflatten(1, (-1, 2, self.self_attn.head_dim)).unbind(2)

    def uses(self) -> dict[str, Use]:
        row = (self.self_attn.config.num_attention_heads, self.self_attn.head_dim)
        return super().uses() | {"attention's gate": Use(sigmoid_gate, (row, row))}

    def project(self, mixer_input: Callable[[], Tensor], *mixed: Tensor) -> Tensor:
        return super().project(mixer_input, self.form_of(sigmoid_gate)(*mixed))
