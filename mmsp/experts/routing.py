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
        """All ranks of a stage call it."""
        if world.expert_mesh is None:
            return cls(counts)
        most = (int(world.of_stage.max_over_ranks(count)) for count in (tokens, scored))
        return cls(counts, world.expert_mesh.get_group("expert"), *most)

    def tiles(self, layer: int, tokens: int, size: float, scored_rows: Tensor | None) -> list[TileDispatch]:
        """A tile is a collective, so ranks with fewer tokens run as many tiles, and shorter or empty ones."""
        most = max(tokens, self.most_tokens if scored_rows is None else self.most_scored)
        number = max(1, math.ceil(most / size))
        rows = [slice(*pair) for pair in pairwise(tokens * place // number for place in range(number + 1))]
        counts = self.counts if scored_rows is None else None
        return [
            TileDispatch(r.stop - r.start, self.group, partial(counts.add, layer, r) if counts else None) for r in rows
        ]
