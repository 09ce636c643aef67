"""Which part of a whole tensor a rank holds."""

import math
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor


class Cut(NamedTuple):
    dim: int
    parts: tuple[int, ...]  # The lengths of matrices that lie side by side there. Each is divided by itself.
    shares: int  # Where there are fewer than ranks, neighbours hold the same one.
    share: int

    @property
    def ranges(self) -> list[range]:
        """As a DTensor's `Shard` divides each part: where the shares cannot be equal, the last is shorter."""
        parts = [range(*bounds) for bounds in pairwise(accumulate(self.parts, initial=0))]
        sizes = [math.ceil(length / self.shares) for length in self.parts]
        return [part[self.share * size :][:size] for part, size in zip(parts, sizes, strict=True)]

    def take(self, whole: Tensor) -> Tensor:
        return torch.cat([whole.narrow(self.dim, own.start, len(own)) for own in self.ranges], self.dim)
