"""How many ranks each kind of parallelism takes."""

import math
from typing import NamedTuple

from mmsp.errors import UserError


class ParallelSizes(NamedTuple):
    """Data parallelism takes the ranks that are left. Experts are spread over those of its and the sequence's axes."""

    sequence: int | None = None  # None for `auto`.
    expert: int = 1
    tensor: int = 1
    pipeline: int = 1

    @property
    def per_model(self) -> int:
        """The ranks that compute one copy of the model on the same tokens."""
        return self.tensor * self.pipeline

    @property
    def least_ranks(self) -> int:
        return math.lcm(self.sequence or 1, self.expert) * self.per_model

    def as_keys(self) -> dict[str, int | str]:
        return {f"{name}_parallel_size": size or "auto" for name, size in self._asdict().items()}

    def check_divides(self, ranks: int) -> None:
        for axis in ("sequence", "expert"):
            sizes = {name: size for name in (axis, "tensor", "pipeline") if (size := getattr(self, name) or 1) > 1}
            if ranks % math.prod(sizes.values()):
                named = " times ".join(f"{name}_parallel_size {size}" for name, size in sizes.items())
                raise UserError(f"{named} does not divide the number of ranks, which is {ranks}.")
