"""Passes states from span to span along the tree, and their gradients back. A stage is one small matmul and message."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mmsp.attention.modes.base import Group
from mmsp.sharding.layout import Span
from mmsp.sharding.paths import find_predecessors, relay_stages


class Relay:
    """A span turns the state S before it into `maps[span] @ S + offsets[span]`. All of these are fp32."""

    def __init__(self, group: Group, state_shape: tuple[int, ...]) -> None:
        self._world, self._ranks, self._shape = group.world, group.ranks, state_shape
        self.predecessors = find_predecessors(group.segments, group.layout)
        self._stages = relay_stages(self.predecessors, group.layout, group.place)
        self.followed = [
            span for stage in self._stages for span in stage.own
        ]  # Those of this rank's that others follow.
        # The spans whose last state this rank gets to know.
        self.known = self.followed + [span for stage in self._stages for _, span in stage.receives]

    def _exchange(self, sends: list[tuple[int, Tensor]], receives: list[tuple[int, Span]]) -> list[Tensor]:
        buffers = [(self._ranks[peer], torch.empty(self._shape, device=self._world.device)) for peer, _ in receives]
        return self._world.exchange([(self._ranks[peer], state.contiguous()) for peer, state in sends], buffers).wait()

    def forward(self, offsets: Mapping[Span, Tensor], maps: Mapping[Span, Tensor]) -> dict[Span, Tensor]:
        """The state after each of the `known` spans."""
        states: dict[Span, Tensor] = {}
        for own, sends, receives in self._stages:
            for span in own:
                before = self.predecessors[span]
                states[span] = torch.baddbmm(offsets[span], maps[span], states[before]) if before else offsets[span]
            arrived = self._exchange([(peer, states[span]) for peer, span in sends], receives)
            states.update(zip((span for _, span in receives), arrived, strict=True))
        return states

    def backward(self, grads: Mapping[Span, Tensor], maps: Mapping[Span, Tensor]) -> None:
        """`grads` of those states hold what this rank's next spans' outputs give. Its own are completed in place."""
        for own, sends, receives in reversed(self._stages):
            arrived = self._exchange([(peer, grads[span]) for peer, span in receives], sends)
            for (_, span), grad in zip(sends, arrived, strict=True):
                grads[span].add_(grad)
            for span in own:
                if before := self.predecessors[span]:
                    grads[before].baddbmm_(maps[span].mT, grads[span])
