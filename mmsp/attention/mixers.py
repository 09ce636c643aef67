"""Implements what a model's layers call to look across tokens. The results outlive gradient checkpointing."""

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

Forward = Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]  # It is an `Attention`'s `forward`.


class _Attend(torch.autograd.Function):
    """Gives an attention output that is already computed its backward pass. `result` begins with that output."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, backward: Any, scale: float, result: list[Tensor]) -> Tensor:
        ctx.backward_function = backward
        ctx.scale = scale
        ctx.save_for_backward(q, k, v, *result)
        return result[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        dq, dk, dv = ctx.backward_function(grad, *ctx.saved_tensors, ctx.scale)
        return dq, dk, dv, None, None, None


class _Recur(torch.autograd.Function):
    """Gives an output of linear attention that is already computed its backward pass."""

    @staticmethod
    def forward(
        ctx: Any, backward: Callable[..., list[Tensor]], out: Tensor, saved: list[Tensor], *inputs: Tensor
    ) -> Tensor:
        ctx.backward_function = backward
        ctx.input_count = len(inputs)
        ctx.save_for_backward(*inputs, *saved)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        tensors = ctx.saved_tensors
        inputs = tensors[: ctx.input_count]
        saved = tensors[ctx.input_count :]
        return None, None, None, *ctx.backward_function(grad, inputs, saved)


class _OnePass:
    """Serves one forward pass and its backward.

    A layer that calls a second time is being recomputed. It gets its first result back, so neither the attention nor
    its traffic is repeated. Without gradients it only rebuilds a later layer's input, and will call once more.
    """

    def __init__(self, stash: Stash) -> None:
        self.stash = stash
        self._tickets: dict[Hashable, list[Any]] = {}

    def _attend(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, scale: float, forward: Any, backward: Any
    ) -> Tensor:
        """Returns the layer's attention output, which it computes only on the layer's first call.

        The two functions are as an `Attention`'s, but may pass on more than the output and its log-sum-exp.
        """
        k = k.to(v.dtype)
        q = q.to(v.dtype)
        if layer not in self._tickets:
            with torch.no_grad():
                result = list(forward(q, k, v, scale))
            if q.requires_grad or k.requires_grad or v.requires_grad:
                self._tickets[layer] = [self.stash.put(tensor) for tensor in result]
        elif torch.is_grad_enabled():
            # The stash expects tensors to be taken in the reverse of the order in which they were put.
            result = [self.stash.get(ticket) for ticket in reversed(self._tickets.pop(layer))]
            result.reverse()
        else:
            output_ticket = self._tickets[layer][0]
            return self.stash.get(output_ticket, keep=True)
        return _Attend.apply(q, k, v, backward, scale, result)


class DecoderMixers(_OnePass):
    """Serves one rank's decoder layers in one micro-batch.

    A rank with no tokens passes a filler token through its layers, which the mixers leave out.
    """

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
        """`scored` is a mask over all of the group's tokens, and `ids` holds those tokens' ids."""
        super().__init__(stash)
        self._mode = mode
        self._group = group
        self._scored = scored
        self._head_by_head = head_by_head
        self._tokens = count_tokens(group.spans)
        self.expert_tiles = (routing or Routing()).tiles
        self._ids = ids
        self._recurrence: Recurrence | None = None
        self._lookback: Lookback | None = None
        self._arrived: dict[Hashable, Arrived] = {}
        self._built: dict[Hashable, Any] = {}

    @cached_property
    def _places(self) -> np.ndarray:
        return token_places(self._group.spans)

    @cached_property
    def scored_rows(self) -> list[int]:
        return np.flatnonzero(self._scored[self._places]).tolist()

    def _shared(self, build: Callable[[Group], Any], kind: Hashable, scored_only: bool) -> Any:
        """Returns what all layers of one `kind` use, and builds it for the first of them."""
        if (kind, scored_only) not in self._built:
            wanted = self._scored if scored_only else None
            self._built[kind, scored_only] = build(replace(self._group, wanted=wanted))
        return self._built[kind, scored_only]

    def _without_filler(self, *tensors: Tensor) -> Sequence[Tensor]:
        return tensors if self._tokens else [tensor[:0] for tensor in tensors]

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
        attention: Attention = self._shared(partial(self._attention, window=window), window, scored_only)
        forward = attention.forward if window or scored_only else self._dense_forward(layer, attention)
        q, k, v = self._without_filler(q, k, v)
        out = self._attend(layer, q, k, v, scale, forward, attention.backward)
        return out if self._tokens else with_filler(out)

    def _attention(self, group: Group, window: int | None) -> Attention:
        attention = WindowAttention(group, window=window) if window else self._mode.attention(group)
        return HeadByHead(attention) if self._head_by_head else attention

    def _dense_forward(self, layer: Hashable, attention: Attention) -> Forward:
        """Returns the forward pass of a layer in which every token attends to all before it."""
        return attention.forward

    def indexed_attention(
        self,
        layer: Hashable,
        tensors: Sequence[Tensor],
        scale: float,
        scored_only: bool,
        index: IndexHeads,
        block_keys: Callable[[Tensor], Tensor],
    ) -> Tensor:
        build = partial(IndexedAttention, index=index)
        attention: IndexedAttention = self._shared(build, kind=index, scored_only=scored_only)
        q, k, v, index_queries, index_keys = self._without_filler(*tensors)

        def forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, ...]:
            blocks = attention.select(index_queries, index_keys, block_keys)
            return *attention.forward(q, k, v, scale, blocks), blocks

        out = self._attend(layer, q, k, v, scale, forward, attention.backward)
        return out if self._tokens else with_filler(out)

    def lookback(
        self, layer: Hashable, hidden: Tensor, window: NgramWindow, look_up: Callable[[list[Tensor]], Tensor]
    ) -> tuple[Tensor, list[LookbackTile]]:
        assert self._ids is not None
        if self._lookback is None:
            self._lookback = Lookback(self._group, self._ids, window)
        return self._lookback.tiles(layer, hidden, look_up)

    def delta_rule(
        self, layer: Hashable, heads: DeltaHeads, convolve: Callable[..., Tensor], *tensors: Tensor
    ) -> Tensor:
        """Computes linear attention. Recomputing it costs little, so only what came from other ranks is saved."""
        if self._recurrence is None:
            self._recurrence = Recurrence(self._group, heads)
        qkv, g, beta, weight = tensors
        qkv, g, beta = self._without_filler(qkv, g, beta)
        with torch.no_grad():
            out, arrived, saved = self._recurrence.forward(convolve, qkv, g, beta, weight, self._arrived.get(layer))
        if torch.is_grad_enabled():
            if layer in self._arrived:
                del self._arrived[layer]  # This was the recomputation.
            else:
                self._arrived[layer] = arrived
        out = _Recur.apply(partial(self._recurrence.backward, convolve), out, saved, qkv, g, beta, weight)
        return out if self._tokens else with_filler(out)


def with_filler(empty: Tensor) -> Tensor:
    """Appends the filler token's row of zeros to a result without rows, which so stays in the graph."""
    return torch.cat([empty, empty.new_zeros(1, *empty.shape[1:])])


class TowerAttention(_OnePass):
    """Computes full attention inside each of a vision tower's windows, with all windows in one batch."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(Stash())
        self._kernel = kernel
        # The keys count by identity: a tower hands all its blocks the same one or two tensors of bounds.
        self._by_bounds: dict[Tensor, Attention] = {}

    def __call__(self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, scale: float, bounds: Tensor) -> Tensor:
        if bounds not in self._by_bounds:
            windows = [range(start, stop) for start, stop in pairwise(bounds.tolist()) if stop > start]
            blocks = [Block(window, window) for window in windows]
            self._by_bounds[bounds] = LocalAttention(BlockSet(blocks, self._kernel, q.device))
        attention = self._by_bounds[bounds]
        return self._attend(layer, q, k, v, scale, attention.forward, attention.backward)
