"""The collectives of tensor parallelism. All ranks of a group hold the same tokens, and make the same calls."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mmsp_models.layers.peers import Peers


def _added_up(term: Tensor, group: Any) -> Tensor:
    """Into a copy, since the term may be kept for recomputing."""
    dist.all_reduce(total := term.clone(memory_format=torch.contiguous_format), group=group)
    return total


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _added_up(term, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _added_up(grad, ctx.group), None


class TensorGroup(Peers):
    def __init__(self, group: Any) -> None:
        self._group, self.place, self.size = group, group.rank(), group.size()

    def sum(self, term: Tensor) -> Tensor:
        return _Sum.apply(term, self._group) if term.numel() else term

    def gather(self, own: Tensor) -> Tensor:
        parts = own.new_empty(self.size, *own.shape)
        if own.numel():
            dist.all_gather(list(parts), own.detach().contiguous(), self._group)
        return parts
