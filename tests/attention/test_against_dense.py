"""Kernels and modes against dense attention."""

from itertools import product

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.functional import pad

from mmsp.attention.kernels.base import Shapes
from mmsp.attention.kernels.cpu import CpuKernel
from mmsp.attention.kernels.efficient import EfficientKernel
from mmsp.attention.kernels.flash import TorchFlashKernel
from mmsp.attention.mixers import DecoderMixers
from mmsp.attention.modes import MODES
from mmsp.attention.modes.base import Group
from mmsp.attention.offloading import Stash
from mmsp.distributed.world import join_world
from mmsp_models import sizes
from mmsp_models.layers import head
from support import lockstep
from support.attention import TREE, assert_blocks_of_three_ranks, assert_close, assert_windows
from support.ranks import on_ranks
from support.trees import dense_attention, dense_mask, forest, places

FORESTS = [
    forest([(5, 0), (17, 0), (2, 0)]),
    forest([(2, 0)]),
    TREE,
]
HEADS = [(7, 1), (28, 4), (2, 2)]  # Query heads and KV heads.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cpu_kernel(dtype):
    assert_blocks_of_three_ranks(CpuKernel(), torch.device("cpu"), dtype)
    assert_windows(CpuKernel(), torch.device("cpu"), dtype, 80)


@pytest.mark.parametrize(("kind", "dtype"), [(EfficientKernel, torch.float32), (TorchFlashKernel, torch.bfloat16)])
def test_cuda_kernels_match_the_signatures_of_this_torch(kind, dtype):
    """On tensors with shapes and no values, so it needs no GPU and says nothing about numbers."""
    kernel = kind()
    with FakeTensorMode():
        shapes = Shapes([(5, 9), (7, 3)], False, torch.device("cpu"))
        q, k = torch.empty(12, 4, 64, dtype=dtype), torch.empty(12, 2, 64, dtype=dtype)
        out, lse = kernel.forward(q, k, k, shapes, 1.0)
        found = [out, lse, *kernel.backward(out, q, k, k, out, lse, shapes, 1.0)]
    assert [tensor.shape for tensor in found] == [q.shape, q.shape[:2], q.shape, k.shape, k.shape]


def _mode_rank():
    events = lockstep.record()
    with join_world(60) as world:
        for name, segments, heads in product(("zigzag-ring", "ring", "ulysses", "usp", "llama3"), FORESTS, HEADS):
            mode = MODES[name](ulysses_limit=2)
            layout = mode.deal(segments, world.size)
            rows = places(layout[world.rank])
            inputs, wanted = dense_attention(dense_mask(segments), *heads)
            q, k, v, grad = (tensor[rows].float().requires_grad_() for tensor in inputs)
            group = Group(segments, layout, world.ranks, world, CpuKernel())
            filled = (pad(tensor, (0, 0, 0, 0, 0, int(not len(q)))) for tensor in (q, k, v))  # As an empty shard is.
            out = DecoderMixers(mode, group, None, Stash()).attention(0, *filled, 16**-0.5, scored_only=False)[: len(q)]
            assert_close([out, *torch.autograd.grad(out, (q, k, v), grad)], [tensor[rows] for tensor in wanted])
    return events


@pytest.mark.ranks
@pytest.mark.parametrize("sp_size", [2, 3, 4, 5, 8])
def test_every_mode_with_any_heads_on_packed_samples_and_trees(sp_size):
    lockstep.replay(on_ranks(sp_size, _mode_rank))


def test_the_replay_finds_what_would_hang():
    send, receive = (lambda peer, size=4, kind=kind: ("exchange", [(kind, peer, size)]) for kind in ("isend", "irecv"))
    barrier = ("barrier", "0", (0, 1), ())
    lockstep.replay([[send(1), barrier], [receive(0), barrier]])
    for broken in (
        [[send(1), receive(1)], [send(0), receive(0)]],
        [[send(1), barrier], [barrier, receive(0)]],
        [[send(1, 4)], [receive(0, 8)]],
        [[barrier], []],
    ):
        with pytest.raises(AssertionError):
            lockstep.replay(broken)


def test_log_probabilities_in_chunks(monkeypatch):
    monkeypatch.setattr(sizes, "_LOGITS_PER_CHUNK", 3 * 11)
    monkeypatch.setattr(head, "_BACKWARD_COLUMNS", 4)
    torch.manual_seed(0)
    hidden, weight = torch.randn(10, 8, requires_grad=True), torch.randn(11, 8, requires_grad=True)
    targets, grad = torch.randint(11, (10,)), torch.randn(10)
    ours = head.log_probabilities(hidden, weight, targets)
    true = -torch.nn.functional.cross_entropy(hidden @ weight.T, targets, reduction="none")
    assert_close(*([out, *torch.autograd.grad(out, (hidden, weight), grad)] for out in (ours, true)))


def test_the_gradient_of_a_nearly_certain_target_keeps_its_precision():
    torch.manual_seed(0)
    weight = torch.eye(8).add(0.1 * torch.randn(8, 8))
    hidden, targets = (12 * weight + 20 * weight.sum(0) / 8).requires_grad_(), torch.arange(8)
    (ours,) = torch.autograd.grad(head.log_probabilities(hidden, weight, targets).sum(), hidden)
    true, stock = (
        torch.autograd.grad(
            -torch.nn.functional.cross_entropy((hidden @ weight.T).to(dtype), targets, reduction="sum"), hidden
        )[0]
        for dtype in (torch.float64, torch.float32)
    )
    assert (ours - true).norm() <= 2 * (stock - true).norm()
