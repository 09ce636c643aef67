"""Tiles of a rank's tokens in which each piece follows the few tokens before it, for Qwen4's n-gram embeddings."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from mmsp.attention.linear.halo import Halo
from mmsp.attention.modes.base import Group
from mmsp.distributed.device import to_device
from mmsp.experts.copies import linear_map
from mmsp.sharding.paths import cut_into_tiles, tokens_before
from mmsp_models.layers.mixers import LookbackTile, NgramWindow


class Lookback:
    """Built once for a micro-batch. `ids` are those of all the group's tokens, so none of them has to travel."""

    def __init__(self, group: Group, ids: np.ndarray, window: NgramWindow) -> None:
        by_rank = [
            [[piece for piece, _ in tile] for tile in cut_into_tiles(spans, window.tile)] for spans in group.layout
        ]
        pieces = tuple(tuple(piece for tile in tiles for piece in tile) for tiles in by_rank)
        self._halo, self._device = Halo(replace(group, layout=pieces), window.tokens), group.world.device
        self._tiles, self._ids, width = by_rank[group.place], [], window.tokens + window.ids
        for piece in pieces[group.place]:
            parts = [*tokens_before(group.segments, piece, width), range(piece.start, piece.stop)]
            known = np.concatenate([ids[part.start : part.stop] for part in parts])
            self._ids.append(
                torch.from_numpy(np.pad(known, (width + len(parts[-1]) - len(known), 0), constant_values=-1))
            )
        self._embeddings: dict[Hashable, list[Tensor]] = {}  # On the host, and looked up only once.

    def _return_gradients(self, shape: torch.Size, grad: Tensor) -> Tensor:
        self._halo.return_gradients(grad, tokens_grad := grad.new_zeros(shape))
        return tokens_grad

    def tiles(
        self, layer: Hashable, hidden: Tensor, look_up: Callable[[list[Tensor]], Tensor]
    ) -> tuple[Tensor, list[LookbackTile]]:
        """The halos of all pieces, [pieces, tokens, width], and the tiles."""
        halos = linear_map(hidden, self._halo.fetch, partial(self._return_gradients, hidden.shape))
        if layer not in self._embeddings:
            ids = iter(self._ids)
            self._embeddings[layer] = [look_up(list(islice(ids, len(tile)))) for tile in self._tiles]
        return halos, [
            LookbackTile([piece.stop - piece.start for piece in tile], partial(to_device, rows, self._device))
            for tile, rows in zip(self._tiles, self._embeddings[layer], strict=True)
        ]
