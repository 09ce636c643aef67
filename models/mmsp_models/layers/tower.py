"""Runs a stock vision tower over chunks of frames in one call, so that an engine sees one module called once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmsp_models.layers.decoder import recomputed
from mmsp_models.layers.fp32_sums import summing_in_fp32
from mmsp_models.layers.operators import rotate

Move = Callable[[Tensor], Tensor]  # From the host to the tower's device.
Grid = tuple[int, int, int]  # Frame pairs, and each one's rows and columns of patches.


class Chunk(NamedTuple):
    pixels: Callable[[], Tensor]  # [patches, values], made only when the chunk runs.
    grids: Sequence[Grid]
    move: Move  # For the indices that go with them.


class TowerBlock(nn.Module):
    """A tower's block that keeps only its input for the backward pass."""

    def __init__(self, stock: Any, recompute: bool) -> None:
        super().__init__()
        self.norm1, self.norm2, self.attn, self.mlp = stock.norm1, stock.norm2, stock.attn, stock.mlp
        self._recompute, self.rotate = recompute, rotate

    def forward(
        self, hidden: Tensor, *, cu_seqlens: Tensor, position_embeddings: Sequence[Tensor], attend: Any, **_: Any
    ) -> Tensor:
        """`cu_seqlens` are the bounds of the windows, on the host."""
        cos, sin = position_embeddings
        run = partial(self._run, partial(attend, bounds=cu_seqlens), cos, sin)
        return recomputed(run, hidden) if self._recompute and torch.is_grad_enabled() else run(hidden)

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


class _Chunked:
    """Mixed into the tower's class, for that one instance."""

    def forward(
        self: Any, anchor: Tensor, *, chunks: Sequence[Chunk], indices: Any, attention: Any, recompute: bool
    ) -> Tensor:
        """[tokens, feature width]. `anchor` is a zero, for an engine that needs an input with a gradient."""

        def encode(anchor: Tensor, chunk: Chunk) -> Tensor:
            pixels, grids = chunk.pixels(), torch.tensor(chunk.grids)
            pixels = pixels + anchor if anchor.requires_grad else pixels
            stock: Any = super(_Chunked, self)
            output = stock.forward(pixels, grid_thw=grids, attend=attention(), **indices(grids, chunk.move))
            return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)

        if recompute and len(chunks) > 1 and torch.is_grad_enabled():
            summing = summing_in_fp32(encode, self)
            return torch.cat([recomputed(summing, anchor, chunk) for chunk in chunks])
        return torch.cat([encode(anchor, chunk) for chunk in chunks])


def prepare_tower(tower: Any, recompute: bool) -> None:
    tower.patch_embed.proj = PatchProjection(tower.patch_embed.proj)
    tower.blocks = nn.ModuleList(TowerBlock(block, recompute) for block in tower.blocks)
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
