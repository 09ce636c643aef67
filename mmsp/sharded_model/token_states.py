"""Holds a model's last hidden states for a batch's answers, and moves them to the ranks of another layout.

A token's number counts the supervised tokens of the batch, answer after answer. It is the same in any layout, and
under any prompt.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mmsp.data.batch import Batch
from mmsp.distributed.world import World
from mmsp.sharded_model.feed import Feed
from mmsp.sharded_model.inputs import Head
from mmsp.sharded_model.passes import ShardedModel
from mmsp.sharding.selection import Selection


def token_numbers(batch: Batch, selections: Iterable[Selection]) -> np.ndarray:
    counts = batch.counts.ravel()
    first_numbers = np.cumsum(counts) - counts
    parts = [first_numbers[selection.answers] + selection.answer_places for selection in selections]
    return np.concatenate([np.empty(0, dtype=np.int64), *parts])


@dataclass(frozen=True, eq=False)
class TokenStates:
    """The states that one rank has. No two ranks have the same token's."""

    numbers: np.ndarray  # [tokens], ascending.
    values: Tensor  # [tokens, width], on the host.

    @classmethod
    def sorting(cls, numbers: np.ndarray, values: Tensor) -> "TokenStates":
        order = np.argsort(numbers)
        return cls(numbers[order], values[order])

    def of(self, numbers: np.ndarray) -> Tensor:
        return self.values[np.searchsorted(self.numbers, numbers)]

    def moved(self, wanted: np.ndarray, world: World) -> "TokenStates":
        """Returns the states of the tokens that this rank wants. All ranks call it."""
        sends = []
        receives = []
        numbers = []
        values = []
        for rank, (held, wanted_there) in enumerate(world.all_gather((self.numbers, wanted))):
            coming = np.intersect1d(held, wanted)
            numbers.append(coming)
            if rank == world.rank:
                values.append(self.of(coming))
                continue
            sends.append((rank, self.of(np.intersect1d(self.numbers, wanted_there))))
            values.append(self.values.new_empty(len(coming), self.values.size(1)))
            receives.append((rank, values[-1]))
        world.exchange_on_host(sends, receives).wait()
        return TokenStates.sorting(np.concatenate(numbers), torch.cat(values))


@torch.no_grad()
def compute_states(model: ShardedModel, batch: Batch, feed: Feed) -> TokenStates:
    """Returns the states of the tokens that this rank computes. The batch's plan must not be empty."""
    selections = []

    def read_out(head: Head) -> Tensor:
        selections.append(head.selection)
        return head.hidden

    values = [micro_batch.scores.values.cpu() for micro_batch in model.forward_passes(batch, feed, read_out=read_out)]
    return TokenStates.sorting(token_numbers(batch, selections), torch.cat(values))
