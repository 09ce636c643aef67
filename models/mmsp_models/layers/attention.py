"""A decoder layer whose mixer is softmax attention, as in Llama and Qwen, or with a gate, as in Qwen3.5."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from mmsp_models.errors import ModelError
from mmsp_models.layers.decoder import DecoderLayer, Mixers
from mmsp_models.layers.operators import rotate

# What a stock attention module would hand to its attention function, beyond q, k, v and their scale.
_OPTIONS = ("attn_logit_softcapping", "softcap", "sinks")


class AttentionLayer(DecoderLayer):
    self_attn: Any

    def __init__(self, stock: Any, number: int, recompute: bool, is_last: bool) -> None:
        for option in _OPTIONS:
            if getattr(stock.self_attn, option, None) is not None:
                raise ModelError(f"The model's attention has {option} set, which mmsp's attention does not compute.")
        super().__init__(stock, number, recompute, is_last)
        self.rotate, self._window = rotate, getattr(stock.self_attn, "sliding_window", None)

    def before(self, hidden: Tensor, cos: Tensor, sin: Tensor, queried: slice) -> tuple[Tensor, ...]:
        return self.project_inputs(self.mixer_input(hidden).squeeze(0), cos, sin, queried)

    def project_inputs(self, hidden: Tensor, cos: Tensor, sin: Tensor, queried: slice) -> tuple[Tensor, ...]:
        """q, k and v as [tokens, heads, head size]. Outside the `queried` rows, q is zero."""
        before, after = queried.start, len(hidden) - queried.stop
        attention, (q, *others) = self.self_attn, self._queries(hidden[queried] if before or after else hidden)
        k, v = (part(hidden).unflatten(1, (-1, attention.head_dim)) for part in (attention.k_proj, attention.v_proj))
        if hasattr(attention, "q_norm"):
            q, k = attention.q_norm(q), attention.k_norm(k)
        q = self.rotate(q, cos[0, queried], sin[0, queried])
        if before or after:
            q, *others = (pad(own, (0, 0, 0, 0, before, after)) for own in (q, *others))
        return q, self.rotate(k, cos[0], sin[0]), v, *others

    def _queries(self, hidden: Tensor) -> tuple[Tensor, ...]:
        return (self.self_attn.q_proj(hidden).unflatten(1, (-1, self.self_attn.head_dim)),)

    def mix(self, mixers: Mixers, scored_only: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        q, k, v, *others = tensors
        return mixers.attention(self, q, k, v, self.self_attn.scaling, scored_only, self._window), *others

    def project(self, mixer_input: Callable[[], Tensor], *mixed: Tensor) -> Tensor:
        return self.self_attn.o_proj(mixed[0].flatten(1)[None])


class GatedAttentionLayer(AttentionLayer):
    """`q_proj` also gives a gate for each head's output, which passes the mixer by."""

    def _queries(self, hidden: Tensor) -> tuple[Tensor, ...]:
        return self.self_attn.q_proj(hidden).unflatten(1, (-1, 2, self.self_attn.head_dim)).unbind(2)

    def project(self, mixer_input: Callable[[], Tensor], *mixed: Tensor) -> Tensor:
        out, gate = mixed
        return super().project(mixer_input, out * gate.sigmoid())
