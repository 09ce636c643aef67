"""Sliding-window attention on the layout of any mode. Only the keys inside a window travel.

A band is cut into blocks that every kernel takes. Its far edge is a triangle that is causal when it is read backwards.
"""

import numpy as np
import torch
from torch import Tensor

from mmsp.attention.kernels.base import Gradients
from mmsp.attention.modes.base import Group
from mmsp.attention.online_softmax import BlockSet, RowSum, Softmax
from mmsp.attention.sparse.history import History
from mmsp.sharding.blocks import Block, band_blocks
from mmsp.sharding.layout import count_tokens, token_places
from mmsp.sharding.paths import tokens_before


def _mirrored(rows: range, count: int) -> range:
    return range(count - rows.stop, count - rows.start)


class WindowAttention:
    def __init__(self, group: Group, window: int) -> None:
        spans, self._history = group.layout[group.place], History(group, window - 1)
        wanted = np.ones(count_tokens(spans), bool) if group.wanted is None else group.wanted[token_places(spans)]
        # Blocks count keys along a line on which each span follows its own history.
        line: list[range] = []
        upright: list[Block] = []
        backwards: list[Block] = []
        row = length = 0
        for span in spans:
            before, size = tokens_before(group.segments, span, window - 1), span.stop - span.start
            line += [*before, range(span.start, span.stop)]
            first, length = length, length + sum(map(len, before)) + size
            if len(rows := np.flatnonzero(wanted[row : row + size])):
                queries = range(row + int(rows[0]), row + int(rows[-1]) + 1)
                near, far = band_blocks(queries, length - size + int(rows[0]), first, window)
                upright, backwards = upright + near, backwards + far
            row += size
        backwards = [Block(_mirrored(q, row), _mirrored(k, length), causal=True) for q, k, _ in backwards]
        keys, options = self._history.rows(line), (group.backend, group.world.device)
        self._sets = [
            BlockSet(upright, *options, None, keys),
            BlockSet(backwards, *options, np.arange(row)[::-1], keys[::-1]),
        ]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        (k, v), softmax = self._history.fetch(torch.stack([k, v], dim=1)).unbind(1), Softmax(q)
        for blocks in self._sets:
            blocks.forward(q, k, v, scale, softmax)
        return softmax.result()

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        k, v = self._history.fetch(torch.stack([k, v], dim=1)).unbind(1)
        dq, *sums = RowSum(q), RowSum(k), RowSum(v)
        for blocks in self._sets:
            blocks.backward(grad, q, k, v, out, lse, scale, (dq, *sums))
        both = torch.stack([total.result() for total in sums], dim=1)
        dk, dv = self._history.return_gradients(both, k.dtype).unbind(1)
        return dq.result(), dk, dv
