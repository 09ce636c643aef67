"""A stock model's discrete choices: its routers' experts and its indexers' blocks.

Where the last winner and the first loser are equal but for rounding, either is right. Taking the other one shows how
much such ties can explain.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from mmsp.experts.balance import Balance
from mmsp_processors.samples.stream import Record

_ROUNDING = 2e-6  # As a share of the best score.


@dataclass
class Choices:
    flips: bool = False  # Whether each near tie goes the other way.
    near_ties: int = 0
    exact_ties: int = 0  # Of blocks. The earlier one wins, as with the stock code's own option `deterministic`.
    router_logits: list[Tensor] = field(default_factory=list)

    def _choose(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The best `count`, and whether each row has an exact tie."""
        values, order = scores.detach().sort(dim=-1, descending=True, stable=True)
        if count >= scores.size(-1):
            return order, torch.zeros(())
        gap = values[..., count - 1] - values[..., count]
        is_near = (gap > 0) & (gap < _ROUNDING * values[..., 0])
        self.near_ties += int(is_near.sum())
        order[..., count - 1] = torch.where(is_near & self.flips, order[..., count], order[..., count - 1])
        return order[..., :count], gap == 0

    def _select_blocks(self, scores: Tensor, budget: int, **_: Any) -> Tensor:
        chosen, is_tied = self._choose(scores, budget)
        self.exact_ties += int(is_tied.sum())
        return chosen.masked_fill(scores.gather(-1, chosen) == -torch.inf, -1)

    def _route(self, router: Any, _: Any, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        self.router_logits.append(logits := outputs[0])
        chosen = self._choose(probabilities := logits.softmax(-1, dtype=torch.float32), router.top_k)[0]
        if not self.flips:
            return outputs
        weights = probabilities.gather(-1, chosen)
        return (
            logits,
            weights / (weights.sum(-1, keepdim=True) if getattr(router, "norm_topk_prob", True) else 1),
            chosen,
        )

    @contextmanager
    def watching(self, model: Any) -> Iterator[None]:
        self.router_logits, stock = [], sys.modules[type(model).__module__]
        with ExitStack() as stack:
            for router in (module for module in model.modules() if type(module).__name__.endswith("TopKRouter")):
                stack.enter_context(router.register_forward_hook(self._route))
            if hasattr(stock, "select_topk_indices"):
                stack.enter_context(mock.patch.object(stock, "select_topk_indices", self._select_blocks))
            yield

    def balancing_loss(self, model: Any, balance: Balance, records: Sequence[Record]) -> Tensor:
        """The stock one of each of `records`, which the model was last watched on, and their mean."""
        logits, loss = self.router_logits, sys.modules[type(model).__module__].load_balancing_loss_func
        calls = len(logits) // len(records)
        by_row = [tuple(logits[at : at + calls]) for at in range(0, len(logits), calls)]
        return torch.stack([loss(row, balance.experts, balance.top_k) for row in by_row]).mean().cpu()
