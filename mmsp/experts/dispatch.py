"""Takes one tile's tokens to their experts and back, in one layer.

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


def _all_to_all(group: Any, send_counts: list[int], receive_counts: list[int], rows: Tensor) -> Tensor:
    received = rows.new_empty(sum(receive_counts), *rows.shape[1:])
    dist.all_to_all_single(received, rows.contiguous(), receive_counts, send_counts, group)
    return received


@dataclass(frozen=True)
class _Route:
    """Says how one tile's tokens travel between the ranks under expert parallelism."""

    copies: Copies  # The tokens' copies, sorted by the rank that they go to.
    dispatch: Callable[[Tensor], Tensor]  # The all-to-all that takes them there.
    combine: Callable[[Tensor], Tensor]  # The all-to-all that brings their results back.


def message_sizes(picks: Tensor, group: Any) -> tuple[list[int], list[int], int]:
    """Returns the tokens that go to each rank, those that come from each, and how many local experts those pick."""
    outgoing = torch.stack([(picks > 0).sum(0), picks.sum(0)], dim=1)
    one_each = [1] * group.size()
    incoming = _all_to_all(group, one_each, one_each, outgoing)
    # This is the one place where the host waits for the GPU in a pass.
    send_counts, _, receive_counts, arriving_picks = torch.cat([outgoing, incoming], dim=1).T.tolist()
    return send_counts, receive_counts, sum(arriving_picks)


def _plan_route(chosen: Tensor, experts: int, group: Any) -> tuple[_Route, Copies]:
    """Returns the route of tokens whose experts are `chosen`, and the arriving tokens' copies for local experts."""
    size = group.size()
    local_experts = experts // size
    ranks = torch.arange(size, device=chosen.device)
    picks = ((chosen // local_experts)[..., None] == ranks).sum(1)  # [tokens, ranks]

    send_counts, receive_counts, arriving_picks = message_sizes(picks, group)

    destinations = torch.where(picks > 0, ranks, size)  # The entry `size` asks for no copy.
    route = _Route(
        copies=Copies.sorted_by(destinations, size, count=sum(send_counts)),
        dispatch=partial(_all_to_all, group, send_counts, receive_counts),
        combine=partial(_all_to_all, group, receive_counts, send_counts),
    )
    # Other ranks' experts get numbers from `local_experts` up, which ask for no copy either.
    local_chosen = route.dispatch(route.copies.make(chosen.int())) - local_experts * group.rank()
    local_chosen = torch.where(local_chosen < 0, local_experts, local_chosen)
    return route, Copies.sorted_by(local_chosen, local_experts, count=arriving_picks)


class TileDispatch:
    """Routes one tile, and remembers the router's first choice.

    In a recomputation a near tie could fall otherwise, and the messages would then not fit.
    """

    def __init__(self, tokens: int, group: Any, count: Callable[[Tensor, Tensor], None] | None) -> None:
        """`group` holds the ranks that the experts are spread over, or is None. `count` is called with the choice."""
        self.tokens = tokens
        self._group = group
        self._count = count
        self._chosen: Tensor | None = None
        self._route: _Route | None = None

    def choose(self, probabilities: Tensor, top_k: int) -> Tensor:
        if self._chosen is None:
            experts = probabilities.size(1)
            with torch.no_grad():
                chosen = probabilities.topk(top_k, dim=1, sorted=False).indices
                self._chosen = chosen.to(torch.int16)
                if self._group:
                    self._route, self._copies = _plan_route(chosen, experts, self._group)
                else:
                    self._copies = Copies.sorted_by(self._chosen, experts, count=chosen.numel())
            if self._count:
                self._count(probabilities, chosen)
        return self._chosen.long()

    def run(self, experts: RunExperts, hidden: Tensor, weights: Tensor) -> Tensor:
        route = self._route
        if not route:
            return self._run_local(experts, hidden, weights)
        outgoing = route.copies.make(torch.cat([hidden, weights], dim=1))
        received = linear_map(outgoing, route.dispatch, route.combine)
        hidden, weights = received.split([hidden.size(1), weights.size(1)], dim=1)
        out = self._run_local(experts, hidden, weights)
        return route.copies.add_up(linear_map(out, route.combine, route.dispatch))

    def _run_local(self, experts: RunExperts, hidden: Tensor, weights: Tensor) -> Tensor:
        """Returns each token's weighted sum over those of its experts that this rank holds."""
        copies = self._copies
        return experts(hidden, copies, weights.flatten().index_select(0, copies.picks))
