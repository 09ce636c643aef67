"""Linear attention across ranks, against transformers' recurrence on each whole path through the tree."""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import conv1d, pad, silu
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from mmsp.attention.mixers import DecoderMixers
from mmsp.attention.modes import MODES
from mmsp.attention.modes.base import Group
from mmsp.attention.offloading import Stash
from mmsp.distributed.world import join_world
from mmsp.sharding.layout import deal
from mmsp.sharding.paths import cut_into_tiles, halo_routes
from mmsp_models import sizes
from mmsp_models.layers.convolution import convolve
from mmsp_models.layers.recomputing import recomputed
from support import lockstep
from support.attention import assert_close
from support.ranks import on_ranks
from support.runs import command
from support.trees import dense_mask, forest, forests, places

FLA = Path(__file__).parents[2] / "build/fla-core-0.6"
HEADS = sizes.DeltaHeads(key_heads=2, value_heads=4, key_size=8, value_size=6, convolution_width=4)
FORESTS = [
    [(150, 0)],
    [(5, 0)],  # Spans of 0, 1 and 2 tokens, whose halo comes from several ranks.
    [(70, 0), (1, 1), (2, 2), (9, 2), (66, 1), (1, 0), (2, 0), (1, 1), (1, 1), (33, 0)],
    [(3, 0), *[(2, 1)] * 40],
]


def stock(segments):
    """Random inputs and an output gradient, and then the true output and gradients."""
    torch.manual_seed(0)
    mask = torch.from_numpy(dense_mask(segments))
    qkv, weight = torch.randn(len(mask), HEADS.qkv_width), torch.randn(HEADS.qkv_width, 1, 4) / 2
    inputs = [t.requires_grad_() for t in (qkv, -torch.rand(len(mask), 4) / 50, torch.rand(len(mask), 4), weight)]
    parts = []
    for segment in segments:
        x, g, beta = (tensor[mask[segment.stop - 1]][None] for tensor in inputs[:3])
        mixed = silu(conv1d(pad(x.mT, (3, 0)), weight, groups=len(weight))).mT
        q, k, v = (t.unflatten(2, (-1, n)) for t, n in zip(mixed.split([16, 16, 24], 2), (8, 8, 6), strict=True))
        out, _ = torch_recurrent_gated_delta_rule(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True)
        parts.append(out[0, -len(segment) :])
    grad = torch.randn_like(out := torch.cat(parts))
    return inputs, grad, [out.detach(), *torch.autograd.grad(out, inputs, grad)]


def run(mode, segments, world, tensors, grad):
    group = Group(segments, mode.deal(segments, world.size), world.ranks, world, None)
    mixers, rows = DecoderMixers(mode, group, None, Stash()), places(group.layout[world.rank])
    own = [t.detach()[rows] if len(rows) else t.detach()[:1] for t in tensors[:3]]
    leaves = [tensor.requires_grad_() for tensor in (*own, tensors[3].detach())]
    out = recomputed(mixers.delta_rule, 0, HEADS, lambda *given: convolve(*given, fused=False), *leaves)[: len(rows)]
    *by_token, weight_grad = torch.autograd.grad(out, leaves, grad[rows])
    return rows, [out, *(tensor[: len(rows)] for tensor in by_token)], weight_grad


def _rank():
    events = lockstep.record()
    with join_world(60) as world:
        for number, segments in enumerate(map(forest, FORESTS)):
            inputs, grad, wanted = stock(segments)
            # Each forest meets each mode and each tile size, and over the forests each mode meets each size.
            for place, name in enumerate(("zigzag-ring", "ring", "usp")):
                tile = (2, 47, 1000)[(number + place) % 3]
                sizes._TILE_VALUES["cpu"] = tile * 4 * HEADS.qkv_width
                rows, found, weight_grad = run(MODES[name](2), segments, world, inputs, grad)
                assert_close(found, [tensor[rows] for tensor in wanted[:4]])
                assert_close([world.sum_over_ranks(weight_grad)], wanted[4:])
    return events


@pytest.mark.ranks
@pytest.mark.parametrize("sp_size", [1, 3, 6])
def test_any_layout_in_tiles_of_any_size(sp_size):
    lockstep.replay(on_ranks(sp_size, _rank))


def _bytes_sent(lengths):
    sent = []
    with join_world(60) as world:
        events = lockstep.record()
        for length in lengths:
            tensors = [torch.randn(length, HEADS.qkv_width), -torch.rand(length, 4), torch.rand(length, 4)]
            tensors.append(torch.randn(HEADS.qkv_width, 1, 4))
            run(MODES["zigzag-ring"](), forest([(length, 0)]), world, tensors, torch.randn(length, 4, 6))
            sent.append(lockstep.bytes_sent(events) - sum(sent))
    return sent


@pytest.mark.ranks
def test_a_span_sends_one_state_and_three_tokens_each_way_whatever_the_length():
    one_way = 4 * (HEADS.state_values + 3 * HEADS.qkv_width)
    assert on_ranks(3, _bytes_sent, (60, 6000)) == [[2 * one_way] * 2, [4 * one_way] * 2, [2 * one_way] * 2]


@pytest.mark.ranks
@pytest.mark.skipif(not (FLA.is_dir() and find_spec("triton")), reason="needs Triton, and what `make test` installs")
def test_the_real_kernels_of_flash_linear_attention_in_the_interpreter():
    path = os.pathsep.join([str(FLA), os.environ.get("PYTHONPATH", "")])
    done = command("-P", Path(__file__).parents[1] / "support/fla_interpreted.py", PYTHONPATH=path)
    assert "The self-check passed." in done.stdout, done.stderr


@settings(deadline=None)
@given(forests, st.integers(1, 9), st.integers(1, 50))
def test_a_halo_holds_the_tokens_before_its_piece(segments, sp_size, tile):
    tiles = [cut_into_tiles(spans, tile) for spans in deal(segments, sp_size)]
    assert all(sum(piece.stop - piece.start for piece, _ in each) <= tile for own in tiles for each in own)
    layout, mask = tuple(tuple(piece for each in own for piece, _ in each) for own in tiles), dense_mask(segments)
    halos = [[None] * (3 * len(pieces)) for pieces in layout]
    for (giver, taker), pairs in halo_routes(segments, layout, 3).items():
        for row, slot in pairs:
            halos[taker][slot] = places(layout[giver])[row]
    for halo, pieces in zip(halos, layout, strict=True):
        assert halo == [at for piece in pieces for at in [None, None, None, *mask[piece.start].nonzero()[0]][-4:-1]]
