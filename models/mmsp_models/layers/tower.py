"""Runs a stock vision tower over chunks of frames in one call, so that an engine sees one module called once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmsp_models.layers.operators import rotate
from mmsp_models.layers.recomputing import recomputed, same_dropout
from mmsp_models.sizes import SaveLevel

Move = Callable[[Tensor], Tensor]  # From the host to the tower's device.
Grid = tuple[int, int, int]  # Frame pairs, and each one's rows and columns of patches.


class FrameChunk(NamedTuple):
    pixels: Callable[[], Tensor]  # [patches, values], made only when the chunk runs.
    grids: Sequence[Grid]
    move: Move  # For the indices that go with them.


class TowerBlock(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.norm1, self.norm2, self.attn, self.mlp = stock.norm1, stock.norm2, stock.attn, stock.mlp
        self.rotate = rotate

    def forward(
        self, hidden: Tensor, *, cu_seqlens: Tensor, position_embeddings: Any, attend: Any, kept: SaveLevel, **_: Any
    ) -> Tensor:
        """`cu_seqlens` are the bounds of the windows, on the host."""
        cos, sin = position_embeddings
        run = partial(self._run, partial(attend, bounds=cu_seqlens), cos, sin)
        return recomputed(run, hidden) if kept < SaveLevel.ALL and torch.is_grad_enabled() else run(hidden)

    def _run(self, attend: Any, cos: Tensor, sin: Tensor, hidden: Tensor) -> Tensor:
        attention = self.attn
        q, k, v = attention.qkv(self.norm1(hidden)).unflatten(1, (3, attention.num_heads, -1)).unbind(1)
        q, k = (self.rotate(tensor, cos.float(), sin.float()) for tensor in (q, k))
        hidden = hidden + attention.proj(attend(self, q, k, v, attention.scaling).flatten(1))
        return hidden + self.mlp(self.norm2(hidden))


class PatchProjection(nn.Module):
    """The tower's Conv3d, whose kernel is one whole patch, as the matmul that it equals. That is faster everywhere."""

    def __init__(self, stock: nn.Conv3d) -> None:
        super().__init__()
        self.weight, self.bias = stock.weight, stock.bias

    def forward(self, patches: Tensor) -> Tensor:
        return nn.functional.linear(patches.flatten(1), self.weight.flatten(1), self.bias)


class _ChunkByChunk(torch.autograd.Function):
    """Keeps nothing but the chunks, not even a graph. Each is encoded again for its own backward pass."""

    @staticmethod
    def forward(ctx: Any, encode: Any, chunks: Sequence[FrameChunk], anchor: Tensor, *weights: Tensor) -> Tensor:
        ctx.encode, ctx.chunks, ctx.weights, ctx.dropout = encode, chunks, weights, same_dropout(anchor)
        features = list(map(encode, chunks))
        ctx.lengths = list(map(len, features))
        return torch.cat(features)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        totals = [torch.zeros_like(weight, dtype=torch.float32) for weight in ctx.weights]
        with ctx.dropout():
            for chunk, part in zip(ctx.chunks, grad.split(ctx.lengths), strict=True):
                with torch.enable_grad():
                    features = ctx.encode(chunk)
                torch._foreach_add_(totals, torch.autograd.grad(features, ctx.weights, part, materialize_grads=True))
        grads = (total.to(weight.dtype) for total, weight in zip(totals, ctx.weights, strict=True))
        return None, None, grad.new_zeros(()), *grads


class _Chunked:
    """Mixed into the tower's class, for that one instance."""

    def forward(
        self: Any, anchor: Tensor, *, chunks: Sequence[FrameChunk], indices: Any, attention: Any, kept: SaveLevel
    ) -> Tensor:
        """[tokens, feature width]. `anchor` is a zero, for an engine that needs an input with a gradient."""

        def encode(chunk: FrameChunk, anchor: Tensor | None = None) -> Tensor:
            pixels, grids = chunk.pixels(), torch.tensor(chunk.grids)
            pixels = pixels + anchor if anchor is not None and anchor.requires_grad else pixels
            stock: Any = super(_Chunked, self)
            output = stock.forward(pixels, grid_thw=grids, attend=attention(), kept=kept, **indices(grids, chunk.move))
            return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)

        weights = [weight for weight in self.parameters() if weight.requires_grad]
        if kept is SaveLevel.LEAST and weights and len(chunks) > 1 and torch.is_grad_enabled():
            return _ChunkByChunk.apply(encode, chunks, anchor, *weights)
        return torch.cat([encode(chunk, anchor) for chunk in chunks])


def prepare_tower(tower: Any) -> None:
    tower.patch_embed.proj = PatchProjection(tower.patch_embed.proj)
    tower.blocks = nn.ModuleList(map(TowerBlock, tower.blocks))
    tower.__class__ = type(type(tower).__name__, (_Chunked, type(tower)), {"__module__": type(tower).__module__})


def split_grids(grids: Sequence[Grid], most_patches: float) -> list[list[Grid]]:
    """Into chunks of whole frame pairs, in order."""
    chunks: list[list[Grid]] = []
    room = 0.0
    for frame_pairs, rows, columns in grids:
        while frame_pairs:
            if room < rows * columns:
                chunks.append([])
                room = max(most_patches, rows * columns)
            taken = int(min(frame_pairs, room / (rows * columns)))
            chunks[-1].append((taken, rows, columns))
            frame_pairs, room = frame_pairs - taken, room - taken * rows * columns
    return chunks
