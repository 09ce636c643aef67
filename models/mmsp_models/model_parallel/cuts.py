"""Describes which part of a whole tensor a rank holds."""

import math
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor


class Cut(NamedTuple):
    dim: int
    parts: tuple[int, ...]  # The lengths of matrices that lie side by side along `dim`. Each is divided by itself.
    shares: int  # Where there are fewer shares than ranks, neighbours hold the same one.
    share: int  # The share that this rank holds.

    @property
    def ranges(self) -> list[range]:
        """Returns this rank's indices along `dim`, one range for each part.

        They are what a DTensor's `Shard` gives: where the shares cannot be equal, the last is shorter.
        """
        ranges = []
        for start, stop in pairwise(accumulate(self.parts, initial=0)):
            share_size = math.ceil((stop - start) / self.shares)
            ranges.append(range(start, stop)[self.share * share_size : (self.share + 1) * share_size])
        return ranges

    def take(self, whole: Tensor) -> Tensor:
        """Returns a copy of this rank's share of the tensor."""
        return torch.cat([whole.narrow(self.dim, indices.start, len(indices)) for indices in self.ranges], self.dim)
