"""The best blocks for each query. Of blocks with equal scores, the earlier one wins."""

import math

import torch
from torch import Tensor

# Scores are finite and not negative, so they sort as their bits do. This one loses to all.
UNFINISHED = -1.0


def _best(scores: Tensor, numbers: Tensor, count: int) -> Tensor:
    """`topk` breaks ties by the shape of its input, so here it never sees one."""
    keys = (scores.view(torch.int32).long() << 32) - numbers
    return -keys.topk(count, dim=1, sorted=False).values & 0xFFFFFFFF


def group_size(blocks: int, count: int) -> int:
    """The power of two at which both rounds of `best_blocks` are about as large."""
    return 1 << max(0, int(math.log2(blocks / count) / 2))


def best_blocks(scores: Tensor, count: int, size: int) -> Tensor:
    """[queries, count] in ascending order, from fp32 [queries, blocks]. `size` divides the number of blocks.

    The winners all lie in the `count` groups of `size` blocks with the best maxima, so the rest is read only once.
    """
    numbers = torch.arange(scores.size(1) // size, device=scores.device)
    if size > 1:
        groups = _best(scores.unflatten(1, (-1, size)).amax(2), numbers, count)
        numbers = (groups[..., None] * size + torch.arange(size, device=scores.device)).flatten(1)
        scores = scores.gather(1, numbers)
    return _best(scores, numbers, count).sort(dim=1).values
