"""What a plan is, and what it is made from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Workload(NamedTuple):
    """The size of one sample."""

    tokens: int
    pairs: int  # Query-key pairs in one layer.
    scored: int = 0  # Tokens that reach the head.
    media: int = 0  # Tokens that come from the tower,
    media_pairs: int = 0  # and pairs of them within a frame pair.


@dataclass(frozen=True)
class Cluster:
    ranks: int
    node_size: int

    def of_one_part(self, tp_size: int, pp_size: int) -> "Cluster":
        """The ranks that hold the same part of the model. A plan deals samples to these."""
        ranks = self.ranks // (tp_size * pp_size)
        return Cluster(ranks, max(1, min(ranks, self.node_size // tp_size)))


@dataclass(frozen=True)
class Assignment:
    ranks: range
    samples: tuple[int, ...]  # Indices into the step's samples.


MicroBatch = tuple[Assignment, ...]  # Its groups tile the world.
Plan = tuple[MicroBatch, ...]


def tile(groups: list[Assignment], ranks: int) -> MicroBatch:
    """With an empty group for each rank that is in none."""
    busy = {rank for group in groups for rank in group.ranks}
    idle = [Assignment(range(rank, rank + 1), ()) for rank in range(ranks) if rank not in busy]
    return tuple(sorted(groups + idle, key=lambda group: group.ranks.start))


def tokens_per_rank(groups: MicroBatch, tokens: Sequence[int]) -> int:
    """In the fullest group, if its ranks hold as many each. `tokens` are those of the step's samples."""
    return max(-(-sum(tokens[number] for number in group.samples) // len(group.ranks)) for group in groups)
