"""Watches a stock model's discrete choices: its routers' experts and its indexers' blocks.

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

_ROUNDING = 2e-6  # A gap below this share of the best score is a near tie.


@dataclass
class Choices:
    """Counts the ties among the choices of the models that it watches, and keeps their routers' logits."""

    flips: bool = False  # Whether each near tie goes the other way.
    near_ties: int = 0
    # Only ties between blocks count. The earlier block wins, as with the stock code's own option `deterministic`.
    exact_ties: int = 0
    router_logits: list[Tensor] = field(default_factory=list)

    @contextmanager
    def watching(self, model: Any) -> Iterator[None]:
        self.router_logits = []
        modeling = _modeling_module(model)
        with ExitStack() as stack:
            for module in model.modules():
                if type(module).__name__.endswith("TopKRouter"):
                    stack.enter_context(module.register_forward_hook(self._route))
            if hasattr(modeling, "select_topk_indices"):
                stack.enter_context(mock.patch.object(modeling, "select_topk_indices", self._select_blocks))
            yield

    def balancing_loss(self, model: Any, balance: Balance, records: Sequence[Record]) -> Tensor:
        """Returns the mean of the stock balancing loss over `records`, which the model was last watched on."""
        stock_loss = _modeling_module(model).load_balancing_loss_func
        calls_per_record = len(self.router_logits) // len(records)
        losses = []
        for start in range(0, len(self.router_logits), calls_per_record):
            logits = tuple(self.router_logits[start : start + calls_per_record])
            losses.append(stock_loss(logits, balance.experts, balance.top_k))
        return torch.stack(losses).mean().cpu()

    def _choose(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Returns the indices of each row's best `count` scores, and whether the row has an exact tie."""
        values, order = scores.detach().sort(dim=-1, descending=True, stable=True)
        if count >= scores.size(-1):
            return order, torch.zeros(())
        last_winner = count - 1
        first_loser = count
        gap = values[..., last_winner] - values[..., first_loser]
        is_near = (gap > 0) & (gap < _ROUNDING * values[..., 0])
        self.near_ties += int(is_near.sum())
        if self.flips:
            order[..., last_winner] = torch.where(is_near, order[..., first_loser], order[..., last_winner])
        return order[..., :count], gap == 0

    def _select_blocks(self, scores: Tensor, budget: int, **_: Any) -> Tensor:
        """Takes the place of the stock `select_topk_indices`. A masked block gets the index -1."""
        chosen, is_tied = self._choose(scores, budget)
        self.exact_ties += int(is_tied.sum())
        return chosen.masked_fill(scores.gather(-1, chosen) == -torch.inf, -1)

    def _route(self, router: Any, _: Any, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Hooks into a router, whose outputs are its logits, the chosen experts' weights and those experts."""
        logits = outputs[0]
        self.router_logits.append(logits)
        probabilities = logits.softmax(-1, dtype=torch.float32)
        chosen, _ = self._choose(probabilities, router.top_k)
        if not self.flips:
            return outputs
        weights = probabilities.gather(-1, chosen)
        if getattr(router, "norm_topk_prob", True):
            weights = weights / weights.sum(-1, keepdim=True)
        return logits, weights, chosen


def _modeling_module(model: Any) -> Any:
    return sys.modules[type(model).__module__]
