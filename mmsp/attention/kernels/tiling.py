"""Cuts blocks of any size into tiles of a few fixed shapes, and a rest.

cuDNN is the fastest attention kernel on Hopper, but builds a plan of about a second for every new shape. So it gets
only these tiles. A tile may have fewer queries than its shape, since padded queries change no other's result. A full
tile never has fewer keys, since padded keys would.
"""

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
    """Lists the tiles' shapes and the costs that choose among them.

    The unit of cost is the time that the fixed-shape kernel takes for one query-key pair, forward and backward.
    """

    full: tuple[tuple[int, int], ...]  # The queries and keys of each full tile.
    causal: tuple[int, ...]  # The side of each causal tile.
    general_cost: float  # The cost of a pair in the general kernel.
    query_cost: float = 0  # The cost of merging one query's result of one call.
    call_cost: float = 0

    def cut(self, block: Block) -> Iterator[TiledBlock]:
        """Yields pieces that cover the block exactly once, at the least cost that the search finds."""
        if block.causal:
            return self._cut_causal(block.queries, block.keys)
        return self._cut_full(block.queries, block.keys)

    def _cut_causal(self, queries: range, keys: range) -> Iterator[TiledBlock]:
        """Takes tiles off the diagonal, each with the full block below it."""
        while queries and keys:
            _, side = _best_causal(self, len(queries))
            if not side:
                yield TiledBlock(Block(queries, keys, causal=True), padded_queries=None)
                return
            yield TiledBlock(Block(queries[:side], keys[:side], causal=True), padded_queries=side)
            yield from self._cut_full(queries[side:], keys[:side])
            queries = queries[side:]
            keys = keys[side:]

    def _cut_full(self, queries: range, keys: range) -> Iterator[TiledBlock]:
        """Takes strips off the front of the keys. A strip holds all queries against one tile's keys."""
        while queries and keys:
            _, shape = _best_full(self, len(queries), len(keys))
            if not shape:
                yield TiledBlock(Block(queries, keys), padded_queries=None)
                return
            tile_queries, tile_keys = shape
            strip_keys = keys[:tile_keys]
            _, tiled_queries = _best_strip(self, len(queries), shape)
            for start in range(0, tiled_queries, tile_queries):
                yield TiledBlock(Block(queries[start : start + tile_queries], strip_keys), padded_queries=tile_queries)
            yield from self._cut_full(queries[tiled_queries:], strip_keys)
            keys = keys[tile_keys:]

    def cost(self, queries: int, pairs: float, general: bool = False) -> float:
        """Returns the cost of one call to the fixed-shape or the `general` kernel. Without pairs there is no call."""
        if not pairs:
            return 0
        pair_cost = self.general_cost if general else 1
        return pairs * pair_cost + queries * self.query_cost + self.call_cost


def _best_strip(tiling: Tiling, queries: int, shape: tuple[int, int]) -> tuple[float, int]:
    """Returns the least cost of all queries against one tile's keys, and how many queries then go into such tiles."""
    tile_queries, tile_keys = shape
    whole_tiles, leftover = divmod(queries, tile_queries)
    tile_cost = tiling.cost(tile_queries, tile_queries * tile_keys)
    # The leftover queries get one more tile with padding, unless it is cheaper to cut them anew.
    if whole_tiles:
        leftover_cost, _ = _best_full(tiling, leftover, tile_keys)
        if leftover_cost <= tile_cost:
            return whole_tiles * tile_cost + leftover_cost, queries - leftover
    return whole_tiles * tile_cost + tile_cost, queries


@lru_cache(maxsize=2**16)
def _best_full(tiling: Tiling, queries: int, keys: int) -> tuple[float, tuple[int, int] | None]:
    """Returns the least cost of a full block, and the tile for its first keys, or None for the general kernel."""
    least_cost = tiling.cost(queries, queries * keys, general=True)
    best_shape = None
    for shape in tiling.full:
        _, tile_keys = shape
        if not queries or tile_keys > keys:
            continue
        # Far from the end a tile simply repeats, which keeps the search short at any length.
        strips = max(1, keys // tile_keys - 2)
        strip_cost, _ = _best_strip(tiling, queries, shape)
        rest_cost, _ = _best_full(tiling, queries, keys - strips * tile_keys)
        cost = strips * strip_cost + rest_cost
        if cost < least_cost:
            least_cost = cost
            best_shape = shape
    return least_cost, best_shape


@lru_cache(maxsize=2**12)
def _best_causal(tiling: Tiling, tokens: int) -> tuple[float, int | None]:
    """Returns the least cost of a causal block, and the side of its first tile, or None for the general kernel."""
    if not tokens:
        return 0, None
    largest = max(tiling.causal)
    if tokens > 2 * largest:
        return 0, largest  # Far from the end the largest tile is taken without a search, so no cost is compared.
    least_cost = tiling.cost(tokens, tokens**2 / 2, general=True)
    best_side = None
    for side in tiling.causal:
        later_tokens = max(0, tokens - side)
        below_cost, _ = _best_full(tiling, later_tokens, side)
        rest_cost, _ = _best_causal(tiling, later_tokens)
        cost = tiling.cost(side, side**2 / 2) + below_cost + rest_cost
        if cost < least_cost:
            least_cost = cost
            best_side = side
    return least_cost, best_side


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
# These are not for speed. With them, a check on short samples reaches the fixed-shape kernel too.
SHORT_TILES = Tiling(full=((128, 128), (256, 256)), causal=(128, 256), general_cost=8)
