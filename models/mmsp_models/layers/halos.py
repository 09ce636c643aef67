"""Lays out several pieces of sequences for one causal convolution. A *halo* holds the few tokens before a piece."""

from collections.abc import Sequence

import torch
from torch import Tensor


def with_halos(halos: Tensor, tokens: Tensor, lengths: Sequence[int]) -> Tensor:
    """Returns the pieces of `tokens` end to end, each after its halo. `halos` is [pieces, halo width, channels]."""
    parts = []
    for halo, piece in zip(halos, tokens.split(list(lengths)), strict=True):
        parts += [halo, piece]
    return torch.cat(parts)


def without_gaps(convolved: Tensor, lengths: Sequence[int], halo_width: int) -> Tensor:
    """Drops the rows between two pieces, which belong to no token, from a convolution of `with_halos`' result."""
    pieces_and_gaps = []
    for length in lengths:
        pieces_and_gaps += [length, halo_width]
    parts = convolved.split(pieces_and_gaps[:-1])
    return torch.cat(parts[::2])
