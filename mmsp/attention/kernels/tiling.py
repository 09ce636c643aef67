"""Cuts blocks of any size into tiles of a few fixed shapes, and a rest. Pure Python.

cuDNN is the fastest attention kernel on Hopper, but builds a plan of about a second for every new shape. So it gets
only these tiles. A tile may have fewer queries than its shape, since padded queries change no other's result. A full
tile never has fewer keys, since padded keys would.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from mmsp.sharding.blocks import Block


class TiledBlock(NamedTuple):
    block: Block
    padded_queries: int | None  # The queries of the tile's shape. None is the rest, for the general kernel.


@dataclass(frozen=True, eq=False)
class Tiling:
    """Costs are in the time that the fixed-shape kernel takes for one query-key pair, forward and backward."""

    full: tuple[tuple[int, int], ...]  # Queries and keys.
    causal: tuple[int, ...]
    general_cost: float  # Of a pair in the general kernel.
    query_cost: float = 0  # Of merging one query's result of one call.
    call_cost: float = 0

    def cut(self, block: Block) -> Iterator[TiledBlock]:
        """The pieces cover the block exactly once, at the least cost that the search finds."""
        queries, keys = block.queries, block.keys
        if block.causal:
            while len(queries) and (size := _causal(self, len(queries))[1]):
                yield TiledBlock(Block(queries[:size], keys[:size], causal=True), size)
                yield from self.cut(Block(queries[size:], keys[:size]))
                queries, keys = queries[size:], keys[size:]
        else:
            while len(queries) and (shape := _full(self, len(queries), len(keys))[1]):
                tiled = _strip(self, len(queries), shape)[1]
                for start in range(0, tiled, shape[0]):
                    yield TiledBlock(Block(queries[start : start + shape[0]], keys[: shape[1]]), shape[0])
                yield from self.cut(Block(queries[tiled:], keys[: shape[1]]))
                keys = keys[shape[1] :]
        if queries and keys:
            yield TiledBlock(Block(queries, keys, block.causal), None)

    def cost(self, queries: int, pairs: float, general: bool = False) -> float:
        """Of one call."""
        return pairs and pairs * (self.general_cost if general else 1) + queries * self.query_cost + self.call_cost


def _strip(tiling: Tiling, queries: int, shape: tuple[int, int]) -> tuple[float, int]:
    """The cost of all queries against one tile's keys, and how many of the queries then go into tiles."""
    whole, left = divmod(queries, shape[0])
    tile = tiling.cost(shape[0], shape[0] * shape[1])
    rest = _full(tiling, left, shape[1])[0] if whole else math.inf
    return whole * tile + min(tile, rest), queries if tile < rest else queries - left


@lru_cache(maxsize=2**16)
def _full(tiling: Tiling, queries: int, keys: int) -> tuple[float, tuple[int, int] | None]:
    """The least cost of a full block, and the tile for its first keys, if any."""
    options: list[tuple[float, tuple[int, int] | None]] = [(tiling.cost(queries, queries * keys, general=True), None)]
    for shape in tiling.full:
        if queries and shape[1] <= keys:
            # Far from the end a tile simply repeats, which keeps the search short at any length.
            count = max(1, keys // shape[1] - 2)
            cost = count * _strip(tiling, queries, shape)[0] + _full(tiling, queries, keys - count * shape[1])[0]
            options.append((cost, shape))
    return min(options, key=lambda option: option[0])


@lru_cache(maxsize=2**12)
def _causal(tiling: Tiling, tokens: int) -> tuple[float, int | None]:
    """The least cost of a causal block, and the tile for its first tokens, if any."""
    options: list[tuple[float, int | None]] = [(tiling.cost(tokens, tokens**2 / 2, general=True), None)]
    largest = max(tiling.causal)
    if tokens > 2 * largest:
        return 0, largest
    for size in tiling.causal if tokens else ():
        left = max(0, tokens - size)
        options.append((tiling.cost(size, size**2 / 2) + _full(tiling, left, size)[0] + _causal(tiling, left)[0], size))
    return min(options, key=lambda option: option[0])


# An H100's published speeds: FlashAttention 2 takes 1.5 times as long as cuDNN, merging a query costs as much as 540
# keys, and a call about 30 microseconds. The shapes come from a search for the least cost over samples of 32k tokens
# and more on up to 8 ranks. They lie close together from 2048 keys up, so that one tile covers most of a ring's block.
TILES = Tiling(
    full=(
        *((2304, 2048), (2560, 2304), (2560, 2560), (3072, 2816), (3584, 3328), (4096, 3840)),
        *((4864, 4352), (5120, 5120), (6144, 5632), (6656, 6656), (7680, 12288), (16384, 32768)),
    ),
    causal=(4608, 5120, 6144, 32768),
    general_cost=1.5,
    query_cost=540,
    call_cost=3e5,
)
# Not for speed: with these, a check on short samples reaches the fixed-shape kernel too.
SHORT_TILES = Tiling(full=((128, 128), (256, 256)), causal=(128, 256), general_cost=8)
