"""The root module that an engine wraps: a shard goes in, this rank's part of each answer's sum comes out."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mmsp.parallel.attention import DecoderAttention, WindowAttention
from mmsp.parallel.kernels import Kernel
from mmsp.trainer.head import log_probabilities
from mmsp.trainer.shards import Shard
from mmsp_models.adapters import QwenVLAdapter, TextAdapter
from mmsp_models.layers import tile_rows
from mmsp_processors.pixels import normalise
from mmsp_processors.vision import FRAMES_PER_UNIT, VisionRules

Grid = tuple[int, int, int]  # Units, and each one's rows and columns of patches.


class Scorer(nn.Module):
    def __init__(self, adapter: TextAdapter, rules: VisionRules | None, kernel: Kernel, dtype: torch.dtype) -> None:
        super().__init__()
        self.adapter = adapter
        self._rules, self._kernel, self._dtype = rules, kernel, dtype
        self._tower_trains = adapter.tower is not None and any(p.requires_grad for p in adapter.tower.parameters())

    def forward(self, shard: Shard) -> Tensor:
        if self.training != torch.is_grad_enabled():
            self.train(torch.is_grad_enabled())
        adapter, features = self.adapter, self._features(shard)
        attend = DecoderAttention(shard.mode, shard.tokens, shard.last_layer_mode)
        hidden = adapter.hidden_states(
            shard.ids, shard.positions, features, shard.media_rows, shard.scored_rows, attend
        )
        if adapter.v_head is None:
            values = log_probabilities(hidden, adapter.head_weight, shard.targets)
        else:
            values = adapter.v_head["summary"](hidden).squeeze(1)
        # In fp64, since fp32 would lose the later tokens of a long answer.
        sums = values.new_zeros(shard.answer_count, dtype=torch.float64).index_add(0, shard.answers, values.double())
        return sums.float()

    def _features(self, shard: Shard) -> Tensor | None:
        """[media tokens of the shard, feature size]"""
        parts = [] if shard.cached_features is None else [shard.cached_features]
        if self._rules and (shard.units or self._tower_trains):
            parts.insert(0, self._encode(shard, self._rules))
            if shard.cache:
                shard.cache.write(shard.units, parts[0])
        return torch.cat(parts)[shard.feature_rows] if parts else None

    def _encode(self, shard: Shard, rules: VisionRules) -> Tensor:
        assert isinstance(self.adapter, QwenVLAdapter)
        patches, merge = shard.patches, rules.merge_size
        grids = [(len(units), media.rows * merge, media.columns * merge) for media, units in shard.units]
        if not grids:
            # A tower that trains is sharded, so every rank must call it once a round: here on one blank token.
            grids, patches = [(1, merge, merge)], patches.new_zeros(merge**2, 3 * FRAMES_PER_UNIT * rules.patch_size**2)
        chunks = [grids] if self._tower_trains else _in_chunks(grids, tile_rows(patches.size(1), patches.device))
        features = []
        for part, chunk in zip(patches.split([sum(map(math.prod, chunk)) for chunk in chunks]), chunks, strict=True):
            pixels, sizes = normalise(part, rules, self._dtype), torch.tensor(chunk, device=part.device)
            features.append(self.adapter.encode(pixels, sizes, WindowAttention(self._kernel)))
        return torch.cat(features)


def _in_chunks(grids: Sequence[Grid], most_patches: int) -> list[list[Grid]]:
    """Whole units in order, so that a frozen tower's memory does not grow with the video."""
    chunks: list[list[Grid]] = []
    room = 0
    for units, rows, columns in grids:
        while units:
            if room < rows * columns:
                chunks.append([])
                room = max(most_patches, rows * columns)
            taken = min(units, room // (rows * columns))
            chunks[-1].append((taken, rows, columns))
            units, room = units - taken, room - taken * rows * columns
    return chunks
