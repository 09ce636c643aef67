"""Runs a stock vision tower over chunks of frames in one call, so that an engine sees one module called once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmsp_models.layers.operators import rotate
from mmsp_models.layers.recomputing import recomputed, same_dropout
from mmsp_models.sizes import SaveLevel

Move = Callable[[Tensor], Tensor]  # Copies a tensor from the host to the tower's device.
Grid = tuple[int, int, int]  # Frame pairs, and each one's rows and columns of patches.


class FrameChunk(NamedTuple):
    pixels: Callable[[], Tensor]  # Returns [patches, values]. They are made only when the chunk runs.
    grids: Sequence[Grid]
    move: Move  # Moves the indices that go with the pixels.


class TowerBlock(nn.Module):
    """Takes over the parts of a stock block, and calls the trainer's attention between them."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.norm1 = stock.norm1
        self.norm2 = stock.norm2
        self.attn = stock.attn
        self.mlp = stock.mlp
        self.rotate = rotate

    def forward(
        self,
        hidden: Tensor,
        *,
        cu_seqlens: Tensor,
        position_embeddings: Any,
        attend: Any,
        save_level: SaveLevel,
        **_: Any,
    ) -> Tensor:
        """Maps [patches, width] to the same. `cu_seqlens` holds the bounds of the windows, on the host."""
        cos, sin = position_embeddings
        run = partial(self._run, partial(attend, bounds=cu_seqlens), cos, sin)
        if save_level < SaveLevel.ALL and torch.is_grad_enabled():
            return recomputed(run, hidden)
        return run(hidden)

    def _run(self, attend: Any, cos: Tensor, sin: Tensor, hidden: Tensor) -> Tensor:
        attention = self.attn
        q, k, v = attention.qkv(self.norm1(hidden)).unflatten(1, (3, attention.num_heads, -1)).unbind(1)
        q = self.rotate(q, cos.float(), sin.float())
        k = self.rotate(k, cos.float(), sin.float())
        hidden = hidden + attention.proj(attend(self, q, k, v, attention.scaling).flatten(1))
        return hidden + self.mlp(self.norm2(hidden))


class PatchProjection(nn.Module):
    """Computes the tower's Conv3d, whose kernel is one whole patch, as a matmul. That is faster everywhere."""

    def __init__(self, stock: nn.Conv3d) -> None:
        super().__init__()
        self.weight, self.bias = stock.weight, stock.bias

    def forward(self, patches: Tensor) -> Tensor:
        return nn.functional.linear(patches.flatten(1), self.weight.flatten(1), self.bias)


class _ChunkByChunk(torch.autograd.Function):
    """Saves nothing but the chunks, not even a graph. Each is encoded again for its own backward pass."""

    @staticmethod
    def forward(ctx: Any, encode: Any, chunks: Sequence[FrameChunk], anchor: Tensor, *weights: Tensor) -> Tensor:
        ctx.encode = encode
        ctx.chunks = chunks
        ctx.weights = weights
        ctx.replay_dropout = same_dropout(anchor)
        features = [encode(chunk) for chunk in chunks]
        ctx.lengths = [len(chunk_features) for chunk_features in features]
        return torch.cat(features)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        totals = [torch.zeros_like(weight, dtype=torch.float32) for weight in ctx.weights]
        with ctx.replay_dropout():
            for chunk, chunk_grad in zip(ctx.chunks, grad.split(ctx.lengths), strict=True):
                with torch.enable_grad():
                    features = ctx.encode(chunk)
                torch._foreach_add_(
                    totals, torch.autograd.grad(features, ctx.weights, chunk_grad, materialize_grads=True)
                )
        anchor_grad = grad.new_zeros(())
        weight_grads = [total.to(weight.dtype) for total, weight in zip(totals, ctx.weights, strict=True)]
        return None, None, anchor_grad, *weight_grads


class _Chunked:
    """Gives a tower a `forward` over several chunks. It is mixed into the tower's class, for that one instance."""

    def forward(
        self: Any, anchor: Tensor, *, chunks: Sequence[FrameChunk], indices: Any, attention: Any, save_level: SaveLevel
    ) -> Tensor:
        """Returns [tokens, feature width]. `anchor` is a zero, for an engine that needs an input with a gradient."""

        def encode(chunk: FrameChunk, anchor: Tensor | None = None) -> Tensor:
            pixels = chunk.pixels()
            grids = torch.tensor(chunk.grids)
            if anchor is not None and anchor.requires_grad:
                pixels = pixels + anchor
            stock: Any = super(_Chunked, self)
            output = stock.forward(
                pixels, grid_thw=grids, attend=attention(), save_level=save_level, **indices(grids, chunk.move)
            )
            return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)

        weights = [weight for weight in self.parameters() if weight.requires_grad]
        trains = bool(weights) and torch.is_grad_enabled()
        if trains and save_level is SaveLevel.LEAST and len(chunks) > 1:
            return _ChunkByChunk.apply(encode, chunks, anchor, *weights)
        return torch.cat([encode(chunk, anchor) for chunk in chunks])


def prepare_tower(tower: Any) -> None:
    """Changes this instance of a stock tower to run over chunks. Its tensors keep their names."""
    tower.patch_embed.proj = PatchProjection(tower.patch_embed.proj)
    tower.blocks = nn.ModuleList(TowerBlock(block) for block in tower.blocks)
    stock_class = type(tower)
    tower.__class__ = type(stock_class.__name__, (_Chunked, stock_class), {"__module__": stock_class.__module__})


def split_grids(grids: Sequence[Grid], most_patches: float) -> list[list[Grid]]:
    """Splits the grids, in order, into chunks of whole frame pairs. Only a lone pair may exceed `most_patches`."""
    chunks: list[list[Grid]] = []
    room = 0.0
    for frame_pairs, rows, columns in grids:
        patches = rows * columns
        while frame_pairs:
            if room < patches:
                chunks.append([])
                room = max(most_patches, patches)
            taken = int(min(frame_pairs, room / patches))
            chunks[-1].append((taken, rows, columns))
            frame_pairs -= taken
            room -= taken * patches
    return chunks
