"""Defines a step's plan, and the descriptions of samples and of the cluster that it is made from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Workload(NamedTuple):
    """Holds the sizes that decide what one sample costs."""

    tokens: int
    pairs: int  # Query-key pairs in one layer.
    scored: int = 0  # Tokens that reach the head.
    media: int = 0  # Tokens that come from the tower.
    media_pairs: int = 0  # Pairs of media tokens that lie in the same frame pair.


@dataclass(frozen=True)
class Cluster:
    ranks: int
    node_size: int

    def of_one_part(self, tp_size: int, pp_size: int) -> "Cluster":
        """Returns the cluster of the ranks that hold the same part of the model. A plan deals samples to these."""
        ranks = self.ranks // (tp_size * pp_size)
        ranks_in_node = min(ranks, self.node_size // tp_size)
        return Cluster(ranks, max(1, ranks_in_node))


@dataclass(frozen=True)
class Assignment:
    """Gives some of a step's samples to a group of consecutive ranks."""

    ranks: range
    samples: tuple[int, ...]  # Indices into the step's samples.


MicroBatch = tuple[Assignment, ...]  # Every rank is in exactly one of its groups.
Plan = tuple[MicroBatch, ...]


def tile(groups: list[Assignment], ranks: int) -> MicroBatch:
    """Returns a micro-batch of the groups in the order of their ranks, with an empty group for each idle rank."""
    busy = {rank for group in groups for rank in group.ranks}
    idle = [Assignment(range(rank, rank + 1), ()) for rank in range(ranks) if rank not in busy]
    return tuple(sorted(groups + idle, key=lambda group: group.ranks.start))


def tokens_per_rank(groups: MicroBatch, tokens: Sequence[int]) -> int:
    """Returns the tokens on a rank of the fullest group, if its ranks share them evenly.

    `tokens` holds the length of each of the step's samples.
    """
    most = 0
    for group in groups:
        group_tokens = sum(tokens[sample] for sample in group.samples)
        most = max(most, math.ceil(group_tokens / len(group.ranks)))
    return most
