"""Finds the best blocks for each query. Between blocks with equal scores, the earlier one wins."""

import math

import torch
from torch import Tensor

# Scores are finite and not negative, so they sort as their bits do. This one loses to all.
UNFINISHED = -1.0


def _best(scores: Tensor, numbers: Tensor, count: int) -> Tensor:
    """Returns the `numbers` of each row's `count` best scores, in any order.

    `topk` breaks ties by the shape of its input. So it gets one int64 for each score, with the score's bits in the
    upper half and the negated number in the lower, and never sees a tie.
    """
    sort_keys = (scores.view(torch.int32).long() << 32) - numbers
    best_keys = sort_keys.topk(count, dim=1, sorted=False).values
    return -best_keys & 0xFFFFFFFF


def group_size(blocks: int, count: int) -> int:
    """Returns the power of two at which both rounds of `best_blocks` are about as large."""
    exponent = int(math.log2(blocks / count) / 2)
    return 2 ** max(0, exponent)


def best_blocks(scores: Tensor, count: int, size: int) -> Tensor:
    """Returns each query's `count` best blocks in ascending order, from fp32 scores of [queries, blocks].

    The winners all lie in the `count` groups of `size` blocks with the best maxima, so the rest is read only once.
    `size` must divide the number of blocks.
    """
    numbers = torch.arange(scores.size(1) // size, device=scores.device)
    if size > 1:
        groups = _best(scores.unflatten(1, (-1, size)).amax(2), numbers, count)
        numbers = (groups[..., None] * size + torch.arange(size, device=scores.device)).flatten(1)
        scores = scores.gather(1, numbers)
    return _best(scores, numbers, count).sort(dim=1).values
