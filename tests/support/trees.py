"""Random forests of segments, and their dense attention mask."""

import numpy as np
import torch
from hypothesis import strategies as st

from mmsp_processors.samples.sample import Segment


def forest(shape):
    """From (length, depth) pairs in depth-first order; a depth is lowered to one that is possible."""
    segments, path, start = [], [], 0
    for length, depth in shape:
        del path[depth:]
        segments.append(Segment(start, start + length, path[-1] if path else None))
        path.append(len(segments) - 1)
        start += length
    return segments


forests = st.lists(st.tuples(st.integers(1, 40), st.integers(0, 3)), min_size=1, max_size=8).map(forest)


def dense_mask(segments):
    mask = np.zeros((segments[-1].stop,) * 2, dtype=bool)
    for segment in segments:
        rows = slice(segment.start, segment.stop)
        mask[rows, rows] = np.tri(len(segment), dtype=bool)
        while segment.parent is not None:
            segment = segments[segment.parent]
            mask[rows, segment.start : segment.stop] = True
    return mask


def places(spans):
    return np.array([place for span in spans for place in range(span.start, span.stop)], dtype=np.int64)


def dense_attention(mask, heads=4, kv_heads=2, size=16):
    """Random q, k, v and output gradient, then the true output and gradients of q, k and v, in fp64."""
    generator = torch.Generator().manual_seed(0)
    q, k, v, grad = (
        torch.randn(len(mask), count, size, generator=generator).bfloat16().double().requires_grad_()
        for count in (heads, kv_heads, kv_heads, heads)
    )
    keys, values = (tensor.repeat_interleave(heads // kv_heads, 1) for tensor in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, keys).mul(size**-0.5).masked_fill(~torch.from_numpy(mask), -torch.inf)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
    return [t.detach() for t in (q, k, v, grad)], [out.detach(), *torch.autograd.grad(out, (q, k, v), grad)]
