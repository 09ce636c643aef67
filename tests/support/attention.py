"""Checks of an attention backend against dense attention, on any device."""

import numpy as np
import torch

from mmsp.attention.mixers import TowerAttention
from mmsp.attention.online_softmax import BlockSet
from mmsp.attention.running import RowSum, Softmax
from mmsp.sharding.blocks import local_blocks, remote_blocks, subtree_stops
from mmsp.sharding.layout import deal
from support.trees import dense_attention, dense_mask, forest, places

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}
TREE = forest([(150, 0), (9, 1), (3, 2), (4, 2), (70, 1), (1, 1), (33, 0)])


def assert_close(found, wanted, dtype=torch.float32):
    for ours, true in zip(found, wanted, strict=True):
        assert (ours.cpu().double() - true).norm() <= TOLERANCES[dtype] * true.norm() + 1e-6


def assert_blocks_of_three_ranks(kernel, device, dtype, segments=TREE, size=64):
    layout, stops, mask = deal(segments, 3), subtree_stops(segments), dense_mask(segments)
    inputs, wanted = dense_attention(mask, size=size)
    q, k, v, grad = (tensor.to(device, dtype) for tensor in inputs)
    found = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in (q, q, k, v)]
    for spans in layout:
        rows, sets = places(spans), []
        for other in layout:
            needed, blocks = (
                remote_blocks(spans, other, stops)
                if other is not spans
                else ([range(len(rows))], local_blocks(spans, stops))
            )
            sets.append((places(other)[[row for part in needed for row in part]], BlockSet(blocks, kernel, device)))
        softmax = Softmax(q[rows])
        for keys, blocks in sets:
            blocks.forward(q[rows], k[keys], v[keys], size**-0.5, softmax)
        out, lse = softmax.result()
        found[0][rows] = out.float()
        for keys, blocks in sets:
            sums = RowSum(q[rows]), RowSum(k[keys]), RowSum(v[keys])
            blocks.backward(grad[rows], q[rows], k[keys], v[keys], out, lse, size**-0.5, sums)
            for total, where, term in zip(found[1:], (rows, keys, keys), sums, strict=True):
                total[where] += term.result()
    assert_close(found, wanted, dtype)


def assert_windows(kernel, device, dtype, size):
    sizes = [64, 16, 4] * 5
    window = np.repeat(range(len(sizes)), sizes)
    inputs, wanted = dense_attention(window[:, None] == window, heads=2, size=size)
    q, k, v, grad = (tensor.to(device, dtype).requires_grad_() for tensor in inputs)
    out = TowerAttention(kernel)(0, q, k, v, size**-0.5, torch.tensor(np.cumsum([0, *sizes])))
    assert_close([out, *torch.autograd.grad(out, (q, k, v), grad)], wanted, dtype)
