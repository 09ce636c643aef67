"""Cuts a rank's tokens into tiles, and fetches the few tokens before each piece, for Qwen4's n-gram embeddings."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mmsp.attention.linear.halo import Halo
from mmsp.attention.modes.base import Group
from mmsp.distributed.device import to_device
from mmsp.experts.copies import linear_map
from mmsp.sharding.layout import Span
from mmsp.sharding.paths import cut_into_tiles, piece_layout, tokens_before
from mmsp_models.layers.mixers import LookbackTile, NgramWindow


def _ids_with_history(group: Group, ids: np.ndarray, piece: Span, width: int) -> Tensor:
    """Returns the `width` ids before a piece and then the piece's own. Ids before the start of a sample are -1."""
    parts = [*tokens_before(group.segments, piece, width), piece.places]
    known = np.concatenate([ids[part.start : part.stop] for part in parts])
    missing = width + piece.length - len(known)
    return torch.from_numpy(np.pad(known, (missing, 0), constant_values=-1))


class Lookback:
    """Serves all n-gram layers in one micro-batch. `ids` are those of all the group's tokens, so none has to travel."""

    def __init__(self, group: Group, ids: np.ndarray, window: NgramWindow) -> None:
        self._device = group.world.device
        self._halo = Halo(replace(group, layout=piece_layout(group.layout, window.tile)), window.tokens)
        # Both lists hold, for each tile, an entry for each of its pieces.
        self._lengths: list[list[int]] = []
        self._ids: list[list[Tensor]] = []
        for tile in cut_into_tiles(group.spans, window.tile):
            self._lengths.append([piece.length for piece, _ in tile])
            self._ids.append([_ids_with_history(group, ids, piece, window.tokens + window.ids) for piece, _ in tile])
        self._embeddings: dict[Hashable, list[Tensor]] = {}  # Each layer's are on the host, and looked up only once.

    def _return_gradients(self, shape: torch.Size, halo_grad: Tensor) -> Tensor:
        tokens_grad = halo_grad.new_zeros(shape)
        self._halo.return_gradients(halo_grad, tokens_grad)
        return tokens_grad

    def tiles(
        self, layer: Hashable, hidden: Tensor, look_up: Callable[[list[Tensor]], Tensor]
    ) -> tuple[Tensor, list[LookbackTile]]:
        """Returns the halos of all pieces as [pieces, halo tokens, hidden], and the tiles."""
        halos = linear_map(hidden, self._halo.fetch, partial(self._return_gradients, hidden.shape))
        if layer not in self._embeddings:
            self._embeddings[layer] = [look_up(tile_ids) for tile_ids in self._ids]
        tiles = []
        for lengths, embeddings in zip(self._lengths, self._embeddings[layer], strict=True):
            tiles.append(LookbackTile(lengths, embeddings=partial(to_device, embeddings, self._device)))
        return halos, tiles
