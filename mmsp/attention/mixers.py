"""What a model's layers call to look across tokens. Results outlive gradient checkpointing."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmsp.attention.head_by_head import HeadByHead
from mmsp.attention.kernels.base import Kernel
from mmsp.attention.linear.lookback import Lookback
from mmsp.attention.linear.recurrence import Arrived, Recurrence
from mmsp.attention.modes.base import Attention, Group, Mode
from mmsp.attention.offloading import Stash
from mmsp.attention.online_softmax import BlockSet, LocalAttention
from mmsp.attention.sparse.indexed import IndexedAttention
from mmsp.attention.sparse.window import WindowAttention
from mmsp.experts.routing import Routing
from mmsp.sharding.blocks import Block
from mmsp.sharding.layout import count_tokens, token_places
from mmsp_models.layers.mixers import LookbackTile, NgramWindow
from mmsp_models.sizes import DeltaHeads, IndexHeads


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, backward: Any, scale: float, result: list[Tensor]) -> Tensor:
        ctx.backward_function, ctx.scale = backward, scale
        ctx.save_for_backward(q, k, v, *result)
        return result[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return *ctx.backward_function(grad, *ctx.saved_tensors, ctx.scale), None, None, None


class _Recur(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backward: Callable[..., list[Tensor]], out: Tensor, saved: list[Tensor], *inputs: Tensor
    ) -> Tensor:
        ctx.backward_function, ctx.count = backward, len(inputs)
        ctx.save_for_backward(*inputs, *saved)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        tensors = ctx.saved_tensors
        return None, None, None, *ctx.backward_function(grad, tensors[: ctx.count], tensors[ctx.count :])


class _OnePass:
    """Serves one forward pass and its backward.

    A layer that calls a second time is being recomputed. It gets its first result back, so neither the attention nor
    its traffic is repeated. Without gradients it only makes a later layer's input again, and will call once more.
    """

    def __init__(self, stash: Stash) -> None:
        self.stash = stash
        self._kept: dict[Hashable, list[Any]] = {}

    def _attend(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, scale: float, forward: Any, backward: Any
    ) -> Tensor:
        """The two functions are as an `Attention`'s, but may pass on more than the output and its log-sum-exp."""
        k, q = k.to(v.dtype), q.to(v.dtype)
        if layer in self._kept and not torch.is_grad_enabled():
            return self.stash.get(self._kept[layer][0], keep=True)
        if layer in self._kept:
            result = [self.stash.get(ticket) for ticket in reversed(self._kept.pop(layer))][::-1]
        else:
            with torch.no_grad():
                result = list(forward(q, k, v, scale))
            if q.requires_grad or k.requires_grad or v.requires_grad:
                self._kept[layer] = list(map(self.stash.put, result))
        return _Attend.apply(q, k, v, backward, scale, result)


class DecoderMixers(_OnePass):
    """One rank's, for one micro-batch. A rank with no tokens passes a filler token, which is kept out of them."""

    def __init__(
        self,
        mode: Mode,
        group: Group,
        scored: np.ndarray,
        stash: Stash,
        head_by_head: bool = False,
        routing: Routing | None = None,
        ids: np.ndarray | None = None,
    ) -> None:
        """`scored` is a mask over all of the group's tokens, and `ids` are theirs."""
        super().__init__(stash)
        self._mode, self._group, self._scored, self._head_by_head = mode, group, scored, head_by_head
        self._tokens = count_tokens(group.layout[group.place])
        self.expert_tiles = (routing or Routing()).tiles
        self._ids = ids
        self._recurrence: Recurrence | None = None
        self._lookback: Lookback | None = None
        self._arrived: dict[Hashable, Arrived] = {}
        self._built: dict[Hashable, Any] = {}

    @cached_property
    def scored_rows(self) -> list[int]:
        return np.flatnonzero(self._scored[token_places(self._group.layout[self._group.place])]).tolist()

    def _shared(self, build: Callable[[Group], Any], kind: Hashable, scored_only: bool) -> Any:
        """What all layers of one kind use."""
        if (kind, scored_only) not in self._built:
            self._built[kind, scored_only] = build(replace(self._group, wanted=self._scored if scored_only else None))
        return self._built[kind, scored_only]

    def attention(
        self,
        layer: Hashable,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        scored_only: bool,
        window: int | None = None,
    ) -> Tensor:
        build = partial(WindowAttention, window=window) if window else self._mode.attention
        attention: Attention = self._shared(build, window, scored_only)
        attention = HeadByHead(attention) if self._head_by_head else attention
        q, k, v = (tensor if self._tokens else tensor[:0] for tensor in (q, k, v))
        out = self._attend(layer, q, k, v, scale, attention.forward, attention.backward)
        return out if self._tokens else with_filler(out)

    def indexed_attention(
        self,
        layer: Hashable,
        tensors: Sequence[Tensor],
        scale: float,
        scored_only: bool,
        index: IndexHeads,
        block_keys: Callable[[Tensor], Tensor],
    ) -> Tensor:
        attention: IndexedAttention = self._shared(partial(IndexedAttention, index=index), index, scored_only)
        q, k, v, queries, keys = (tensor if self._tokens else tensor[:0] for tensor in tensors)

        def forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, ...]:
            blocks = attention.select(queries, keys, block_keys)
            return *attention.forward(q, k, v, scale, blocks), blocks

        out = self._attend(layer, q, k, v, scale, forward, attention.backward)
        return out if self._tokens else with_filler(out)

    def lookback(
        self, layer: Hashable, hidden: Tensor, window: NgramWindow, look_up: Callable[[list[Tensor]], Tensor]
    ) -> tuple[Tensor, list[LookbackTile]]:
        assert self._ids is not None
        self._lookback = self._lookback or Lookback(self._group, self._ids, window)
        return self._lookback.tiles(layer, hidden, look_up)

    def delta_rule(
        self, layer: Hashable, heads: DeltaHeads, convolve: Callable[..., Tensor], *tensors: Tensor
    ) -> Tensor:
        """Recomputing it costs little, so only what came from other ranks is kept, and not its output."""
        self._recurrence = self._recurrence or Recurrence(self._group, heads)
        qkv, g, beta, weight = tensors if self._tokens else (*(tensor[:0] for tensor in tensors[:3]), tensors[3])
        with torch.no_grad():
            out, arrived, saved = self._recurrence.forward(convolve, qkv, g, beta, weight, self._arrived.get(layer))
        if torch.is_grad_enabled() and not self._arrived.pop(layer, None):
            self._arrived[layer] = arrived
        out = _Recur.apply(partial(self._recurrence.backward, convolve), out, saved, qkv, g, beta, weight)
        return out if self._tokens else with_filler(out)


def with_filler(empty: Tensor) -> Tensor:
    return torch.cat([empty, empty.new_zeros(1, *empty.shape[1:])])


class TowerAttention(_OnePass):
    """Full attention inside each of a vision tower's windows, all windows in one batch."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(Stash())
        self._kernel = kernel
        # By identity: a tower hands all its blocks the same one or two tensors of bounds.
        self._windows: dict[Tensor, Attention] = {}

    def __call__(self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, scale: float, bounds: Tensor) -> Tensor:
        if bounds not in self._windows:
            windows = [range(start, stop) for start, stop in pairwise(bounds.tolist()) if stop > start]
            self._windows[bounds] = LocalAttention(
                BlockSet([Block(rows, rows) for rows in windows], self._kernel, q.device)
            )
        return self._attend(layer, q, k, v, scale, self._windows[bounds].forward, self._windows[bounds].backward)
