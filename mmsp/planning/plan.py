"""What a plan is, and what it is made from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    """The size of one sample."""

    tokens: int
    pairs: int  # Query-key pairs in one layer.


@dataclass(frozen=True)
class Group:
    ranks: range
    samples: tuple[int, ...]  # Indices into the step's samples.


Round = tuple[Group, ...]  # Its groups tile the world.
Plan = tuple[Round, ...]
