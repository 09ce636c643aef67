"""Each `sequence_parallel_mode`: how it deals tokens to a group, and what then computes attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mmsp.attention.mixers import Mode
from mmsp.attention.modes.llama3 import Gather
from mmsp.attention.modes.ring import Ring
from mmsp.attention.modes.ring_flash_attn import LibraryRing, deal_equal
from mmsp.attention.modes.routes import Setting
from mmsp.attention.modes.ulysses import Ulysses
from mmsp.sharding.layout import Layout, Segment, count_tokens, deal, divide


@dataclass(frozen=True)
class Arrangement:
    layout: Layout
    ring: Layout  # The runs of each team of consecutive ranks that trade heads. With teams of one it is `layout`.

    @property
    def team_size(self) -> int:
        return len(self.layout) // len(self.ring)


@dataclass(frozen=True)
class Scheme:
    name: str
    team_size: int = 1  # For `usp`.
    token_cost: float = 0.0
    max_tokens: float = math.inf

    def team(self, sp_size: int) -> int:
        """How many consecutive ranks of a group trade heads."""
        return {"ulysses": sp_size, "usp": math.gcd(sp_size, self.team_size)}.get(self.name, 1)

    def arrange(self, segments: Sequence[Segment], sp_size: int) -> Arrangement:
        team = self.team(sp_size)
        if self.name == "ring-flash-attn":
            ring = deal_equal(segments, sp_size)
        else:
            limit = team * self.max_tokens
            ring = deal(segments, sp_size // team, zigzag=self.name != "ring", token_cost=self.token_cost, limit=limit)
        return Arrangement(tuple(part for spans in ring for part in divide(spans, team)), ring)

    def build(self, setting: Setting, arrangement: Arrangement, ranks: range, subgroup: Any = None) -> Mode:
        """`subgroup` is the process group of `ranks`, which only `ring-flash-attn` needs."""
        world, place, team = setting.world, ranks.index(setting.world.rank), arrangement.team_size
        if self.name == "ring-flash-attn" and len(ranks) > 1 and setting.segments:
            return LibraryRing(setting.segments, len(ranks), place, subgroup, world.device)
        inner = (Gather if self.name == "llama3" else Ring)(setting, arrangement.ring, ranks[place % team :: team])
        if team == 1:
            return inner
        members = slice(place - place % team, place - place % team + team)
        return Ulysses(inner, ranks[members], [count_tokens(spans) for spans in arrangement.layout[members]], world)
