"""Kernels and modes against dense attention."""

from itertools import product

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from mmsp.errors import RankFailure
from mmsp.parallel import kernels
from mmsp.parallel.attention import DecoderAttention, WindowAttention
from mmsp.parallel.blocks import own_blocks, remote_blocks, subtree_stops
from mmsp.parallel.blockwise import BlockSet, RowSum, Softmax
from mmsp.parallel.kernel_choice import fastest
from mmsp.parallel.layout import deal
from mmsp.parallel.modes import Scheme
from mmsp.parallel.routes import Setting
from mmsp.parallel.world import join_world
from mmsp.trainer import head
from support import lockstep
from support.ranks import on_ranks
from support.trees import dense_attention, dense_mask, forest, places

FORESTS = [
    forest([(5, 0), (17, 0), (2, 0)]),
    forest([(2, 0)]),
    forest([(150, 0), (9, 1), (3, 2), (4, 2), (70, 1), (1, 1), (33, 0)]),
]
HEADS = [(7, 1), (28, 4), (2, 2)]  # Query heads and key heads.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}
KERNELS = [
    ("CpuKernel", "cpu", torch.float32),
    ("CpuKernel", "cpu", torch.bfloat16),
    pytest.param("EfficientKernel", "cuda", torch.float32, marks=pytest.mark.cuda),
    pytest.param("TorchFlashKernel", "cuda", torch.bfloat16, marks=pytest.mark.cuda),
    pytest.param("TorchFlashKernel", "cuda", torch.float16, marks=pytest.mark.cuda),
    pytest.param("CudnnKernel", "cuda", torch.bfloat16, marks=pytest.mark.cuda),
    pytest.param("FlashAttnKernel", "cuda", torch.bfloat16, marks=pytest.mark.cuda),
]


def make_kernel(name):
    if name == "FlashAttnKernel":
        pytest.importorskip("flash_attn")
    return getattr(kernels, name)()


def assert_close(found, wanted, dtype=torch.float32):
    for ours, true in zip(found, wanted, strict=True):
        assert (ours.cpu().double() - true).norm() <= TOLERANCES[dtype] * true.norm() + 1e-6


@pytest.mark.parametrize(("name", "device", "dtype"), KERNELS)
def test_a_kernel_on_the_blocks_of_one_rank_of_three(name, device, dtype):
    kernel, segments, device = make_kernel(name), FORESTS[2], torch.device(device)
    layout, stops, mask = deal(segments, 3), subtree_stops(segments), dense_mask(segments)
    inputs, wanted = dense_attention(mask, size=64)
    q, k, v, grad = (tensor.to(device, dtype) for tensor in inputs)
    found = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in (q, q, k, v)]
    for runs in layout:
        rows, sets = places(runs), []
        for other in layout:
            needed, blocks = (
                remote_blocks(runs, other, stops)
                if other is not runs
                else ([range(len(rows))], own_blocks(runs, stops))
            )
            sets.append((places(other)[[row for part in needed for row in part]], BlockSet(blocks, kernel, device)))
        softmax = Softmax(q[rows])
        for keys, blocks in sets:
            blocks.forward(q[rows], k[keys], v[keys], 64**-0.5, softmax)
        out, lse = softmax.result()
        found[0][rows] = out.float()
        for keys, blocks in sets:
            sums = RowSum(q[rows]), RowSum(k[keys]), RowSum(v[keys])
            blocks.backward(grad[rows], q[rows], k[keys], v[keys], out, lse, 64**-0.5, sums)
            for total, where, term in zip(found[1:], (rows, keys, keys), sums, strict=True):
                total[where] += term.result()
    assert_close(found, wanted, dtype)


@pytest.mark.parametrize(("name", "device", "dtype"), KERNELS)
def test_windows(name, device, dtype):
    sizes = [64, 16, 4] * 5
    window = np.repeat(range(len(sizes)), sizes)
    inputs, wanted = dense_attention(window[:, None] == window, heads=2, size=80)
    q, k, v, grad = (tensor.to(device, dtype).requires_grad_() for tensor in inputs)
    out = WindowAttention(make_kernel(name))(q, k, v, 80**-0.5, 0, torch.tensor(np.cumsum([0, *sizes])))
    assert_close([out, *torch.autograd.grad(out, (q, k, v), grad)], wanted, dtype)


@pytest.mark.parametrize(("name", "dtype"), [("EfficientKernel", torch.float32), ("TorchFlashKernel", torch.bfloat16)])
def test_cuda_kernels_match_the_signatures_of_this_torch(name, dtype):
    """On tensors with shapes and no values, so it needs no GPU and says nothing about numbers."""
    kernel = make_kernel(name)
    with FakeTensorMode():
        shapes = kernels.Shapes([(5, 9), (7, 3)], False, torch.device("cpu"))
        q, k = torch.empty(12, 4, 64, dtype=dtype), torch.empty(12, 2, 64, dtype=dtype)
        out, lse = kernel.forward(q, k, k, shapes, 1.0)
        found = [out, lse, *kernel.backward(out, q, k, k, out, lse, shapes, 1.0)]
    assert [tensor.shape for tensor in found] == [q.shape, q.shape[:2], q.shape, k.shape, k.shape]


def _mode_rank():
    events = lockstep.record()
    with join_world(60) as world:
        for name, segments, heads in product(("zigzag-ring", "ring", "ulysses", "usp", "llama3"), FORESTS, HEADS):
            scheme = Scheme(name, team_size=2)
            arrangement = scheme.arrange(segments, world.size)
            rows = places(arrangement.layout[world.rank])
            inputs, wanted = dense_attention(dense_mask(segments), *heads)
            q, k, v, grad = (tensor[rows].float().requires_grad_() for tensor in inputs)
            mode = scheme.build(Setting(segments, world, kernels.CpuKernel()), arrangement, range(world.size))
            out = DecoderAttention(mode, len(rows))(q, k, v, 16**-0.5, 0)
            assert_close([out, *torch.autograd.grad(out, (q, k, v), grad)], [tensor[rows] for tensor in wanted])
    return events


@pytest.mark.parametrize("degree", [2, 3, 4, 5, 8])
def test_every_mode_with_any_heads_on_packed_samples_and_trees(degree):
    lockstep.replay(on_ranks(degree, _mode_rank))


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
    monkeypatch.setattr(head, "_LOGITS_PER_CHUNK", 3 * 11)
    torch.manual_seed(0)
    hidden, weight = torch.randn(10, 8, requires_grad=True), torch.randn(11, 8, requires_grad=True)
    targets, grad = torch.randint(11, (10,)), torch.randn(10)
    ours = head.log_probabilities(hidden, weight, targets)
    true = -torch.nn.functional.cross_entropy(hidden @ weight.T, targets, reduction="none")
    assert_close(*([out, *torch.autograd.grad(out, (hidden, weight), grad)] for out in (ours, true)))


def test_the_self_check_drops_kernels_that_are_wrong_or_fail():
    class Unmerged(kernels.CpuKernel):
        """Its backward pass takes each block for the whole of the softmax."""

        def _backward(self, grad, q, out, lse, k, v, causal, scale):
            return super()._backward(grad, q, *self._forward(q, k, v, causal, scale), k, v, causal, scale)

    setting = (4, 2, 16), torch.device("cpu"), torch.float32
    assert type(fastest([Unmerged, kernels.CudnnKernel, kernels.CpuKernel], *setting)) is kernels.CpuKernel
    with pytest.raises(RankFailure):
        fastest([Unmerged], *setting)
