"""Layouts and blocks, which are pure functions."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmsp.sharding.blocks import into_batches, local_blocks, only_queries, remote_blocks, subtree_stops
from mmsp.sharding.layout import attention_pairs, count_tokens, deal
from support.trees import dense_mask, forest, forests, places

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)


@seeded
@given(forests, st.integers(1, 7), st.booleans(), st.sampled_from([0, 1000]))
def test_blocks_cover_the_dense_mask_exactly_once(segments, sp_size, zigzag, token_cost):
    layout, stops = deal(segments, sp_size, zigzag=zigzag, token_cost=token_cost), subtree_stops(segments)
    mask = dense_mask(segments)
    assert sorted(np.concatenate([places(spans) for spans in layout])) == list(range(len(mask)))
    assert sum(attention_pairs(segments)) == mask.sum()
    covered = np.zeros(mask.shape, dtype=int)
    for rank, spans in enumerate(layout):
        for other, other_runs in enumerate(layout):
            keys = places(other_runs)
            if other == rank:
                blocks = local_blocks(spans, stops)
            else:
                needed, blocks = remote_blocks(spans, other_runs, stops)
                keys = keys[[row for rows in needed for row in rows]]
                assert mask[np.ix_(places(spans), keys)].any(0).all(), "a key travels for nothing"
            for batch in into_batches(blocks):
                rows = [row for block in batch for row in block.queries]
                assert len(rows) == len(set(rows))
                for block in batch:
                    assert block.queries and block.keys and block.causal == batch[0].causal
                    cells = np.ix_(places(spans)[block.queries], keys[block.keys])
                    covered[cells] += np.tri(len(block.queries), dtype=int) if block.causal else 1
    assert (covered == mask).all()


@seeded
@given(forests, st.integers(1, 7))
def test_no_rank_holds_more_than_its_limit(segments, sp_size):
    limit = math.ceil(segments[-1].stop / sp_size)
    assert max(map(count_tokens, deal(segments, sp_size, limit=limit))) <= limit


def test_a_short_sample_beside_a_long_one_stays_whole():
    layout = deal(forest([(10_000, 0), (20, 0)]), 4)
    assert [span[1:] for spans in layout for span in spans if span.segment == 1] == [(10_000, 10_020)]


@pytest.mark.parametrize("copies", [1, 30])
def test_launches_do_not_grow_with_packed_samples(copies):
    segments = forest(([(5000, 0), (40, 1), (30, 1)] + [(7, 0)] * 20) * copies)
    layout, stops = deal(segments, 4), subtree_stops(segments)
    assert len(into_batches(local_blocks(layout[1], stops))) <= 2
    assert len(into_batches(remote_blocks(layout[1], layout[0], stops)[1])) <= 3


@seeded
@given(forests, st.data(), st.sampled_from([1, 3, 1000]))
def test_narrowed_blocks_still_cover_the_wanted_queries(segments, data, longest_gap):
    mask = dense_mask(segments)
    rows = sorted(data.draw(st.sets(st.integers(0, len(mask) - 1))))
    covered = np.zeros(mask.shape, dtype=int)
    for block in only_queries(local_blocks(deal(segments, 1)[0], subtree_stops(segments)), rows, longest_gap):
        covered[np.ix_(block.queries, block.keys)] += np.tri(len(block.queries), dtype=int) if block.causal else 1
    assert (covered[rows] == mask[rows]).all() and (covered <= mask).all()
    assert longest_gap > 1 or covered.sum() == mask[rows].sum()
