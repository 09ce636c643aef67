"""One tile's way to its experts and back, in one layer.

Under expert parallelism a token goes once to each rank that holds any of its experts, and comes back as one sum.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mmsp.experts.copies import Copies, linear_map
from mmsp_models.layers.experts import RunExperts


def _all_to_all(group: Any, sent: list[int], received: list[int], rows: Tensor) -> Tensor:
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
    return arrived


@dataclass(frozen=True)
class _Journey:
    copies: Copies  # By the rank that they go to.
    there: Callable[[Tensor], Tensor]
    back: Callable[[Tensor], Tensor]


def _plan_journey(chosen: Tensor, experts: int, group: Any) -> tuple[_Journey, Copies]:
    """Also the copies of the arriving tokens that this rank's experts get."""
    size, own = group.size(), experts // group.size()
    ranks = torch.arange(size, device=chosen.device)
    picks = ((chosen // own)[..., None] == ranks).sum(1)  # [tokens, ranks]
    counts = torch.stack([(picks > 0).sum(0), picks.sum(0)], dim=1)
    both = torch.cat([counts, _all_to_all(group, [1] * size, [1] * size, counts)], dim=1)
    # The one place where the host waits for the GPU in a pass: it must know the sizes of the messages.
    sent, _, received, arriving_picks = both.T.tolist()
    copies = Copies.sorted_by(torch.where(picks > 0, ranks, size), size, sum(sent))
    journey = _Journey(copies, partial(_all_to_all, group, sent, received), partial(_all_to_all, group, received, sent))
    local = journey.there(copies.make(chosen.int())) - own * group.rank()
    return journey, Copies.sorted_by(torch.where(local < 0, own, local), own, sum(arriving_picks))


class TileDispatch:
    """The router's choice is made once. Recomputed, a near tie could fall otherwise, and the messages would not fit."""

    def __init__(self, tokens: int, group: Any, count: Callable[[Tensor, Tensor], None] | None) -> None:
        """`group` is the ranks that the experts are spread over, or None. `count` is told the choice."""
        self.tokens, self._group, self._count = tokens, group, count
        self._chosen: Tensor | None = None
        self._journey: _Journey | None = None

    def choose(self, probabilities: Tensor, top_k: int) -> Tensor:
        if self._chosen is None:
            with torch.no_grad():
                chosen, experts = probabilities.topk(top_k, dim=1, sorted=False).indices, probabilities.size(1)
                self._chosen = chosen.to(torch.int16)
                if self._group:
                    self._journey, self._copies = _plan_journey(chosen, experts, self._group)
                else:
                    self._copies = Copies.sorted_by(self._chosen, experts, chosen.numel())
            if self._count:
                self._count(probabilities, chosen)
        return self._chosen.long()

    def run(self, experts: RunExperts, hidden: Tensor, weights: Tensor) -> Tensor:
        journey, copies = self._journey, self._copies
        if journey:
            leaving = journey.copies.make(torch.cat([hidden, weights], dim=1))
            arrived = linear_map(leaving, journey.there, journey.back)
            hidden, weights = arrived.split([hidden.size(1), weights.size(1)], dim=1)
        out = copies.add_up(experts(copies.make(hidden), weights.flatten().index_select(0, copies.picks), copies.ends))
        return journey.copies.add_up(linear_map(out, journey.back, journey.there)) if journey else out
