"""Sliding windows and selected blocks against dense attention under the mask that defines them."""

from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mmsp.attention.kernels.cpu import CpuKernel
from mmsp.attention.mixers import DecoderMixers
from mmsp.attention.modes import MODES
from mmsp.attention.modes.base import Group
from mmsp.attention.offloading import Stash
from mmsp.attention.sparse.selection import best_blocks
from mmsp.distributed.world import join_world
from mmsp.sharding.blocks import band_blocks
from mmsp_models import sizes
from mmsp_models.sizes import IndexHeads
from support import lockstep
from support.attention import assert_close
from support.ranks import on_ranks
from support.runs import command
from support.trees import dense_attention, dense_mask, forest, places

FORESTS = [forest([(2, 0)]), forest([(5, 0), (61, 0), (2, 0)]), forest([(42, 0), (1, 1), (9, 2), (23, 2), (30, 1)])]
INDEX = IndexHeads(heads=2, head_size=4, budget=8, block=4)


def window_mask(segments, window):
    mask = dense_mask(segments)
    depths = mask.sum(1)
    return mask & (depths[:, None] - depths < window)


def selection_mask(segments, queries, keys):
    mask = np.zeros_like(dense := dense_mask(segments))
    for token, row in enumerate(dense):
        path = np.flatnonzero(row)
        blocks = path[: len(path) // INDEX.block * INDEX.block].reshape(-1, INDEX.block)
        scores = (queries[token] @ keys[blocks].sum(1).T).relu().sum(0)
        kept = scores.argsort(descending=True, stable=True)[: INDEX.budget // INDEX.block]
        mask[token, blocks[kept.numpy()]] = mask[token, path[blocks.size :]] = True
    return mask


def _rank():
    events, sizes._TILE_VALUES["cpu"] = lockstep.record(), 100
    with join_world(60) as world:
        for name, segments, window in product(("zigzag-ring", "ulysses"), FORESTS, (2, 7, 50, None)):
            mode, tokens = MODES[name](), segments[-1].stop
            layout, scored = mode.deal(segments, world.size), np.arange(tokens) % 9 > 6
            rows, generator = places(layout[world.rank]), torch.Generator().manual_seed(1)
            # Small whole numbers, so that many blocks are tied.
            queries, keys = (
                torch.randint(-1, 2, (tokens, *shape), generator=generator).float() for shape in ((2, 4), (4,))
            )
            inputs, wanted = dense_attention(
                window_mask(segments, window) if window else selection_mask(segments, queries, keys)
            )
            q, k, v, grad = (tensor[rows].float().requires_grad_() for tensor in inputs)
            mixers = DecoderMixers(mode, Group(segments, layout, world.ranks, world, CpuKernel()), scored, Stash())
            outs = []
            for layer, scored_only in enumerate((False, True)):
                if window:
                    out = mixers.attention(layer, q, k, v, 0.25, scored_only, window)
                else:
                    tensors = q, k, v, queries[rows], keys[rows]
                    out = mixers.indexed_attention(
                        layer, tensors, 0.25, scored_only, INDEX, lambda blocks: blocks.sum(1)
                    )
                outs.append(out[: len(rows)])
            assert_close([outs[0], *torch.autograd.grad(outs[0], (q, k, v), grad)], [tensor[rows] for tensor in wanted])
            torch.testing.assert_close(outs[1][scored[rows]], outs[0][scored[rows]])
    return events


@pytest.mark.ranks
@pytest.mark.parametrize("sp_size", [2, 5])
def test_windows_and_selections_on_packed_samples_and_trees(sp_size):
    lockstep.replay(on_ranks(sp_size, _rank))


def _sent_for_a_window():
    events, sent = lockstep.record(), []
    with join_world(60) as world:
        for tokens in (64, 640):
            segments, mode, q = forest([(tokens, 0)]), MODES["ring"](), torch.zeros(tokens // 2, 1, 16)
            group = Group(segments, mode.deal(segments, 2), world.ranks, world, CpuKernel())
            events.clear()
            DecoderMixers(mode, group, None, Stash()).attention(0, q, q, q, 1.0, False, window=8)
            sent.append(lockstep.bytes_sent(events))
    return sent


@pytest.mark.ranks
def test_only_the_keys_inside_the_window_travel():
    assert on_ranks(2, _sent_for_a_window) == [[7 * 2 * 16 * 4] * 2, [0, 0]]


@given(st.integers(1, 40), st.integers(0, 30), st.integers(1, 25))
def test_band_blocks_cover_the_band_exactly_once(queries, history, window):
    covered = np.zeros((queries, 3 + history + queries), dtype=int)
    for blocks, triangle in zip(band_blocks(range(queries), 3 + history, 3, window), (np.tril, np.triu), strict=True):
        for rows, keys, causal in blocks:
            ones = np.ones((len(rows), len(keys)), dtype=int)
            assert not causal or len(rows) == len(keys)
            covered[rows.start : rows.stop, keys.start : keys.stop] += triangle(ones) if causal else ones
    behind = 3 + history + np.arange(queries)[:, None] - (keys := np.arange(covered.shape[1]))
    assert (covered == (behind >= 0) & (behind < window) & (keys >= 3)).all()


@settings(deadline=None)
@given(st.integers(1, 5), st.sampled_from([1, 2, 8]), st.integers(0, 9), st.integers(1, 50))
def test_of_equal_blocks_the_earlier_wins_at_any_width(count, size, more, levels):
    scores = torch.randint(levels, (7, (count + more) * size)).float() / 3
    wanted = scores.argsort(dim=1, descending=True, stable=True)[:, :count].sort(dim=1).values
    assert torch.equal(best_blocks(scores, count, size), wanted)


@pytest.mark.ranks
@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("how", ["interpreted", "compiled for sm_89 and sm_90"])
def test_the_triton_kernels(how):
    done = command(
        "-P", Path(__file__).parents[1] / "support/triton_sparse.py", TRITON_INTERPRET=str(int(how == "interpreted"))
    )
    assert f"All {how}." in done.stdout, done.stderr
