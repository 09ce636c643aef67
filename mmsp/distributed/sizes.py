"""Says how many ranks each kind of parallelism takes."""

import math
from typing import NamedTuple

from mmsp.errors import UserError


class ParallelSizes(NamedTuple):
    """Holds the stated sizes. Data parallelism takes the ranks that are left.

    Experts are spread over the ranks of the data and the sequence axes.
    """

    sequence: int | None = None  # None stands for `auto`.
    expert: int = 1
    tensor: int = 1
    pipeline: int = 1

    @property
    def per_model(self) -> int:
        """Returns the number of ranks that compute one copy of the model on the same tokens."""
        return self.tensor * self.pipeline

    @property
    def least_ranks(self) -> int:
        return math.lcm(self.sequence or 1, self.expert) * self.per_model

    def as_keys(self) -> dict[str, int | str]:
        return {f"{name}_parallel_size": size or "auto" for name, size in self._asdict().items()}

    def check_divides(self, ranks: int) -> None:
        """Raises a `UserError` unless that many ranks can be laid out in these sizes."""
        for axis, axis_size in (("sequence", self.sequence or 1), ("expert", self.expert)):
            if ranks % (axis_size * self.per_model) == 0:
                continue
            factors = {axis: axis_size, "tensor": self.tensor, "pipeline": self.pipeline}
            product = " times ".join(f"{name}_parallel_size {size}" for name, size in factors.items() if size > 1)
            raise UserError(f"{product} does not divide the number of ranks, which is {ranks}.")
