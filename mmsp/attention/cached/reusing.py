"""Implements a forward pass that takes dense attention's results for a prompt from that prompt's prefill.

A rank reuses only what it has computed itself, and computes all other queries as always. Keys travel as they would
without this, so the ranks need not agree on anything.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from mmsp.attention.mixers import DecoderMixers, Forward
from mmsp.attention.modes.base import Attention
from mmsp.distributed.device import to_device

Results = dict[Hashable, tuple[Tensor, Tensor]]  # Each layer's output and log-sum-exp for some tokens, on the host.
Keep = Callable[[Hashable, Tensor, Tensor], None]  # It takes a layer, and its output and log-sum-exp.
LSE_TOKENS = -2  # The dimension of a log-sum-exp that counts tokens.


class Known(NamedTuple):
    """Names rows of a rank's tensors whose results are in `results`, from their row `first` on."""

    rows: range
    results: Results
    first: int


class ReusingMixers(DecoderMixers):
    """The backward pass is the usual one, over all queries."""

    def __init__(self, known: list[Known], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._known = known

    @cached_property
    def _of_other_queries(self) -> Attention:
        wanted = np.ones(len(self._scored), dtype=bool)
        for known in self._known:
            wanted[self._places[known.rows.start : known.rows.stop]] = False
        return self._attention(replace(self._group, wanted=wanted), window=None)

    def _dense_forward(self, layer: Hashable, attention: Attention) -> Forward:
        if any(layer not in known.results for known in self._known):
            return attention.forward

        def forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
            out, lse = self._of_other_queries.forward(q, k, v, scale)
            for known in self._known:
                kept_out, kept_lse = known.results[layer]
                _fill(out, kept_out, known, dimension=0)
                _fill(lse, kept_lse, known, dimension=LSE_TOKENS)
            return out, lse

        return forward


def _fill(result: Tensor, kept: Tensor, known: Known, dimension: int) -> None:
    count = len(known.rows)
    values = to_device(kept.narrow(dimension, known.first, count).contiguous(), result.device)
    result.narrow(dimension, known.rows.start, count).copy_(values)
