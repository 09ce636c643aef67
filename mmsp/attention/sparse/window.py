"""Computes sliding-window attention on the layout of any mode. Only the keys inside a window travel.

A band is cut into blocks that every kernel takes. Its far edge is a triangle that is causal when it is read backwards.
"""

import numpy as np
import torch
from torch import Tensor

from mmsp.attention.kernels.base import Gradients
from mmsp.attention.modes.base import Group
from mmsp.attention.online_softmax import BlockSet
from mmsp.attention.running import Softmax, gradient_sums
from mmsp.attention.sparse.history import History
from mmsp.sharding.blocks import Block, band_blocks
from mmsp.sharding.layout import token_places
from mmsp.sharding.paths import tokens_before


def _mirrored(rows: range, count: int) -> range:
    """Returns where the rows stand when all `count` are read backwards."""
    return range(count - rows.stop, count - rows.start)


class WindowAttention:
    def __init__(self, group: Group, window: int) -> None:
        self._history = History(group, window - 1)
        places = token_places(group.spans)
        is_wanted = np.ones(len(places), bool) if group.wanted is None else group.wanted[places]

        # The blocks count keys along a line on which each span follows its own history.
        line: list[range] = []
        ordinary: list[Block] = []
        anti_causal: list[Block] = []
        first_row = 0
        first_key = 0
        for span in group.spans:
            history = tokens_before(group.segments, span, window - 1)
            line += [*history, span.places]
            span_key = first_key + sum(len(part) for part in history)
            wanted = np.flatnonzero(is_wanted[first_row : first_row + span.length]).tolist()
            if wanted:
                queries = range(first_row + wanted[0], first_row + wanted[-1] + 1)
                span_ordinary, span_anti_causal = band_blocks(queries, span_key + wanted[0], first_key, window)
                ordinary += span_ordinary
                anti_causal += span_anti_causal
            first_row += span.length
            first_key = span_key + span.length

        query_rows = np.arange(len(places))
        key_rows = self._history.rows(line)
        mirrored = [
            Block(_mirrored(block.queries, len(query_rows)), _mirrored(block.keys, len(key_rows)), causal=True)
            for block in anti_causal
        ]
        device = group.world.device
        self._block_sets = [
            BlockSet(ordinary, group.backend, device, key_rows=key_rows),
            BlockSet(mirrored, group.backend, device, query_rows=query_rows[::-1], key_rows=key_rows[::-1]),
        ]

    def _fetch(self, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        return self._history.fetch(torch.stack([k, v], dim=1)).unbind(1)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        k, v = self._fetch(k, v)
        softmax = Softmax(q)
        for blocks in self._block_sets:
            blocks.forward(q, k, v, scale, softmax)
        return softmax.result()

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        k, v = self._fetch(k, v)
        dq, fetched_dk, fetched_dv = gradient_sums(q, k, v)
        for blocks in self._block_sets:
            blocks.backward(grad, q, k, v, out, lse, scale, (dq, fetched_dk, fetched_dv))
        fetched_dkv = torch.stack([fetched_dk.result(), fetched_dv.result()], dim=1)
        dk, dv = self._history.return_gradients(fetched_dkv, k.dtype).unbind(1)
        return dq.result(), dk, dv
