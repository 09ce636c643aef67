"""Which part of a whole tensor a rank holds."""

from itertools import accumulate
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
        bounds = ([length * n // self.shares for n in (self.share, self.share + 1)] for length in self.parts)
        starts = accumulate(self.parts, initial=0)
        return [range(start + first, start + stop) for (first, stop), start in zip(bounds, starts, strict=False)]

    def views(self, whole: Tensor) -> list[Tensor]:
        return [whole.narrow(self.dim, own.start, len(own)) for own in self.ranges]

    def take(self, whole: Tensor) -> Tensor:
        return torch.cat(self.views(whole), self.dim)
