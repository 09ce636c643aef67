"""Gives a shard's media tokens their features, from the vision tower or from the cache."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mmsp.attention.kernels.base import Kernel
from mmsp.attention.mixers import TowerAttention
from mmsp.data.feature_cache import FeatureCache
from mmsp.data.shard import Shard
from mmsp.distributed.device import to_device
from mmsp_models.families.vision_language import VisionLanguageFamily
from mmsp_models.layers.fp32_sums import has_half_weights
from mmsp_models.layers.recomputing import same_dropout
from mmsp_models.layers.tower import FrameChunk, split_grids
from mmsp_models.sizes import SaveLevel, tile_rows
from mmsp_processors.media.pixels import normalise
from mmsp_processors.media.rules import VisionRules

MediaFeatures = tuple[Tensor, Tensor]  # The rows of a shard's media tokens, and their features.
KeepFeatures = Callable[
    [Tensor], None
]  # It gets the features of all of a shard's frames, in the order of `Frames.rows`.


@dataclass(frozen=True)
class MediaEncoder:
    family: VisionLanguageFamily
    rules: VisionRules
    kernel: Kernel
    dtype: torch.dtype
    cache: FeatureCache | None
    tower_trains: bool

    def features(self, shard: Shard, level: SaveLevel, keep: KeepFeatures | None = None) -> MediaFeatures | None:
        """`level` says what a tower that trains keeps for the backward pass."""
        tensor_group = self.family.tensor_group
        parts = []
        # A tower that trains is sharded, so every rank must call it in every micro-batch.
        if shard.frame_pairs or self.tower_trains:
            # A tensor group's ranks have other frames, and must still draw the same dropout in the decoder.
            with same_dropout(shard.ids)() if tensor_group.size > 1 else nullcontext():
                encoded = self._encode(shard, level)
            if self.cache:
                self.cache.write(shard.frame_pairs, encoded)
            parts.append(encoded)
        if shard.cached_features is not None:
            parts.append(shard.cached_features)
        if not parts and not len(shard.media_rows):
            return None

        zeros = partial(torch.zeros, dtype=self.dtype, device=shard.ids.device)
        if not parts:
            parts.append(zeros(0, self.family.feature_width))
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        if keep:
            keep(joined)
        features = joined[shard.feature_rows]
        if shard.filled_rows is not None:  # The other ranks of the tensor group have encoded the rest.
            whole = zeros(len(shard.media_rows), self.family.feature_width)
            features = tensor_group.sum(whole.index_copy(0, shard.filled_rows, features.to(self.dtype)))
        return shard.media_rows, features

    def _encode(self, shard: Shard, level: SaveLevel) -> Tensor:
        patches = shard.patches
        merge = self.rules.merge_size
        grids = [(len(pairs), media.rows * merge, media.columns * merge) for media, pairs in shard.frame_pairs]
        if not grids:  # The tower then runs on one blank token.
            grids = [(1, merge, merge)]
            patches = patches.new_zeros(merge**2, self.rules.patch_values)
        if not (self.tower_trains and torch.is_grad_enabled()):
            level = SaveLevel.ALL

        chunk_grids = split_grids(grids, self._most_patches(level, patches.is_cpu))
        chunk_sizes = [sum(math.prod(grid) for grid in in_chunk) for in_chunk in chunk_grids]
        move = partial(to_device, device=patches.device)
        chunks = []
        for part, in_chunk in zip(patches.split(chunk_sizes), chunk_grids, strict=True):
            pixels = partial(normalise, part, self.rules, self.dtype)
            chunks.append(FrameChunk(pixels, in_chunk, move))
        anchor = torch.zeros((), device=patches.device)
        return self.family.encode(anchor, chunks, partial(TowerAttention, self.kernel), level)

    def _most_patches(self, level: SaveLevel, is_cpu: bool) -> float:
        """Returns the size of a chunk of frames, which needs about the memory of a layer's tile."""
        if level > SaveLevel.LEAST and torch.is_grad_enabled() and has_half_weights(self.family.tower):
            return math.inf  # Autograd would add up the chunks' gradients in the weights' own type.
        width = self.family.tower_row_width(trains=level is SaveLevel.LEAST)
        return tile_rows(max(width, self.rules.patch_values), is_cpu)
