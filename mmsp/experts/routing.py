"""Cuts a rank's tokens into the tiles that go to the experts, for one micro-batch."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor

from mmsp.distributed.world import World
from mmsp.experts.counting import RouterCounts
from mmsp.experts.dispatch import TileDispatch


@dataclass(frozen=True)
class Routing:
    counts: RouterCounts | None = None
    group: Any = None  # The ranks that the experts are spread over, if they are.
    # The most tokens, and the most scored tokens, that any rank holds.
    most_tokens: int = 0
    most_scored: int = 0

    @classmethod
    def agreed(cls, counts: RouterCounts | None, world: World, tokens: int, scored: int) -> "Routing":
        """Returns the routing once the ranks know the fullest one's token counts. All ranks of a stage must call it."""
        if world.expert_mesh is None:
            return cls(counts)
        most_tokens = int(world.of_stage.max_over_ranks(tokens))
        most_scored = int(world.of_stage.max_over_ranks(scored))
        return cls.known(counts, world, most_tokens, most_scored)

    @classmethod
    def known(cls, counts: RouterCounts | None, world: World, most_tokens: int, most_scored: int) -> "Routing":
        """Returns the routing where each rank already knows the fullest one's token counts."""
        if world.expert_mesh is None:
            return cls(counts)
        return cls(counts, world.expert_mesh.get_group("expert"), most_tokens, most_scored)

    def tiles(self, layer: int, tokens: int, size: float, scored_rows: Tensor | None) -> list[TileDispatch]:
        """Cuts `tokens` into tiles of at most `size`. They are all the rank's, or else its `scored_rows`.

        A tile is a collective, so ranks with fewer tokens run as many tiles, and shorter or empty ones.
        """
        has_all_tokens = scored_rows is None
        most = max(tokens, self.most_tokens if has_all_tokens else self.most_scored)
        tile_count = max(1, math.ceil(most / size))
        boundaries = [tokens * tile // tile_count for tile in range(tile_count + 1)]
        tiles = []
        for start, stop in pairwise(boundaries):
            count = partial(self.counts.add, layer, slice(start, stop)) if self.counts and has_all_tokens else None
            tiles.append(TileDispatch(stop - start, self.group, count))
        return tiles
