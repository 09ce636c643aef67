"""Cutting blocks into cuDNN's fixed shapes."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmsp.attention.kernels.tiling import SHORT_TILES, TILES
from mmsp.sharding.blocks import Block, local_blocks, remote_blocks
from mmsp.sharding.layout import deal
from mmsp_processors.samples.sample import Segment

SIZES = st.integers(1, 600) | st.integers(1, 40_000) | st.integers(1, 300_000)


def overlap(first, second):
    return max(first.start, second.start) < min(first.stop, second.stop)


@settings(deadline=None, max_examples=150)
@given(SIZES, SIZES, st.booleans())
def test_pieces_cover_a_block_once_and_tiles_have_fixed_shapes(queries, keys, causal):
    block = Block(range(7, 7 + queries), range(3, 3 + (queries if causal else keys)), causal)
    pieces = list(TILES.cut(block))
    assert sum(piece.block.pairs for piece in pieces) == block.pairs
    for (rows, columns, is_causal), padded in pieces:
        assert rows[0] in block.queries and rows[-1] in block.queries
        assert columns[0] in block.keys and columns[-1] in block.keys
        if is_causal:
            assert causal and len(rows) == len(columns) and rows.start - 7 == columns.start - 3
        elif causal:
            assert columns.stop - 3 <= rows.start - 7
        if padded:
            assert len(rows) <= padded and (
                padded in TILES.causal if is_causal else (padded, len(columns)) in TILES.full
            )
    for (first, _), (second, _) in combinations(pieces, 2):
        assert not (overlap(first.queries, second.queries) and overlap(first.keys, second.keys))


def test_there_are_16_shapes_and_none_has_the_key_count_that_cudnn_gets_wrong():
    assert len(TILES.full) + len(TILES.causal) <= 16
    for tiling in (TILES, SHORT_TILES):
        assert all(size % 128 == 0 for size in (*np.ravel(tiling.full), *tiling.causal))


@pytest.mark.parametrize("ranks", [1, 2, 8])
@pytest.mark.parametrize("shortest", [2**15, 2**16, 2**17, 2**18])
def test_tiles_get_nine_tenths_of_long_samples(shortest, ranks):
    tiled = total = 0
    for length in np.linspace(shortest, 2 * shortest, 23, dtype=int).tolist():
        layout = deal([Segment(0, length)], ranks)
        mine = layout[ranks // 2]
        blocks = local_blocks(mine, [length])
        blocks += [block for other in layout if other is not mine for block in remote_blocks(mine, other, [length])[1]]
        tiled += sum(piece.pairs for block in blocks for piece, padded in TILES.cut(block) if padded)
        total += sum(block.pairs for block in blocks)
    assert tiled >= 0.9 * total


def test_short_blocks_stay_whole():
    for block in (Block(range(1000), range(1000), causal=True), Block(range(30), range(100_000))):
        assert list(TILES.cut(block)) == [(block, None)]
