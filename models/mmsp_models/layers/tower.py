"""Runs a stock vision tower over chunks of units in one call, so that an engine sees one module called once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.vision_utils import (
    get_vision_interpolation_indices_and_weights,
    get_vision_position_ids,
    get_vision_window_index,
)

from mmsp_models.layers.decoder import recomputed
from mmsp_models.layers.fp32_sums import summing_in_fp32

Grid = tuple[int, int, int]  # Units, and each one's rows and columns of patches.


class Chunk(NamedTuple):
    pixels: Callable[[], Tensor]  # [patches, values], made only when the chunk runs.
    grids: Sequence[Grid]
    to_device: Callable[[Tensor, torch.device], Tensor]  # For the indices that go with them.


class _Chunked:
    """Mixed into the tower's class, for that one instance."""

    def forward(
        self: Any, anchor: Tensor, *, chunks: Sequence[Chunk], attention: Callable[[], Any], recompute: bool
    ) -> Tensor:
        """[tokens, feature size]. `anchor` is a zero, for an engine that needs an input with a gradient."""

        def encode(anchor: Tensor, chunk: Chunk) -> Tensor:
            pixels, grids = chunk.pixels(), torch.tensor(chunk.grids)
            pixels = pixels + anchor if anchor.requires_grad else pixels
            stock: Any = super(_Chunked, self)
            indices = _indices(self, grids, lambda tensor: chunk.to_device(tensor, pixels.device))
            output = stock.forward(pixels, grid_thw=grids, attend=attention(), **indices)
            return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)

        if recompute and len(chunks) > 1 and torch.is_grad_enabled():
            summing = summing_in_fp32(encode, [self])
            return torch.cat([recomputed(summing, anchor, chunk) for chunk in chunks])
        return torch.cat([encode(anchor, chunk) for chunk in chunks])


def _indices(tower: Any, grids: Tensor, moved: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    """Worked out on the host: left to the tower, each would stop a GPU to read `grids` back."""
    indices = {"position_ids": moved(get_vision_position_ids(grids, tower.spatial_merge_size))}
    if hasattr(tower, "window_size"):
        order, bounds = get_vision_window_index(grids, tower.spatial_merge_size, tower.window_size, tower.patch_size)
        indices |= {"window_index": moved(order), "cu_window_seqlens": bounds}
    if hasattr(tower, "pos_embed"):
        options = {"mode": tower.interpolation_mode, "align_corners": tower.interpolation_align_corners}
        taps = get_vision_interpolation_indices_and_weights(
            grids, tower.num_grid_per_side, spatial_merge_size=tower.spatial_merge_size, **options
        )
        indices |= {name: moved(tap) for name, tap in zip(("interp_indices", "interp_weights"), taps, strict=True)}
    return indices


def run_in_chunks(tower: Any) -> None:
    tower.__class__ = type(type(tower).__name__, (_Chunked, type(tower)), {"__module__": type(tower).__module__})


def split_grids(grids: Sequence[Grid], most_patches: float) -> list[list[Grid]]:
    """Whole units, in order."""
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
