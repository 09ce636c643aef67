"""Passes states from span to span along the tree, and their gradients back, by small matmuls and messages."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mmsp.attention.modes.base import Group
from mmsp.sharding.layout import Span
from mmsp.sharding.paths import find_predecessors, relay_rounds


class Relay:
    """Relays one micro-batch's states. A span turns the state S before it into `maps[span] @ S + offsets[span]`.

    All of these tensors are fp32.
    """

    def __init__(self, group: Group, state_shape: tuple[int, ...]) -> None:
        self._world = group.world
        self._ranks = group.ranks
        self._state_shape = state_shape
        self.predecessors = find_predecessors(group.segments, group.layout)
        self._rounds = relay_rounds(self.predecessors, group.layout, group.place)
        # These are the local spans that others follow.
        self.followed = [span for relay_round in self._rounds for span in relay_round.local]
        received = [span for relay_round in self._rounds for _, span in relay_round.receives]
        self.known = self.followed + received  # The rank gets to know the last state of these spans.

    def _exchange(self, sends: list[tuple[int, Tensor]], receives: list[tuple[int, Span]]) -> list[Tensor]:
        """Sends and receives one state for each entry. Peers are places in the group."""
        device = self._world.device
        buffers = [(self._ranks[peer], torch.empty(self._state_shape, device=device)) for peer, _ in receives]
        messages = [(self._ranks[peer], state.contiguous()) for peer, state in sends]
        return self._world.exchange(messages, buffers).wait()

    def forward(self, offsets: Mapping[Span, Tensor], maps: Mapping[Span, Tensor]) -> dict[Span, Tensor]:
        """Returns the state after each of the `known` spans."""
        states: dict[Span, Tensor] = {}
        for local_spans, sends, receives in self._rounds:
            for span in local_spans:
                predecessor = self.predecessors[span]
                if predecessor:
                    states[span] = torch.baddbmm(offsets[span], maps[span], states[predecessor])
                else:
                    states[span] = offsets[span]
            received = self._exchange([(peer, states[span]) for peer, span in sends], receives)
            for (_, span), state in zip(receives, received, strict=True):
                states[span] = state
        return states

    def backward(self, grads: Mapping[Span, Tensor], maps: Mapping[Span, Tensor]) -> None:
        """Completes, in place, the gradients of the states after the local spans.

        At the start, `grads` holds for each `known` span what the outputs of its local successors contribute.
        """
        for local_spans, sends, receives in reversed(self._rounds):
            received = self._exchange(sends=[(peer, grads[span]) for peer, span in receives], receives=sends)
            for (_, span), grad in zip(sends, received, strict=True):
                grads[span].add_(grad)
            for span in local_spans:
                predecessor = self.predecessors[span]
                if predecessor:
                    grads[predecessor].baddbmm_(maps[span].mT, grads[span])
