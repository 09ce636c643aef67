"""Defines the ranks that hold the same tokens under tensor parallelism, as the layers see them.

A tensor that all of them hold alike has, on each, only a term of its gradient. So the gradient of `sum` is a sum too,
and the gradients of weights that all hold are added up over the ranks, as everywhere else.
"""

from torch import Tensor


class TensorGroup:
    """Stands for a rank that is alone. The trainer gives a subclass where there are several."""

    place = 0  # This rank's index in the group.
    size = 1

    def sum(self, term: Tensor) -> Tensor:
        """Returns the sum of all ranks' terms."""
        return term

    def gather(self, local: Tensor) -> Tensor:
        """Returns all ranks' tensors as [ranks, ...], without a gradient."""
        return local[None]

    def join_columns(self, local: Tensor, columns: int) -> Tensor:
        """Returns the matrix of that many columns, of which each rank has its share, without a gradient."""
        return local
